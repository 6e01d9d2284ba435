"""A stored `quantization_config`. Old forms are read too, and whatever is not understood is reported."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from mqtui.errors import Problem
from mqtui.formats.compressed_tensors import declared_format
from mqtui.formats.dialects import Dialect
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.layouts import DIALECTS
from mqtui.formats.schemes import BLOCK_SIZE, SHORTHANDS, Activations, Scheme, make_scheme
from mqtui.preset.selectors import REGEX_PREFIX, regex_fault
from mqtui.text import excerpt, names_text, one_line

_STORAGES = ("dense", "fakequant", "mixed-precision", "pack-quantized", "mxfp8-quantized")
_STORAGES_BY_TYPE = [f"{kind}-quantized" for kind in ("int", "float", "naive", "nvfp4-pack", "mxfp4-pack")]
_OWN_DIALECT = Dialect(
    (COMPRESSED_TENSORS, "compressed_tensors", "sparseml"),
    "config_groups kv_cache_scheme transform_config sparsity_config global_compression_ratio version "
    "provider run_compressed dequantize use_optimized_inference",
    {
        "format": (*_STORAGES, *_STORAGES_BY_TYPE),
        "quantization_status": ("initialized", "calibration", "frozen", "compressed", "decompressed"),
    },
)
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_QUOTED = BeforeValidator(lambda value: int(value) if isinstance(value, str) and value.isdecimal() else value)
_FUSED_LOCATIONS = ("weight_input", "weight_output")
_Strategy = Literal["tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"]


@dataclass(frozen=True)
class DeclaredGroup:
    name: str
    targets: tuple[str, ...]
    scheme: Scheme | None
    storage: str | None
    extras: dict[str, Any] = field(default_factory=dict)
    """Settings that mqtui never writes itself, but must carry along with a kept module."""
    activations_only: bool = False


@dataclass(frozen=True)
class Declared:
    method: str | None = None
    groups: tuple[DeclaredGroup, ...] = ()
    ignore: tuple[str, ...] = ()
    not_converted: tuple[str, ...] = ()
    """`modules_to_not_convert`: unlike `ignore`, an entry covers everything below it."""
    kv_cache: Activations | None = None
    raw: dict[str, Any] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    """An unknown key is only a warning here. A plan turns it into an error."""
    online_transforms: tuple[str, ...] = ()
    """The transforms that a runtime must apply as the model runs, without which the weights are wrong."""
    sparse_targets: bool = False
    """Whether modules are declared sparse, though they are stored with their zeros."""

    @property
    def is_foreign(self) -> bool:
        return self.method not in (None, COMPRESSED_TENSORS)

    @property
    def decoding_problems(self) -> tuple[Problem, ...]:
        """Why its decoded weights may not be the model's, so that nothing may be made from them."""
        problems = [replace(problem, severity="error") for problem in self.problems]
        if self.online_transforms:
            cause = (
                "The source's transform_config rotates activations at run time "
                f"({names_text(self.online_transforms)}), which mqtui can neither apply nor test."
            )
            remedy = "Use the unquantized release of the model."
            problems.append(Problem("error", cause, remedy, code="online-transform", where="config.json"))
        return tuple(problems)

    @property
    def is_compressed(self) -> bool:
        """False for the legacy checkpoints that hold float weights beside their scales."""
        status = self.raw.get("quantization_status", "compressed")
        return status == "compressed" and self.raw.get("format") not in ("dense", "fakequant")


class _Table(BaseModel):
    model_config = ConfigDict(extra="allow")

    def unknown(self, path: str) -> Iterator[tuple[str, object]]:
        """The keys of this table and its subtables that mqtui does not know, unless empty or false."""
        yield from ((path + key, value) for key, value in (self.model_extra or {}).items() if value)
        for key in type(self).model_fields:
            if isinstance(table := getattr(self, key), _Table):
                yield from table.unknown(f"{path}{key}.")


def _block_sides(value: object) -> object:
    return value.split("x") if isinstance(value, str) else value


