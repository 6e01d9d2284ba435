"""A stored `quantization_config`, read leniently: old, nested and other tools' forms included."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from mqtui.errors import Problem
from mqtui.formats.compressed_tensors import declared_format
from mqtui.formats.schemes import SHORTHANDS, Activations, Scheme, make_scheme
from mqtui.preset.selectors import REGEX_PREFIX, regex_fault

COMPRESSED_TENSORS = "compressed-tensors"
CONFIG_KEYS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class DeclaredGroup:
    name: str
    targets: tuple[str, ...]
    scheme: Scheme | None
    storage: str | None
    extras: dict[str, Any] = field(default_factory=dict)
    """Settings that mqtui never writes itself, but must carry along with a kept module."""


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

    @property
    def is_foreign(self) -> bool:
        return self.method not in (None, COMPRESSED_TENSORS)

    @property
    def is_compressed(self) -> bool:
        """False for the legacy checkpoints that hold float weights beside their scales."""
        status = self.raw.get("quantization_status", "compressed")
        return status == "compressed" and self.raw.get("format") not in ("dense", "fakequant")


class _Arguments(BaseModel):
    num_bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 16, 32] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | str | None = None
    dynamic: bool | Literal["local"] | None = False
    scale_dtype: str | None = None
    actorder: str | bool | None = None

    def granularity(self) -> tuple[str, int | None]:
        size = self.group_size if self.group_size and self.group_size > 0 else None
        implied = "group" if size else "channel" if self.group_size == -1 else "tensor"
        return self.strategy or implied, size

    def weights(self, activations: Activations | None) -> Scheme | None:
        strategy, size = self.granularity()
        format = declared_format(self.type, self.num_bits, size, self.scale_dtype)
        if format is None:
            return None
        block = None
        if strategy == "block":
            given = self.block_structure
            block = given if isinstance(given, tuple) else (128, 128)
        strategy = strategy.removeprefix("tensor_")
        return Scheme(
            format.name, strategy, size if strategy == "group" else None, self.symmetric, activations, block
        )

    def activations(self) -> Activations | None:
        strategy, size = self.granularity()
        found = Activations(self.num_bits, self.type, strategy, self.dynamic or False, size, self.symmetric)
        return found if self.num_bits < 16 else None


class _Group(BaseModel):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: dict[str, Any] | None = None
    format: str | None = None


class _Config(BaseModel):
    config_groups: dict[str, _Group | list[str]] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    kv_cache_scheme: _Arguments | str | None = None


def find_quantization_config(config: dict[str, Any]) -> Any:
    """The description in `config.json`, at its top or under `text_config`."""
    for table in (config, config.get("text_config")):
        for key in CONFIG_KEYS:
            if isinstance(table, dict) and table.get(key):
                return table[key]
    return None


def parse_declared(raw: Any) -> Declared:
    if not raw:
        return Declared()
    if isinstance(raw, dict) and isinstance(raw.get("quantization_config"), dict):
        raw = raw["quantization_config"]
    try:
        config = _Config.model_validate(raw)
    except ValidationError as error:
        mistake = error.errors()[0]
        where = ".".join(str(part) for part in mistake["loc"] if part != "_Group") or "its top"
        message = f"quantization_config cannot be read at {where}: {mistake['msg']}. Repair config.json."
        return Declared(COMPRESSED_TENSORS, problems=(Problem("error", message),))
    method = str(
        raw.get("quant_method") or (COMPRESSED_TENSORS if config.config_groups else "unknown")
    ).lower()
    if method in ("sparseml", "compressed_tensors"):
        method = COMPRESSED_TENSORS
    groups = tuple(_group(name, group, config.format) for name, group in (config.config_groups or {}).items())
    ignore = tuple(config.ignore or config.exclude_modules or ())
    problems = tuple(
        Problem("error", f"quantization_config holds {entry!r}, which is no regex ({fault}). Repair it.")
        for entry in (*(target for group in groups for target in group.targets), *ignore)
        if entry.startswith(REGEX_PREFIX) and (fault := regex_fault(entry))
    )
    cache = config.kv_cache_scheme
    kv_cache = cache.activations() if isinstance(cache, _Arguments) else None
    return Declared(
        method, groups, ignore, tuple(config.modules_to_not_convert or ()), kv_cache, raw, problems
    )


def _group(name: str, group: _Group | list[str], common_format: str | None) -> DeclaredGroup:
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
    return DeclaredGroup(name, tuple(group.targets), scheme, group.format or storage, extras)
