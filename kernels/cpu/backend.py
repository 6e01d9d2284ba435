"""The Numba back end. A call runs on one thread and releases the GIL, so callers choose the parallelism."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.checks import check_decode, check_encode, check_weight
from mqtui_kernels.codec import FLOAT_TYPES, Codec, Encoded, NonFiniteError, Quantized
from mqtui_kernels.cpu import kernels
from mqtui_kernels.cpu.jit import launch
from mqtui_kernels.cpu.kernels import Variant
from mqtui_kernels.cpu.simd import LANES
from mqtui_kernels.cpu.sweep import sweep_on_cpu
from mqtui_kernels.padding import Padding
from mqtui_kernels.search import Search, plan_search
from mqtui_kernels.sweep import Panel, Swept

# As fp32, a tile of this many weights stays in a 32 KiB first-level cache while its scales are searched.
_TILE_WEIGHTS = 8192
# Loops over groups this short are unrolled. Longer groups share one kernel, whatever their size.
_UNROLLED_GROUP_SIZE = 128

_move_table = cache(Search.table)


class NumbaBackend:
    name = "numba"

    def encode(
        self,
        weight: Tensor,
        codec: Codec,
        *,
        n_candidates: int = 1,
        importance: Tensor | None = None,
        global_scale: float = 1.0,
        tensor_scale: float | None = None,
    ) -> Encoded:
        check_encode(weight, codec, importance, global_scale, tensor_scale)
        search = plan_search(codec, 1 if tensor_scale else n_candidates, importance is not None)
        padding = Padding(codec, *weight.shape)
        weight = padding.pad_weight(weight)
        importance = padding.pad_importance(importance) if importance is not None and search.moves else None

        codes = padding.empty_codes(weight.device)
        scale = weight.new_empty(padding.scale_shape, dtype=codec.scale_dtype)
        zero_point = None if codec.symmetric else torch.empty_like(scale, dtype=torch.int8)
        n_groups, per_tile, columns, group_size = _geometry(padding)
        scratch = weight.new_empty(per_tile * padding.codec.group_length, dtype=torch.float32)
        sums = np.empty((2, LANES))
        moves = _move_table(search)  # named, since the cache may keep another thread's table instead
        launch(
            kernels.encode,
            _variant(padding.codec, weight.dtype, search, importance is not None),
            *map(_address, (weight, importance, moves, scratch, codes, scale, zero_point)),
            sums.ctypes.data,
            *(n_groups, per_tile, columns, group_size, len(search.moves)),
            *(float(global_scale), float(tensor_scale or 0)),
        )
        squared_error, squared_norm = sums.sum(1).tolist()
        if not math.isfinite(squared_norm):
            raise NonFiniteError
        quantized = Quantized(padding.crop_codes(codes), scale, zero_point, global_scale)
        return Encoded(quantized, squared_error, squared_norm)

    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        check_decode(quantized, codec, columns, dtype)
        padding = Padding(codec, len(quantized.codes), columns)
        codes, scale = padding.pad_codes(quantized.codes), quantized.scale.contiguous()
        zero_point = None if quantized.zero_point is None else quantized.zero_point.contiguous()
        weight = codes.new_empty(padding.shape, dtype=dtype)
        launch(
            kernels.decode,
            _variant(padding.codec, dtype),
            *map(_address, (codes, scale, zero_point, weight)),
            *_geometry(padding),
            float(quantized.global_scale),
        )
        return padding.crop_weight(weight)

    def sweep(self, panel: Panel) -> Swept:
        return sweep_on_cpu(panel, launch)

    def amax(self, weight: Tensor) -> float:
        check_weight(weight)
        weight = weight.contiguous()
        if weight.numel() % LANES:
            weight = pad(weight.flatten(), (0, -weight.numel() % LANES))
        lanes = np.empty(LANES, np.float32)
        launch(kernels.amax, FLOAT_TYPES[weight.dtype], _address(weight), lanes.ctypes.data, weight.numel())
        if not np.isfinite(lanes).all():
            raise NonFiniteError
        return float(lanes.max())


@cache
def _variant(
    codec: Codec, dtype: torch.dtype, search: Search | None = None, weighted: bool = False
) -> Variant:
    """Drops what is passed at run time, so that as few kernels as possible are compiled."""
    fixed_size = codec.group_size <= _UNROLLED_GROUP_SIZE
    return Variant(
        codec if fixed_size else replace(codec, group_size=1),
        fixed_size,
        FLOAT_TYPES[dtype],
        replace(search, moves=()) if search and search.moves else None,
        weighted,
    )


def _geometry(padding: Padding) -> tuple[int, int, int, int]:
    """The number of groups, the groups in a tile, the columns and the group size."""
    codec = padding.codec
    per_tile = min(max(_TILE_WEIGHTS // codec.group_length, 1), LANES)
    return math.prod(padding.scale_shape), per_tile, padding.shape[1], codec.group_size


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"the numba back end needs tensors on the CPU, not on {tensor.device}")
    return tensor.data_ptr()