class Arguments(_Table):
    num_bits: Annotated[Literal[1, 2, 3, 4, 5, 6, 7, 8, 16, 32], _QUOTED] = 8
    type: Annotated[Literal["int", "float"], _ANY_CASE] = "int"
    symmetric: bool = True
    strategy: Annotated[_Strategy | None, _ANY_CASE] = None
    group_size: int | None = None
    block_structure: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_block_sides)] = None
    dynamic: bool | Literal["local"] | None = False
    scale_dtype: str | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None
    zp_dtype: Any = None
    observer: Any = None
    observer_kwargs: Any = None

    def granularity(self) -> tuple[str, int | None]:
        size = self.group_size if self.group_size and self.group_size > 0 else None
        implied = "group" if size else "channel" if self.group_size == -1 else "tensor"
        return self.strategy or implied, size

    def weights(self, activations: Activations | None) -> Scheme | None:
        strategy, size = self.granularity()
        strategy = strategy.removeprefix("tensor_")
        format = declared_format(self.type, self.num_bits, size, self.scale_dtype)
        if not format or strategy in ("token", "attn_head") or not (self.symmetric or format.is_integer):
            return None
        block = (self.block_structure or (BLOCK_SIZE, BLOCK_SIZE)) if strategy == "block" else None
        size = size if strategy == "group" else None
        return Scheme(format.name, strategy, size, self.symmetric, activations, block)

    def activations(self) -> Activations | None:
        strategy, size = self.granularity()
        found = Activations(self.num_bits, self.type, strategy, self.dynamic or False, size, self.symmetric)
        return found if self.num_bits < 16 else None


class ConfigGroup(_Table):
    targets: list[str]
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    output_activations: dict[str, Any] | None = None
    format: str | None = None


class _Step(BaseModel):
    location: str


class _Transform(BaseModel):
    apply: list[_Step] = []


class _Transforms(_Table):
    config_groups: dict[str, _Transform] = {}


class _Sparsity(BaseModel):
    format: str = "dense"
    targets: list[str] | None = None


class _Config(BaseModel):
    config_groups: dict[str, ConfigGroup | list[str]] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    kv_cache_scheme: Arguments | str | None = None
    transform_config: _Transforms | None = None
    sparsity_config: _Sparsity | None = None


def parse_declared(raw: Any) -> Declared:
    if not raw:
        return Declared()
    if isinstance(raw, dict) and isinstance(nested := raw.get("quantization_config"), dict):
        raw = {key: value for key, value in raw.items() if key != "quantization_config"} | nested
    try:
        config = _Config.model_validate(raw)
    except ValidationError as error:
        mistake = error.errors()[0]
        where = ".".join(str(part) for part in mistake["loc"] if part not in ("ConfigGroup", "Arguments"))
        found = excerpt(mistake["input"])
        cause = f"cannot be read at {where or 'its top'}, which is {found}: {mistake['msg']}"
        return Declared(COMPRESSED_TENSORS, problems=(_problem(cause, "Repair config.json.", "unreadable"),))
    method = _method(raw, config)
    groups = tuple(_group(name, group, config.format) for name, group in (config.config_groups or {}).items())
    ignore = tuple(config.ignore or config.exclude_modules or ())
    problems = [*_not_understood(method, raw, config)]
    problems += (
        _problem(f"holds {excerpt(entry)}, which is not a regex ({fault})", "Repair it.", "bad-regex")
        for entry in (*(target for group in groups for target in group.targets), *ignore)
        if entry.startswith(REGEX_PREFIX) and (fault := regex_fault(entry))
    )
    cache, transforms = config.kv_cache_scheme, config.transform_config or _Transforms()
    return Declared(
        method,
        groups,
        ignore,
        tuple(config.modules_to_not_convert or ()),
        cache.activations() if isinstance(cache, Arguments) else None,
        raw,
        tuple(problems),
        online_transforms=tuple(
            name
            for name, transform in transforms.config_groups.items()
            if any(step.location not in _FUSED_LOCATIONS for step in transform.apply)
        ),
        sparse_targets=bool(config.sparsity_config and config.sparsity_config.targets),
    )


