"""A PEFT adapter's `adapter_config.json`: the part that decides a merge, and what cannot be merged."""

import math
import os
import re
from typing import Any, Literal

import regex
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from mqtui.checkpoint.files import read_json
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError
from mqtui.text import excerpt, one_line

ADAPTER_CONFIG = "adapter_config.json"

_PATTERN_TIMEOUT_S = 1
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# These took a part out of each weight, which can be found again. The others went by data or by chance.
_DECOMPOSITIONS = ("pissa", "olora")
_CHANGES_THE_BASE = "changed the base's weights before training"
_UNMERGEABLE = {
    "peft_type": "is not a LoRA",
    "init_lora_weights": _CHANGES_THE_BASE,
    "kasa_config": _CHANGES_THE_BASE,
    "alora_invocation_tokens": "applies to some tokens only",
    "arrow_config": "routes each token among several adapters",
    "layer_replication": "adds layers that share their weights",
}
# PEFT switches each new variant on by a key named use_* or *_config. These are supported or have no effect.
_HARMLESS = {
    *(f"use_{name}" for name in ("bdlora", "dora", "qalora", "rslora")),
    *(f"{name}_config" for name in ("astra", "corda", "eva", "loftq", "lora_ga", "megatron")),
    *(f"{name}_config" for name in ("monteclora", "runtime", "velora")),
}


class BlockDiagonal(BaseModel, frozen=True):
    target_modules_bd_a: list[str] | None = None
    target_modules_bd_b: list[str] | None = None
    nblocks: PositiveInt = 1


class AdapterSettings(BaseModel, frozen=True):
    """The fields have PEFT's names and defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    peft_version: str = "0"
    task_type: str | None = None
    auto_mapping: dict[str, Any] = {}
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    init_lora_weights: bool | str = True
    use_rslora: bool = False
    use_dora: bool = False
    use_qalora: bool = False
    use_bdlora: BlockDiagonal = BlockDiagonal()
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False
    lora_b_layout: Literal["rank_major", "grouped_by_expert"] | None = Field(None, alias="lora_B_layout")
    """Unsloth's record of how the columns of a stacked B are ordered. PEFT's own order is rank_major."""

    @property
    def base(self) -> tuple[str, str | None]:
        """Its name and revision. A folder in another machine's Hub cache stands for its repository."""
        name = self.base_model_name_or_path or ""
        if (cached := _IN_HUB_CACHE.search(name)) and not os.path.exists(name):  # noqa: PTH110
            return f"{cached[1]}/{cached[2]}", cached[3]
        return name, None if self.revision == "unsloth" else self.revision  # Unsloth once signed its work so

    @property
    def decomposition(self) -> str:
        return str(self.init_lora_weights) if self.init_lora_weights in _DECOMPOSITIONS else ""

    def rank(self, target: str) -> int:
        return int(_by_pattern(self.rank_pattern, target, self.r))

    def scaling(self, target: str) -> float:
        rank = self.rank(target)
        alpha = _by_pattern(self.alpha_pattern, target, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def blocks(self, module: str) -> tuple[int, int]:
        """The number of diagonal blocks in B and in A."""
        own = self.use_bdlora
        up, down = (
            own.nblocks if any(pattern in module for pattern in patterns or ()) else 1
            for patterns in (own.target_modules_bd_b, own.target_modules_bd_a)
        )
        return up, down

    def copies(self, module: str) -> bool:
        """Whether training worked on a copy of the module, which shares its weight with nothing."""
        return any(_ends_with(module, name) for name in self.modules_to_save)

    def targeted_parameters(self, module: str) -> set[str]:
        """The names of the parameters that `target_parameters` takes, if the module has them."""
        leaves = ((target, target.rpartition(".")[2]) for target in self.target_parameters)
        return {leaf for target, leaf in leaves if _ends_with(f"{module}.{leaf}", target)}

    def token_ids(self, module: str) -> list[int]:
        """A tied head may be saved with the embedding's trained tokens, though only that one is named."""
        ids = self.trainable_token_indices
        if isinstance(ids, list):
            return ids
        return next((ids[name] for name in ids if _ends_with(module, name)), next(iter(ids.values()), []))

    @property
    def doubles_out_proj(self) -> bool:
        """Before 0.22, PEFT applied the LoRA of a MultiheadAttention's out_proj twice, in training too."""
        return [*map(int, re.findall(r"\d{1,9}", self.peft_version))] < [0, 22]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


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
        reason = _UNMERGEABLE.get(key, "is a variant that mqtui does not know")
        raise unsupported(source, f"has {one_line(key)} = {excerpt(raw.get(key))}, so it {reason}")
    try:
        return AdapterSettings.model_validate({key: value for key, value in raw.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        raise _unusable(f"{fault['loc'][0]} = {excerpt(fault['input'])}", fault["msg"]) from None


def unsupported(source: Source, fault: str) -> InputError:
    cause = f"The adapter {source.name} cannot be merged: it {fault}."
    remedy = "If PEFT's merge_and_unload takes it, quantize that result. If not, serve it beside its base."
    return InputError(cause, remedy, code="adapter-unsupported", where=source.name)


def _unsupported_key(raw: dict[str, Any]) -> str | None:
    if raw.get("peft_type") != "LORA":
        return "peft_type"
    if raw.get("init_lora_weights") not in (*_PLAIN_INITIALIZATIONS, *_DECOMPOSITIONS):
        return "init_lora_weights"
    switches = (
        key for key in raw if key.startswith("use_") or key.endswith("_config") or key in _UNMERGEABLE
    )
    checked = {*_HARMLESS, "peft_type", "init_lora_weights"}
    return next((key for key in switches if raw[key] and key not in checked), None)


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
