"""Stored codes that already are the planned format, laid out anew without loss."""

from dataclasses import replace

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.codecs import codec_of
from mqtui.plan.entries import Entry
from mqtui_kernels.codec import Encoded
from mqtui_kernels.reference import scale_values


def transcode(
    reader: Reader, entry: Entry, module: Module, rows: range, global_scale: float
) -> Encoded | None:
    """Nothing if the stored scales do not suit the new layout, so that the rows must be requantized."""
    codec = codec_of(entry)
    stored, stored_codec = reader.quantized(module, rows)
    if replace(stored_codec, scale_type=codec.scale_type) != codec or stored.global_scale != global_scale:
        return None
    if stored_codec.scale_type != codec.scale_type:
        stored = replace(stored, scale=scale_values(stored.scale, stored_codec).to(codec.scale_dtype))
    if stored.scale.dtype.itemsize > 1 and not (stored.scale > 0).all():
        return None
    return Encoded(stored, squared_error=0.0, squared_norm=0.0)
