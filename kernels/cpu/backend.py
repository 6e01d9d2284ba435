"""The CPU back end. A call runs on one thread and releases the GIL, so callers choose the parallelism."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.checks import FLOAT_TYPES
from mqtui_kernels.codec import Codec
from mqtui_kernels.compiled import CompiledBackend, Operands
from mqtui_kernels.cpu import kernels, super_blocks
from mqtui_kernels.cpu.ldlq import round_panel_on_cpu
from mqtui_kernels.cpu.native import launch
from mqtui_kernels.cpu.simd import LANES
from mqtui_kernels.ldlq import Panel, RoundedPanel
from mqtui_kernels.search import Search, SuperBlockSearch

# As fp32, a tile of this many weights stays in a 32 KiB first-level cache while its scales are searched.
_TILE_WEIGHTS = 8192
# Loops over groups this short are unrolled. Longer groups share one kernel, whatever their size.
_UNROLLED_GROUP_SIZE = 128


class CpuBackend(CompiledBackend):
    name = "cpu"

    def round_panel(self, panel: Panel) -> RoundedPanel:
        return round_panel_on_cpu(panel, launch)

    def _choose_records(
        self, operands: Operands, search: SuperBlockSearch, importance: Tensor | None
    ) -> None:
        weight, table = operands.weight, search.table()
        launch(
            super_blocks.choose_records,
            super_blocks.Variant(operands.codec, FLOAT_TYPES[weight.dtype], importance is not None),
            *(_address(weight), _address(importance), table.ctypes.data, _address(operands.scale)),
            *(*weight.shape, len(search.moves), len(search.super_ratios), len(search.neighbours)),
        )

    def _encode(
        self, operands: Operands, search: Search, importance: Tensor | None, tensor_scale: float
    ) -> Tensor:
        codec, weight, codes, scale, zero_point, global_scales = operands
        count, per_tile = len(global_scales), _groups_per_tile(codec)
        scratch = weight.new_empty(per_tile * codec.group_length, dtype=torch.float32)
        sums = np.empty((count, 2, LANES))
        arrays = np.array(global_scales, np.float32), search.table(), sums
        launch(
            kernels.encode,
            _variant(codec, weight.dtype, search, importance is not None),
            *map(_address, (weight, codes, scale, zero_point, importance, scratch)),
            *(array.ctypes.data for array in arrays),
            *(count, operands.n_groups, per_tile, weight.shape[1], codec.group_size, len(search.moves)),
            tensor_scale,
        )
        return torch.from_numpy(sums.sum(2))

    def _decode(self, operands: Operands) -> None:
        codec, weight, codes, scale, zero_point, (global_scale,) = operands
        launch(
            kernels.decode,
            _variant(codec, weight.dtype),
            *map(_address, (codes, scale, zero_point, weight)),
            *(operands.n_groups, _groups_per_tile(codec), weight.shape[1], codec.group_size),
            float(global_scale),
        )

    def _amax(self, weight: Tensor) -> float:
        weight = weight.contiguous()
        if weight.numel() % LANES:
            weight = pad(weight.flatten(), (0, -weight.numel() % LANES))
        lanes = np.empty(LANES, np.float32)
        launch(kernels.amax, FLOAT_TYPES[weight.dtype], _address(weight), lanes.ctypes.data, weight.numel())
        return float(lanes.max())


@cache
def _variant(
    codec: Codec, dtype: torch.dtype, search: Search | None = None, weighted: bool = False
) -> kernels.Variant:
    """Drops what is passed at run time, so that as few kernels as possible are compiled."""
    fixed_size = codec.group_size <= _UNROLLED_GROUP_SIZE
    return kernels.Variant(
        codec if fixed_size else replace(codec, group_size=1),
        fixed_size,
        FLOAT_TYPES[dtype],
        replace(search, moves=()) if search and search.moves else None,
        weighted,
    )


def _groups_per_tile(codec: Codec) -> int:
    return min(max(_TILE_WEIGHTS // codec.group_length, 1), LANES)


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"the cpu back end needs tensors on the CPU, not on {tensor.device}")
    return tensor.data_ptr()
