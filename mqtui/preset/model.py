"""The preset as validated data. An unknown key is an error."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGML_TYPES, GGUF
from mqtui.formats.registry import FORMATS, written_formats
from mqtui.formats.schemes import SHORTHANDS, Scheme, ggml_scheme, make_scheme
from mqtui.locations import aliased_path
from mqtui.preset.data import data_kind, names_data_set
from mqtui.preset.fields import (
    Count,
    Selectors,
    Text,
    container_name,
    ggml_type,
    layers_text,
    listed,
    name_text,
    one_of,
    respelled,
    token_count,
)
from mqtui.preset.methods import AFTER_TRANSFORM, AUTO, METHODS, TRANSFORMS
from mqtui.text import did_you_mean, excerpt, one_line

PRESET_VERSION = 3
"""The version of every preset that is written. `migration.py` reads the earlier ones."""
BROKEN_KL = 0.5
"""A result above this KL is rated broken, and by default its job fails."""
MAX_GROUPS = 10_000
MAX_GPUS = 1024
MAX_SAMPLES = 1_000_000
MAX_TOKENS = 1_000_000_000
RUNTIMES = ("transformers", "vllm", "sglang", "tensorrt-llm", "llama.cpp")
STRATEGIES = ("tensor", "channel", "group", "block")
SCALE_DTYPES = ("bf16", "fp16", "fp32")
UNQUANTIZED = ("bf16", "keep")
"""What a group's `format` may be besides a quantized one."""
UNNAMED = "quantized"
"""The label of a preset that has no file. A plan names such a preset after its schemes."""
_OTHER_TOOLS_KEYS = {
    "targets": 'Write it as select, in a [[group]] table: select = ["linear"]',
    "ignore": "Write it as exclude, above the first [table] of the file. No role takes lm_head",
    "num_bits": 'Write it as format, such as format = "int4"',
}
"""llm-compressor's keys, with the advice for each."""


def default_runtimes(container: str) -> tuple[str, ...]:
    return ("llama.cpp",) if container == GGUF else ("vllm",)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _respell_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        keys = [field.alias or name for name, field in cls.model_fields.items() if not field.exclude]
        values = {}
        for typed, value in table.items():
            key = respelled(typed)
            if key not in keys:
                raise ValueError(
                    f"unknown key {one_line(typed[:200])} = {excerpt(value)}.{cls._advice(key, keys)}"
                )
            if key in values:
                raise ValueError(f"{key} is given twice, once as {typed}. Remove one")
            values[key] = value
        return values

    @classmethod
    def _advice(cls, key: str, keys: list[str]) -> str:
        if key in _OTHER_TOOLS_KEYS:
            return f" {_OTHER_TOOLS_KEYS[key]}"
        if key in Preset.model_fields and key != "groups":
            return " Move it above the first [table] of the file"
        if key in Serve.model_fields:
            return " Move it into the [serve] table"
        if key in Group.model_fields:
            return " Move it into a [[group]] table"
        return did_you_mean(key, keys) or f" The keys are {', '.join(keys)}"


