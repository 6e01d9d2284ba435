"""`reference.py` once more in NumPy, so that a job without torch can check its kernels.

Tests hold the two equal. It covers what such a job does: whole groups, no importance, no scale per tensor.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mqtui_kernels.codec import GRIDS, Codec, Element, ScaleType
from mqtui_kernels.search import Search

Floats = NDArray[Any]
Bytes = NDArray[np.uint8]

_WITHIN_GROUP = (1, 3)


class Scales(NamedTuple):
    """Both fp32 [blocks, 1, groups, 1]."""

    scale: Floats
    zero: Floats


def grouped(matrix: Floats, codec: Codec) -> Floats:
    """[N, K] as [blocks, block_rows, groups, group_size]."""
    return matrix.reshape(-1, codec.block_rows, matrix.shape[1] // codec.group_size, codec.group_size)


def choose_scales(x: Floats, codec: Codec, search: Search, global_scale: float) -> Scales:
    low, high = (
        x.min(_WITHIN_GROUP, keepdims=True).clip(max=0),
        x.max(_WITHIN_GROUP, keepdims=True).clip(min=0),
    )
    sign = np.where((high > -low) & codec.signed_scales, -1, 1).astype(np.float32)
    extent = np.maximum(-low, high) if codec.symmetric else high * 0.5 - low * 0.5
    if codec.scale_type == "e8m0":
        exact = _floor_power_of_two(_add_to_bits(extent, 1 << 21)) * codec.grid.per_top_binade
    else:
        exact = extent / codec.reach
    scale = _round_scale(exact * global_scale, codec)
    zero = np.zeros_like(scale)
    if not codec.symmetric:
        zero = round_to_grid(codec.grid.lowest - low / (scale / global_scale), codec.element)
    if search.moves:
        scale, zero = _search(x * sign, Scales(scale, zero), (low + high) * 0.5, codec, search, global_scale)
    return Scales(scale * sign, zero)


def values_under(scales: Scales, x: Floats, codec: Codec, global_scale: float) -> Floats:
    """The grid values that grouped weights round to."""
    x = x / (scales.scale / global_scale)
    return round_to_grid(x if codec.symmetric else x + scales.zero, codec.element)


def round_to_grid(x: Floats, element: Element) -> Floats:
    grid = GRIDS[element]
    x = x.clip(grid.lowest, grid.highest)
    spacing: Any = 1.0
    if not grid.is_integer:
        spacing = _floor_power_of_two(x).clip(min=2.0**grid.min_exponent) * 2.0**-grid.mantissa_bits
    rounded: Floats = np.rint(x / spacing) * spacing
    return rounded


def pack(values: Floats, codec: Codec) -> Bytes:
    """Grid values [N, K] as the bytes of their stored codes."""
    if codec.grid.is_integer:
        return _pack_fields(values.astype(np.int16) + codec.code_offset, codec.code_bits)
    codes = np.searchsorted(_magnitudes(codec.element), np.abs(values))
    return _pack_fields(codes + (np.signbit(values) << codec.code_bits - 1), codec.code_bits)


def pack_zero_points(zero_point: NDArray[np.int8], bits: int) -> Bytes:
    """Signed zero points [N, groups] as the bytes of int32 [⌈N × bits / 32⌉, groups]."""
    stream = _pack_fields(zero_point.T.astype(np.int16) + (1 << bits - 1), bits)
    words = np.zeros((len(stream), math.ceil(stream.shape[1] / 4)), np.int32)
    words.view(np.uint8)[:, : stream.shape[1]] = stream
    return words.T.flatten().view(np.uint8)


def widen(stored: Bytes, kind: ScaleType) -> Floats:
    """The bytes of weights or scales as fp32."""
    if kind == "bf16":
        return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind == "e8m0":
        return (stored.astype(np.uint32) << 23).view(np.float32).clip(min=2.0**-127)
    if kind == "e4m3":
        magnitudes = _magnitudes("e4m3")
        return np.concatenate([magnitudes, -magnitudes])[stored]
    return stored.view(np.float16 if kind == "fp16" else np.float32).astype(np.float32)


def narrow(x: Floats, kind: ScaleType) -> Bytes:
    """Finite fp32 as the bytes of bf16, fp16 or fp32: to nearest even."""
    if kind == "bf16":
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)
    return x.astype(np.float16 if kind == "fp16" else np.float32).view(np.uint8)


def _search(
    x: Floats, plain: Scales, middle: Floats, codec: Codec, search: Search, global_scale: float
) -> Scales:
    def attempt(scale: Floats, zero: Floats) -> tuple[Floats, Floats]:
        target = x * (global_scale / scale)
        values = round_to_grid(target + zero, codec.element) - zero
        fitted = scale
        if search.refit:
            correction = _group_sum(values * (target - values)) / _group_sum(values**2).clip(min=2.0**-126)
            fitted = _round_scale(scale + scale * correction, codec)
            values = values * (fitted / scale)
        return fitted, _group_sum((target - values) ** 2) * (scale / plain.scale) ** 2

    best_zero = zero = plain.zero
    best_scale, best_error = attempt(*plain)
    for move in search.moves:
        moved = _add_to_bits(plain.scale, int(move)) if search.stepped else plain.scale * move
        scale = _round_scale(moved, codec)
        if not codec.symmetric:
            zero = round_to_grid(-0.5 - middle * (global_scale / scale), codec.element)
        fitted, error = attempt(scale, zero)
        better = error < best_error
        best_scale, best_zero = np.where(better, fitted, best_scale), np.where(better, zero, best_zero)
        best_error = np.where(better, error, best_error)
    return Scales(best_scale, best_zero)


def _round_scale(scale: Floats, codec: Codec) -> Floats:
    scale = np.ascontiguousarray(scale.clip(codec.min_scale, codec.max_scale))
    if codec.scale_type == "e8m0":
        return _floor_power_of_two(scale)
    if codec.scale_type == "e4m3":
        return round_to_grid(scale, "e4m3")
    return widen(narrow(scale, codec.scale_type), codec.scale_type)


def _magnitudes(element: Element) -> Floats:
    """Of a float's codes without their sign, in order."""
    grid = GRIDS[element]
    binade, fraction = np.divmod(np.arange(1 << grid.bits - 1), 1 << grid.mantissa_bits)
    steps = np.where(binade, (fraction + (1 << grid.mantissa_bits)) * 2.0 ** (binade - 1), fraction)
    return np.where(steps * grid.smallest > grid.highest, np.nan, steps * grid.smallest).astype(np.float32)


def _pack_fields(fields: NDArray[Any], bits: int) -> Bytes:
    spread = np.unpackbits(fields.astype(np.uint8)[:, :, None], axis=2, count=bits, bitorder="little")
    return np.packbits(spread.reshape(len(fields), -1), axis=1, bitorder="little")


def _group_sum(x: Floats) -> Floats:
    total: Floats = x.sum(_WITHIN_GROUP, keepdims=True)
    return total


def _floor_power_of_two(x: Floats) -> Floats:
    return (x.view(np.int32) & 0x7F800000).view(np.float32)


def _add_to_bits(x: Floats, amount: int) -> Floats:
    return (x.view(np.int32) + amount).view(np.float32)
