"""A PEFT adapter's `adapter_config.json`: the part that decides a merge, and what cannot be merged."""

import math
from typing import Any

import regex
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from mqtui.checkpoint.files import read_json
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError
from mqtui.text import excerpt, one_line

ADAPTER_CONFIG = "adapter_config.json"

_PATTERN_TIMEOUT_S = 1
# Other initializations, such as PiSSA, alter the base's weights, so the adapter does not fit the original.
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")
# PEFT switches each new variant on by a key named use_* or *_config. These are supported or have no effect.
_HARMLESS = {
    "use_dora",
    "use_rslora",
    *(f"{name}_config" for name in ("astra", "corda", "eva", "loftq", "lora_ga", "megatron", "runtime")),
}


class AdapterSettings(BaseModel, frozen=True):
    """The fields have PEFT's names and defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def copies(self, module: str) -> bool:
        """Whether training worked on a copy of the module, which shares its weight with nothing."""
        return module.endswith(tuple(self.modules_to_save))


def read_settings(source: Source) -> AdapterSettings:
    if ADAPTER_CONFIG not in source.files:
        raise InputError(
            f"{source.name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.",
            "Name the folder or Hub id that PEFT's save_pretrained wrote.",
            code="not-an-adapter",
            where=source.name,
        )
    raw = read_json(source, ADAPTER_CONFIG)
    if key := _unsupported_key(raw):
        raise unsupported(source, f"has {one_line(key)} = {excerpt(raw.get(key))}")
    try:
        return AdapterSettings.model_validate({key: value for key, value in raw.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        raise _unusable(f"{fault['loc'][0]} = {excerpt(fault['input'])}", fault["msg"]) from None


def unsupported(source: Source, fault: str) -> InputError:
    cause = f"The adapter {source.name} {fault}, which mqtui cannot merge."
    remedy = "Merge it with PEFT's merge_and_unload, save the result, and quantize that."
    return InputError(cause, remedy, code="adapter-unsupported", where=source.name)


def _unsupported_key(raw: dict[str, Any]) -> str | None:
    if raw.get("peft_type") != "LORA":
        return "peft_type"
    if raw.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
        return "init_lora_weights"
    switches = (key for key in raw if key.startswith("use_") or key.endswith("_config") or key in _VARIANTS)
    return next((key for key in switches if raw[key] and key not in _HARMLESS), None)


def _by_pattern(values: dict[str, Any], module: str, default: float) -> float:
    """The value of the first pattern that matches the end of the module's name, as in PEFT."""
    for pattern, value in values.items():
        try:
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=_PATTERN_TIMEOUT_S):
                return float(value)
        except (regex.error, TimeoutError) as error:
            raise _unusable(f"the pattern {excerpt(pattern)}", str(error)) from None
    return default


def _unusable(setting: str, reason: str) -> InputError:
    cause = f"{ADAPTER_CONFIG} has {one_line(setting)}, which cannot be used: {reason}."
    return InputError(cause, "Repair or download it.", code="json-unusable", where=ADAPTER_CONFIG)
