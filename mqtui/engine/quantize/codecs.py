"""From a scheme to the kernels' description of it, and from their results to stored tensors."""

from typing import cast

import torch
from torch import Tensor

from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import SCALE_DTYPES
from mqtui.plan.entries import Entry
from mqtui_kernels.codec import Codec, Element, Quantized, ScaleType
from mqtui_kernels.reference import pack_zero_points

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
    scale_dtype = entry.outputs["weight_scale"].dtype
    signed = bool(entry.group and entry.group.signed_scales)
    return make_codec(entry.scheme, entry.module.shape[1], scale_dtype, entry.storage == PACKED, signed)


def candidate_count(entry: Entry) -> int:
    return 1 if not entry.group or entry.rounding == "rtn" else entry.group.n_candidates


def stored_tensors(entry: Entry, quantized: Quantized, first_row: int) -> dict[str, tuple[Tensor, int]]:
    """Each parameter's share of some rows of a module, with the row of its own at which that starts."""
    assert entry.scheme
    tensors = {"weight" if "weight" in entry.outputs else "weight_packed": (quantized.codes, first_row)}
    if entry.scheme.strategy != "tensor":
        tensors["weight_scale"] = quantized.scale, first_row // entry.scheme.tile(*entry.module.shape)[0]
    elif first_row == 0:
        tensors["weight_scale"] = quantized.scale[0], 0
    if quantized.zero_point is not None:
        bits = entry.scheme.bits
        tensors["weight_zero_point"] = pack_zero_points(quantized.zero_point, bits), first_row * bits // 32
    if first_row == 0 and "weight_shape" in entry.outputs:
        tensors["weight_shape"] = torch.tensor(entry.module.shape), 0
    if first_row == 0 and "weight_global_scale" in entry.outputs:
        tensors["weight_global_scale"] = torch.tensor([quantized.global_scale], dtype=torch.float32), 0
    return tensors
