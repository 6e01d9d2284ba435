"""Argument checks for every back end. Compiled kernels trust shapes, so nothing reaches them unchecked."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mqtui_kernels.codec import SUPER_BLOCK_SIZE, Codec, Quantized, ScaleType

FLOAT_TYPES: dict[torch.dtype, ScaleType] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}


def check_weight(weight: Tensor) -> None:
    if weight.dtype not in FLOAT_TYPES:
        raise ValueError(f"weights must be bf16, fp16 or fp32, not {weight.dtype}")


def check_encode(
    weights: Tensor,
    codec: Codec,
    global_scales: Sequence[float],
    importance: Tensor | None,
    tensor_scale: float | None,
) -> None:
    check_weight(weights)
    if weights.ndim != 3:
        raise ValueError(f"weights must be a matrix, not {list(weights.shape[1:])}")
    _check_width(codec, weights.shape[2])
    if len(weights) > 1 and weights.shape[1] % codec.block_rows:
        raise ValueError(f"matrices in a stack must have whole blocks of {codec.block_rows} rows")
    if importance is not None:
        _expect("importance", importance, (weights.shape[2],), torch.float32, weights.device)
    if len(global_scales) != len(weights) or not all(0 < scale < math.inf for scale in global_scales):
        raise ValueError(f"each matrix needs a finite and positive global_scale, not {global_scales}")
    if tensor_scale is not None and not (
        codec.symmetric and not codec.signed_scales and not codec.super_block and 0 < tensor_scale < math.inf
    ):
        raise ValueError(
            f"tensor_scale {tensor_scale} must be finite and positive, and replace only plain scales"
        )


def check_decode(quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"can decode to bf16, fp16 or fp32, not {dtype}")
    _check_width(codec, columns)
    rows, device = len(quantized.codes), quantized.codes.device
    _expect("codes", quantized.codes, codec.codes_shape(rows, columns), codec.codes_dtype, device)
    _expect("scale", quantized.scale, codec.scale_shape(rows, columns), codec.scale_dtype, device)
    if (quantized.zero_point is None) != codec.symmetric:
        raise ValueError("zero points must be given for an asymmetric codec, and only for one")
    if quantized.zero_point is not None:
        _expect("zero_point", quantized.zero_point, codec.scale_shape(rows, columns), torch.int8, device)


def _check_width(codec: Codec, columns: int) -> None:
    if codec.super_block and columns % SUPER_BLOCK_SIZE:
        raise ValueError(f"rows must be whole super-blocks of {SUPER_BLOCK_SIZE}, not {columns} wide")
    if codec.grid.is_table and (columns % codec.group_size or codec.group_size % 16):
        raise ValueError(f"a table has no zero to pad with, and {columns} columns do not suit {codec}")


def _expect(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {device}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
