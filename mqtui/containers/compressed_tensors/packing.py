"""Where compressed-tensors keeps the codes and scales that the kernels give."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mqtui.containers.container import EncodedRows, TensorPart
from mqtui.formats.compressed_tensors import layout_specs


def pack(rows: EncodedRows) -> Iterator[TensorPart]:
    scheme, shape, first_row, codes, scales, zero_points, global_scales = rows
    specs = layout_specs(scheme, scheme.storage, shape, "F32")  # only their names matter
    yield TensorPart("weight" if "weight" in specs else "weight_packed", first_row * codes.shape[2], codes)
    if scheme.strategy != "tensor":
        yield TensorPart("weight_scale", first_row // scheme.tile(*shape)[0] * scales.shape[2], scales)
    elif first_row == 0:
        yield TensorPart("weight_scale", 0, scales[:, 0])
    if zero_points is not None:
        start_byte = first_row * scheme.bits // 8 * zero_points.shape[2]
        yield TensorPart("weight_zero_point", start_byte, pack_zero_points(zero_points, scheme.bits))
    if first_row == 0 and "weight_shape" in specs:
        yield TensorPart("weight_shape", 0, np.full((len(codes), 2), shape, np.int64))
    if first_row == 0 and scheme.has_global_scale:
        yield TensorPart("weight_global_scale", 0, np.array(global_scales, np.float32))


def pack_zero_points(zero_points: NDArray[np.int8], bits: int) -> NDArray[np.int32]:
    """Signed zero points [B, N, groups] as words [B, ⌈N × bits / 32⌉, groups], packed down the rows."""
    count, rows, groups = zero_points.shape
    fields = np.ascontiguousarray(zero_points.mT).view(np.uint8) + (1 << bits - 1)
    stream = np.unpackbits(fields[..., None], axis=-1, count=bits, bitorder="little").reshape(
        count, groups, -1
    )
    stream = np.pad(stream, ((0, 0), (0, 0), (0, -rows * bits % 32)))
    return np.packbits(stream, axis=-1, bitorder="little").view(np.int32).mT