def _problem(cause: str, remedy: str, code: str) -> Problem:
    cause = f"quantization_config {cause}."
    return Problem("error", cause, remedy, code=f"description-{code}", where="config.json")


def _method(raw: dict[str, Any], config: _Config) -> str:
    """Early tools wrote no `quant_method`, so it is inferred from their other keys."""
    if raw.get("quant_method"):
        method = str(raw["quant_method"]).lower()
        return COMPRESSED_TENSORS if method in _OWN_DIALECT.methods else method
    signs = {
        "modelopt": "quant_algo" in raw,
        COMPRESSED_TENSORS: config.config_groups or config.sparsity_config,
        "bitsandbytes": raw.get("load_in_4bit") or raw.get("load_in_8bit"),
        "gptq": "desc_act" in raw,
    }
    return next((method for method, sign in signs.items() if sign), "unknown")


def _not_understood(method: str, raw: dict[str, Any], config: _Config) -> Iterator[Problem]:
    other_release = "Use the unquantized release of the model."
    dialect = _OWN_DIALECT if method == COMPRESSED_TENSORS else DIALECTS.get(method)
    if dialect is None:
        named = f"quant_method {excerpt(method)}" if raw.get("quant_method") else "no quant_method"
        yield _problem(f"has {named}, a format that mqtui does not read", other_release, "unknown-method")
        return
    if config.sparsity_config and config.sparsity_config.format != "dense":
        cause = f"says that the source is stored sparse ({excerpt(config.sparsity_config.format)})"
        yield _problem(f"{cause}, which mqtui does not read", "Use its dense release.", "sparse")
    refused, unknown = list(dialect.refused(raw)), list(dialect.unknown(raw))
    for key in ("kv_cache_scheme", "transform_config"):
        if isinstance(table := getattr(config, key), _Table):
            unknown += table.unknown(f"{key}.")
    for name, group in (config.config_groups or {}).items() if dialect is _OWN_DIALECT else ():
        if isinstance(group, ConfigGroup):
            unknown += group.unknown(f"{name}.")
            refused += ((f"{name}.{key}", value) for key, value in dialect.refused({"format": group.format}))
            if group.weights and group.weights.num_bits < 16 and not group.weights.weights(None):
                refused.append((f"{name}.weights", group.weights.model_dump(exclude_defaults=True)))
        elif name.upper() not in (*SHORTHANDS, "UNQUANTIZED"):
            refused.append(("config_groups", name))
    if refused:
        cause = f"({method}) has {_listed(refused)}, which mqtui does not read"
        yield _problem(cause, other_release, "unsupported")
    if unknown:
        cause = f"({method}) has {_listed(unknown)}, which mqtui does not understand"
        remedy = f"{other_release} If it does not bear on what the tensors mean, remove it from the config."
        yield replace(_problem(cause, remedy, "unknown-setting"), severity="warning")


def _listed(settings: list[tuple[str, object]]) -> str:
    return ", ".join(f"{one_line(key[:200])} = {excerpt(value)}" for key, value in settings[:5])


def _group(name: str, group: ConfigGroup | list[str], common_format: str | None) -> DeclaredGroup:
    storage = common_format if common_format != "mixed-precision" else None
    if isinstance(group, list):  # a scheme's name, with its targets
        shorthand = SHORTHANDS.get(name.upper())
        return DeclaredGroup(name, tuple(group), make_scheme(*shorthand) if shorthand else None, storage)
    weights = group.weights if group.weights and group.weights.num_bits < 16 else None
    activations = group.input_activations.activations() if group.input_activations else None
    extras: dict[str, Any] = {}
    if weights and weights.actorder in ("group", "dynamic", True):
        extras["actorder"] = "group"
    if group.output_activations:
        extras["output_activations"] = group.output_activations
    scheme = weights.weights(activations) if weights else None
    activations_only = not weights and bool(activations or group.output_activations)
    return DeclaredGroup(
        name, tuple(group.targets), scheme, group.format or storage, extras, activations_only
    )