class Group(_Section):
    """Modules, and what becomes of them. Every setting belongs to this group alone.

    A plan chooses `group_size` and `signed_scales` where they are unset, and the method for `auto`.
    """

    name: str | None = None
    select: Annotated[Selectors, Field(min_length=1)]
    exclude: Selectors = ()
    """Modules that it leaves to the other groups."""
    layers: Annotated[str, BeforeValidator(layers_text)] | None = None
    scheme: (
        Annotated[str, BeforeValidator(ggml_type), one_of([*SHORTHANDS, *written_formats(GGUF)])] | None
    ) = None
    format: (
        Annotated[str, BeforeValidator(ggml_type), one_of(lambda: [*written_formats(None), *UNQUANTIZED])]
        | None
    ) = None
    activation_bits: Count | None = None
    strategy: Annotated[str, one_of(STRATEGIES)] | None = None
    group_size: Count | None = None
    symmetric: bool | None = None
    signed_scales: bool | None = None
    dynamic: bool | None = None
    scale_dtype: Annotated[str, one_of(SCALE_DTYPES)] | None = None
    transform: Annotated[str, one_of(TRANSFORMS)] | None = None
    method: Annotated[str, one_of(lambda: [AUTO, *METHODS, *TRANSFORMS])] = AUTO
    n_candidates: Annotated[Count, Field(le=1000)] = 8

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format is None and self.scheme is None:
            raise ValueError(
                'say what the modules become. Add, for example, format = "int4" or format = "keep"'
            )
        if self.format in UNQUANTIZED:
            allowed = {"name", "select", "exclude", "layers", "format"}
            spare = self.model_dump(exclude_defaults=True, exclude=allowed)
            if spare:
                raise ValueError(f'format = "{self.format}" quantizes nothing. Remove {", ".join(spare)}')
        self.target()
        return self

    @property
    def rounding(self) -> str:
        """The method, less any transform that it stands for."""
        return AFTER_TRANSFORM if self.method in TRANSFORMS else self.method

    @property
    def applied_transform(self) -> str | None:
        """The `transform`, or the one that the method stands for."""
        return self.transform or (self.method if self.method in TRANSFORMS else None)

    @property
    def needs_calibration(self) -> bool:
        """For the method or the transform that it names."""
        return bool(self.applied_transform or (self.method != AUTO and METHODS[self.method].needs))

    @property
    def runs_the_model(self) -> bool:
        """For calibration, or to measure static activation scales."""
        scheme = self.target()
        return self.needs_calibration or bool(scheme and scheme.input_scale_name)

    def target(self) -> Scheme | None:
        """The scheme that the keys add up to; none for `bf16` and `keep`."""
        if self.format in UNQUANTIZED:
            return None
        given: dict[str, Any] = {"format": self.scheme or self.format}
        given |= SHORTHANDS[self.scheme]._asdict() if self.scheme in SHORTHANDS else {}
        if self.format and given["format"] != self.format:
            raise ValueError(f'scheme = "{self.scheme}" is not format = "{self.format}". Remove one of them')
        keys = ("activation_bits", "strategy", "group_size", "symmetric", "dynamic")
        if given["format"] in GGML_TYPES:
            spare = [key for key in (*keys, "scale_dtype") if getattr(self, key) is not None]
            if spare := spare + ["signed_scales"] * bool(self.signed_scales):
                raise ValueError(
                    f"{given['format']} fixes its own blocks and scales. Remove {', '.join(spare)}"
                )
            return ggml_scheme(given["format"])
        given |= {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        allowed = FORMATS[given["format"]].strategies
        given["activation_bits"] = _settle(given, "activation_bits", sorted(allowed, reverse=True))
        given["strategy"] = _settle(given, "strategy", allowed[given["activation_bits"]])
        scheme = make_scheme(**given)
        self._check_refinements(scheme)
        return scheme

    def _check_refinements(self, scheme: Scheme) -> None:
        known = scheme.definition
        if self.group_size and self.group_size != (scheme.group_size or (scheme.block or (0,))[0]):
            raise ValueError(
                f'group_size = {self.group_size} needs strategy = "group", not "{scheme.strategy}". '
                "Remove it or change the strategy"
            )
        if known.scale_type and (scheme.group_size != known.group_size or self.scale_dtype):
            raise ValueError(
                f"{scheme.format} has its own scale type and groups of {known.group_size}. "
                "Remove group_size and scale_dtype"
            )
        if not scheme.symmetric and (not scheme.is_integer or scheme.activations):
            raise ValueError("symmetric = false needs an integer format with activation_bits = 16. Remove it")
        if self.signed_scales and not scheme.admits_signed_scales:
            raise ValueError(
                "signed_scales needs an integer format with activation_bits = 16 and no zero point. Remove it"
            )
        if self.dynamic is False and scheme.input_scale_name != "input_scale":
            raise ValueError("dynamic = false needs 8-bit activations with one scale per token. Remove it")


def _settle(given: dict[str, Any], key: str, allowed: Sequence[Any]) -> Any:
    """The given value of a key, or else the first that the format allows."""
    value = given.get(key, allowed[0])
    if value in allowed:
        return value
    context = given["format"]
    if key == "strategy":
        context += f" with activation_bits = {given['activation_bits']}"
    choices = " or ".join(map(repr, allowed))
    raise ValueError(f"{key} = {value!r} does not go with {context}. Set it to {choices}")


class Calibration(_Section):
    """Unset sizes take defaults that suit the device."""

    data: Text = "self"
    samples: Annotated[Count, Field(le=MAX_SAMPLES)] | None = None
    sequence_length: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.samples or 1) * (self.sequence_length or 1) > MAX_TOKENS:
            raise ValueError(
                f"samples × sequence_length is over the limit of {MAX_TOKENS:,} tokens. Lower them"
            )
        return self

    @property
    def is_sampled(self) -> bool:
        """Whether the model writes the text itself."""
        return self.data.strip().lower() == "self"

    @property
    def is_builtin(self) -> bool:
        """Whether it is the text that ships with mqtui."""
        return self.data.strip().lower() == "builtin"

    @property
    def names_data(self) -> bool:
        """Whether it is the user's own: a file, a folder or a data set on the Hub."""
        return not (self.is_sampled or self.is_builtin)

    def on_builtin_text(self) -> Self:
        return self.model_copy(update={"data": "builtin"})


