"""What the compiled back ends share: checked arguments, padding, and room for a kernel's results."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui_kernels.backends import Backend
from mqtui_kernels.checks import check_decode, check_encode
from mqtui_kernels.codec import Codec, EncodedStack, NonFiniteError, Quantized
from mqtui_kernels.padding import Padding
from mqtui_kernels.search import Search, SuperBlockSearch, plan_search, plan_super_block_search


class Operands(NamedTuple):
    """Contiguous tensors of whole groups. Each holds one matrix for each global scale, below each other."""

    codec: Codec
    weight: Tensor
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scales: Sequence[float]

    @property
    def n_groups(self) -> int:
        """In each matrix."""
        return self.weight.numel() // self.codec.group_length // len(self.global_scales)


class CompiledBackend(Backend):
    def encode_many(
        self,
        weights: Tensor,
        codec: Codec,
        global_scales: Sequence[float],
        *,
        n_candidates: int = 1,
        importance: Tensor | None = None,
        tensor_scale: float | None = None,
        measure: bool = True,
    ) -> EncodedStack:
        check_encode(weights, codec, global_scales, importance, tensor_scale)
        n_candidates = 1 if tensor_scale else n_candidates
        count, rows, columns = weights.shape
        padding = Padding(codec, count * rows, columns)
        weight = padding.pad_weight(weights.detach().flatten(0, 1))
        importance = (
            padding.pad_importance(importance) if importance is not None and n_candidates > 1 else None
        )
        codes = padding.empty_codes(weight.device)
        scale = weight.new_empty(padding.scale_shape, dtype=codec.scale_dtype)
        zero_point = None if codec.symmetric else torch.empty_like(scale, dtype=torch.int8)

        operands = Operands(padding.codec, weight, codes, scale, zero_point, global_scales)
        if codec.super_block:
            steps = plan_super_block_search(codec, n_candidates, importance is not None)
            self._choose_records(operands, steps, importance)
            search = Search()
        else:
            search = plan_search(codec, n_candidates, importance is not None)
        totals = self._encode(
            operands, search, importance if search.moves else None, float(tensor_scale or 0)
        )
        sums = totals.tolist() if measure else [(math.nan, math.nan)] * count
        if measure and not all(math.isfinite(squared_norm) for _, squared_norm in sums):
            raise NonFiniteError

        def apart(tall: Tensor) -> Tensor:
            return tall.view(count, len(tall) // count, tall.shape[1])

        zero_points = None if zero_point is None else apart(zero_point)
        return EncodedStack(apart(padding.crop_codes(codes)), apart(scale), zero_points, global_scales, sums)

    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        check_decode(quantized, codec, columns, dtype)
        padding = Padding(codec, len(quantized.codes), columns)
        codes, scale = padding.pad_codes(quantized.codes), quantized.scale.contiguous()
        zero_point = None if quantized.zero_point is None else quantized.zero_point.contiguous()
        weight = codes.new_empty(padding.shape, dtype=dtype)
        self._decode(Operands(padding.codec, weight, codes, scale, zero_point, [quantized.global_scale]))
        return padding.crop_weight(weight)

    @abstractmethod
    def _choose_records(
        self, operands: Operands, search: SuperBlockSearch, importance: Tensor | None
    ) -> None:
        """Fill in the scales of super-blocks, which `_encode` then only reads."""

    @abstractmethod
    def _encode(
        self, operands: Operands, search: Search, importance: Tensor | None, tensor_scale: float
    ) -> Tensor:
        """Fill in the codes, scales and zero points. Returns each matrix's squared error and squared norm."""

    @abstractmethod
    def _decode(self, operands: Operands) -> None:
        """Fill in the weight."""
