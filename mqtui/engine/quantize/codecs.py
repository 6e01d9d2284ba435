"""From a scheme to the kernels' description of it."""

from typing import cast

from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import SCALE_DTYPES
from mqtui.plan.entries import Entry
from mqtui_kernels.codec import Codec, Element, ScaleType

_SCALE_TYPES = {dtype: name for name, dtype in SCALE_DTYPES.items()} | {"F8_E8M0": "e8m0"}


def make_codec(scheme: Scheme, columns: int, scale_dtype: str, packed: bool, signed: bool = False) -> Codec:
    """A scale per tensor is handled as the same scale on every row, so that rows can be streamed."""
    block_rows, group_size = scheme.tile(1, columns)
    element, scale_type = (
        cast(Element, scheme.definition.element),
        cast(ScaleType, _SCALE_TYPES[scale_dtype]),
    )
    return Codec(
        element, scale_type, group_size, block_rows, scheme.symmetric, packed or not scheme.is_integer, signed
    )


def codec_of(entry: Entry) -> Codec:
    assert entry.scheme
    signed = bool(entry.group and entry.group.signed_scales)
    return make_codec(entry.scheme, entry.module.shape[1], entry.scale_dtype, entry.storage == PACKED, signed)


def candidate_count(entry: Entry) -> int:
    return 1 if not entry.group or entry.rounding == "rtn" else entry.group.n_candidates
