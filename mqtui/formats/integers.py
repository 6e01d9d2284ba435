"""Integers on an even grid, with a float scale and perhaps a zero point."""

from typing import Any

from mqtui.formats.format import PACKED, Format

_WEIGHT_ONLY = ("group", "channel")


def _integer(bits: int, summary: str, **settings: Any) -> Format:
    name, summary = f"int{bits}", f"{bits}-bit integers: {summary}"
    settings = {"strategies": {16: _WEIGHT_ONLY}, "group_size": 32 if bits <= 4 else 128} | settings
    return Format(name, summary, element=name, type="int", bits=bits, storage=PACKED, **settings)


INTEGERS = (
    _integer(
        4,
        "about a quarter of the size, on any recent GPU",
        strategies={16: _WEIGHT_ONLY, 8: _WEIGHT_ONLY},
        typical_error=6.6e-3,
    ),
    _integer(
        8,
        "half the size and nearly lossless",
        strategies={16: _WEIGHT_ONLY, 8: ("channel", "tensor")},
        activation_storage="int-quantized",
        typical_error=2.4e-5,
    ),
    _integer(2, "for the few modules that hardly matter", typical_error=0.12),
    _integer(3, "a fifth of the size; needs a calibrated method", typical_error=2.8e-2),
    _integer(5, "a third of the size, and a quarter of int4's loss", typical_error=1.55e-3),
    _integer(6, "two fifths of the size, with little loss", typical_error=3.7e-4),
    _integer(7, "a little smaller than int8", typical_error=9e-5),
    _integer(1, "only read", strategies={}),
)
