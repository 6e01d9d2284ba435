"""Every format by name. Whatever is in `FORMATS` can be planned, written, read and offered."""

from mqtui.formats.floats import FLOATS
from mqtui.formats.format import COMPRESSED_TENSORS, Format
from mqtui.formats.ggml import GGML_TYPES
from mqtui.formats.integers import INTEGERS
from mqtui.formats.tables import TABLES

FORMATS = {format.name: format for format in (*INTEGERS, *FLOATS, *TABLES)} | GGML_TYPES


def written_formats(container: str | None = COMPRESSED_TENSORS) -> dict[str, Format]:
    """The formats that a preset for this container may ask for. With None, those of every container."""
    return {
        name: format
        for name, format in FORMATS.items()
        if format.strategies and container in (None, format.container)
    }


def find_format(type: str, bits: int, scale_type: str | None = None, group_size: int = 0) -> Format | None:
    """Find a format by its elements. One with a `scale_type` must match that and the group size too."""
    for format in FORMATS.values():
        alike = (format.type, format.bits, format.scale_type) == (type, bits, scale_type)
        if alike and (scale_type is None or format.group_size == group_size):
            return format
    return None
