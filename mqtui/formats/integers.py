"""Integers on an even grid, with a float scale and perhaps a zero point."""

from typing import Any

from mqtui.formats.format import PACKED, Format

_WEIGHT_ONLY = ("group", "channel")


def _integer(bits: int, summary: str, **settings: Any) -> Format:
    name = f"int{bits}"
    return Format(name, summary, element=name, type="int", bits=bits, storage=PACKED, **settings)


INTEGERS = (
    _integer(
        4,
        "4-bit integers: about a quarter of the size, on any recent GPU",
        strategies={16: _WEIGHT_ONLY, 8: _WEIGHT_ONLY},
        group_size=32,
        typical_error=6.6e-3,
    ),
    _integer(
        8,
        "8-bit integers: half the size and nearly lossless",
        strategies={16: _WEIGHT_ONLY, 8: ("channel", "tensor")},
        activation_storage="int-quantized",
        typical_error=2.4e-5,
    ),
    *(_integer(bits, f"{bits}-bit integers") for bits in (1, 2, 3, 5, 6, 7)),
)
