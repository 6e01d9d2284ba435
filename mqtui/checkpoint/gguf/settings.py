"""A text model's settings, complete and checked, whether they come from a config or from a GGUF file."""

from collections.abc import Mapping
from typing import Any

from mqtui.checkpoint.gguf.families import GgufFamily, family_of, unsupported
from mqtui.checkpoint.roles import text_tables
from mqtui.errors import InputError
from mqtui.text import excerpt

MAX_COUNT = 4096
"""Of layers, and of the experts in a layer."""

_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}


class Numbers(dict[str, Any]):
    """Settings from a file that anybody may have written. `count` and `real` check what they give."""

    def count(self, name: str, most: int = 2**31 - 1) -> int:
        value = self.get(name)
        if type(value) is not int or not 0 < value <= most:
            raise _bad(name, value, f"a whole number from 1 to {most:,}")
        return value

    def real(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self[name]
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise _bad(name, value, "a positive number")
        return float(value)


def _bad(name: str, value: object, wanted: str) -> InputError:
    cause = f"The model's {name} is {'missing' if value is None else excerpt(value)}, and must be {wanted}."
    return InputError(cause, "Use an intact copy of the model.", code="gguf-setting", where=name)


class Settings(Numbers):
    """A transformers config's text model, with the defaults that transformers would give it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.family: GgufFamily = family_of(config)
        *_, text = text_tables(config)
        super().__init__({**_LLAMA_DEFAULTS, **self.family.required, **self.family.defaults, **text})
        heads = self.count("num_attention_heads")
        self["head_dim"] = self.get("head_dim") or self.count("hidden_size") // heads
        self["num_key_value_heads"] = self.get("num_key_value_heads") or heads
        experts = self.get("num_experts") or self.get("num_local_experts")
        self["num_experts"] = self["num_local_experts"] = experts or 0
        self.layer_count = self.count("num_hidden_layers", MAX_COUNT)

    @property
    def layer_types(self) -> list[str]:
        """As the config lists them, or else as its period gives them."""
        if listed := self.get("layer_types"):
            if not isinstance(listed, list) or len(listed) != self.layer_count:
                raise _bad("layer_types", listed, "a list with an entry for each layer")
            return ["full_attention" if kind == "attention" else str(kind) for kind in listed]
        for setting, other in PERIODS.items():
            if setting in self.family.defaults:
                return periodic(self.layer_count, self.count(setting), other)
        return ["full_attention"] * self.layer_count

    def period(self, other: str) -> int:
        """Every so many layers one has full attention. llama.cpp knows no other pattern."""
        types = self.layer_types
        period = [*types, "full_attention"].index("full_attention") + 1
        if period > self.layer_count or types != periodic(self.layer_count, period, other):
            raise unsupported("layer_types", types)
        return period

    def require(self, values: Mapping[str, Any]) -> None:
        for setting, value in values.items():
            if (self.get(setting) or None) != (value or None):
                raise unsupported(setting, self.get(setting))


PERIODS = {"full_attention_interval": "linear_attention", "sliding_window_pattern": "sliding_attention"}
"""The settings that say how often a layer has full attention, with what the other layers have."""


def periodic(layer_count: int, period: int, other: str) -> list[str]:
    return [other if (layer + 1) % period else "full_attention" for layer in range(layer_count)]
