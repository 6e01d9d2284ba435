"""The encoding kernel on matrices that lie at addresses, any number in one call. Nothing here needs torch."""

from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mqtui_kernels.codec import Codec, ScaleType, aligned_bytes
from mqtui_kernels.cpu import kernels
from mqtui_kernels.cpu.kernels import Variant
from mqtui_kernels.cpu.native import launch
from mqtui_kernels.cpu.simd import LANES
from mqtui_kernels.search import Search

# As fp32, a tile of this many weights stays in a 32 KiB first-level cache while its scales are searched.
_TILE_WEIGHTS = 8192
# Loops over groups this short are unrolled. Longer groups share one kernel, whatever their size.
_UNROLLED_GROUP_SIZE = 128

_move_table = cache(Search.table)


def encode_matrices(
    codec: Codec,
    float_type: ScaleType,
    search: Search,
    table: NDArray[np.int64],
    global_scales: NDArray[np.float64],
    *,
    importance_address: int = 0,
    tensor_scale: float = 0.0,
) -> NDArray[np.float64]:
    """Quantize the matrices, and return [matrices, 2]: the squared error and the squared norm of each.

    A row of `table` holds the addresses of a matrix's weights, codes, scales and zero points, then its rows
    and its columns, which are whole groups. A weight that is not finite makes its matrix's sums NaN.
    """
    table, global_scales = np.ascontiguousarray(table, np.int64), np.ascontiguousarray(global_scales, float)
    if table.shape != (len(global_scales), kernels.TABLE_WIDTH):
        raise ValueError(f"a table of {list(table.shape)} does not describe {len(global_scales)} matrices")
    if codec.group_size % LANES or (table[:, 4:] % (codec.block_rows, codec.group_size)).any():
        raise ValueError(f"the matrices need padding for {codec}")
    scratch = aligned_bytes(4 * groups_per_tile(codec) * codec.group_length)
    sums = np.empty((len(table), 2, LANES))
    moves = _move_table(search)  # named, since the cache may keep another thread's table instead
    launch(
        kernels.encode,
        variant_of(codec, float_type, search, importance_address != 0),
        *(array.ctypes.data for array in (table, global_scales, moves, scratch, sums)),
        *(importance_address, len(table), groups_per_tile(codec), codec.group_size, len(search.moves)),
        float(tensor_scale),
    )
    totals: NDArray[np.float64] = sums.sum(2)
    return totals


@cache
def variant_of(
    codec: Codec, float_type: ScaleType, search: Search | None = None, weighted: bool = False
) -> Variant:
    """Drops what is passed at run time, so that as few kernels as possible are compiled."""
    fixed_size = codec.group_size <= _UNROLLED_GROUP_SIZE
    return Variant(
        codec if fixed_size else replace(codec, group_size=1),
        fixed_size,
        float_type,
        replace(search, moves=()) if search and search.moves else None,
        weighted,
    )


def groups_per_tile(codec: Codec) -> int:
    return min(max(_TILE_WEIGHTS // codec.group_length, 1), LANES)
