"""The CPU back end. A call runs on one thread and releases the GIL, so callers choose the parallelism."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.checks import FLOAT_TYPES, check_decode, check_encode, check_weight
from mqtui_kernels.codec import Codec, Encoded, NonFiniteError, Quantized
from mqtui_kernels.cpu import kernels
from mqtui_kernels.cpu.matrices import encode_matrices, groups_per_tile, variant_of
from mqtui_kernels.cpu.native import launch
from mqtui_kernels.cpu.simd import LANES
from mqtui_kernels.cpu.sweep import sweep_on_cpu
from mqtui_kernels.padding import Padding
from mqtui_kernels.search import plan_search
from mqtui_kernels.sweep import Panel, Swept


class CpuBackend:
    name = "cpu"

    def encode(
        self,
        weight: Tensor,
        codec: Codec,
        *,
        n_candidates: int = 1,
        importance: Tensor | None = None,
        global_scale: float = 1.0,
        tensor_scale: float | None = None,
        measure: bool = True,
    ) -> Encoded:
        check_encode(weight, codec, importance, global_scale, tensor_scale)
        search = plan_search(codec, 1 if tensor_scale else n_candidates, importance is not None)
        padding = Padding(codec, *weight.shape)
        weight = padding.pad_weight(weight)
        importance = padding.pad_importance(importance) if importance is not None and search.moves else None

        codes = padding.empty_codes(weight.device)
        scale = weight.new_empty(padding.scale_shape, dtype=codec.scale_dtype)
        zero_point = None if codec.symmetric else torch.empty_like(scale, dtype=torch.int8)
        sums = encode_matrices(
            padding.codec,
            FLOAT_TYPES[weight.dtype],
            search,
            np.array([[*map(_address, (weight, codes, scale, zero_point)), *padding.shape]]),
            np.array([global_scale]),
            importance_address=_address(importance),
            tensor_scale=tensor_scale or 0.0,
        )
        squared_error, squared_norm = sums[0].tolist()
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
            variant_of(padding.codec, FLOAT_TYPES[dtype]),
            *map(_address, (codes, scale, zero_point, weight)),
            *(math.prod(padding.scale_shape), groups_per_tile(padding.codec)),
            *(padding.shape[1], padding.codec.group_size),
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


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"the cpu back end needs tensors on the CPU, not on {tensor.device}")
    return tensor.data_ptr()