class Smoke(_Section):
    prompts: Annotated[tuple[Text, ...], BeforeValidator(listed), Field(min_length=1)] = (
        "What is the capital of France?",
        "Explain in one sentence why the sky is blue.",
    )
    max_new_tokens: Count = 32
    max_kl: Annotated[float, Field(ge=0)] | None = None
    """If it is given, a job that cannot measure its KL is refused."""
    default_max_kl: Annotated[float, Field(ge=0)] = BROKEN_KL
    """Without `max_kl`, the limit for a job that happens to measure its KL."""

    @property
    def kl_limit(self) -> float:
        return self.default_max_kl if self.max_kl is None else self.max_kl


class Serve(_Section):
    """Where the output must run. Of the weights, it affects only a group size that is left to the plan."""

    gpu: Annotated[Text, Field(max_length=200), BeforeValidator(name_text)] | None = None
    """A name, a size such as `24GB`, or `auto`."""
    gpus: Annotated[Count, Field(le=MAX_GPUS)] = 1
    """Tensor-parallel ranks."""
    context: Annotated[Count, BeforeValidator(token_count)] | None = None
    """Unset, it is the longest that fits."""
    sequences: Annotated[Count, Field(le=MAX_SAMPLES)] = 1
    """How many sequences must fit at once, each at the full context."""

    @model_validator(mode="before")
    @classmethod
    def _count_in_name(cls, table: Any) -> Any:
        """`2x4090` is two of them."""
        typed = table.get("gpu") if isinstance(table, dict) else None
        found = (
            re.fullmatch(r"\s*(\d{1,2}) ?[x×*] ?(.+)", typed, re.IGNORECASE)
            if isinstance(typed, str)
            else None
        )
        if not found:
            return table
        if str(table.get("gpus", found[1])) != found[1]:
            raise ValueError(f"gpu = {excerpt(typed)} contradicts gpus. Give the number once")
        return table | {"gpu": found[2], "gpus": found[1]}


class Preset(_Section):
    model: Text | None = None
    revision: Text | None = None
    adapter: Text | None = None
    """A PEFT adapter, merged into `model` on the way: a Hub id, or a path that starts at `folder`."""
    ignore_adapter: bool = False
    """Leave out an adapter that lies beside the model's own weights."""
    output: Text | None = None
    decode_foreign: bool = False
    """Decode to BF16, rather than repack, the modules in another tool's format that no group changes."""
    container: Annotated[Text, AfterValidator(container_name)] = COMPRESSED_TENSORS
    exclude: Selectors = ()
    extra_files: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    """Names, folders or globs within the source, to copy beside what the model needs."""
    runtimes: Annotated[tuple[Annotated[str, one_of(RUNTIMES)], ...], BeforeValidator(listed)] = ("vllm",)
    kv_cache: Annotated[str, one_of(["fp8"])] | None = None
    groups: tuple[Group, ...] = Field(default=(), alias="group", max_length=MAX_GROUPS)
    calibration: Calibration = Calibration()
    smoke: Smoke = Smoke()
    serve: Serve | None = None

    label: str = Field(default=UNNAMED, exclude=True)
    """The file's stem, which names the default output."""
    folder: Path = Field(default=Path(), exclude=True)
    """Where the preset's relative paths start."""

    @model_validator(mode="after")
    def _fill_runtimes(self) -> Self:
        if "runtimes" not in self.model_fields_set:
            vars(self)["runtimes"] = default_runtimes(self.container)  # the model is frozen
        return self

    @property
    def has_default_runtimes(self) -> bool:
        return self.runtimes == default_runtimes(self.container)

    def in_container(self, container: str) -> Self:
        """The same groups for another container, with its own runtimes."""
        update = {"container": container, "runtimes": default_runtimes(container)}
        return self if container == self.container else self.model_copy(update=update)

    @property
    def calibration_file(self) -> Path | None:
        """None for the model's own text, the built-in text and a data set on the Hub."""
        return data_path(self.calibration.data, self.folder) if self.calibration.names_data else None

    def locate(self, path: str) -> Path:
        return expand(path, self.folder)


def data_path(name: str, folder: Path = Path()) -> Path | None:
    """The file or folder that the user's data names; none for a data set on the Hub."""
    path = expand(name, folder)
    return None if names_data_set(name) and not os.path.exists(path) else path  # noqa: PTH110


def typed_data(text: str) -> str:
    """Data as a command names it, whose path starts at the working folder and not at the preset's."""
    is_here = data_kind(text) or os.path.isdir(expand(text))  # noqa: PTH112  (overlong names)
    return str(expand(text)) if is_here and text.strip().lower() not in ("", "self", "builtin") else text


def expand(path: str | Path, folder: Path = Path()) -> Path:
    """An absolute path from one as typed, `~` included."""
    path = aliased_path(str(path)) or path
    try:
        return (folder / Path(path).expanduser()).absolute()
    except RuntimeError:  # `~name` of no user is an ordinary file name, as in a shell
        return (folder / path).absolute()
