"""Codes that index a table of 16 values, which bitsandbytes stores beside them. They are only read."""

from mqtui.formats.format import Format

TABLES = tuple(
    Format(name, summary, element="table", type="table", bits=4, storage="bitsandbytes", group_size=64)
    for name, summary in (
        ("nf4", "bitsandbytes' 4-bit quantiles of the normal distribution"),
        ("fp4", "bitsandbytes' 4-bit floats"),
    )
)
