"""The CPU kernels, written with `simd`. They follow `reference.py` step by step, a tile at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add

from mqtui_kernels.codec import Codec, ScaleType
from mqtui_kernels.cpu.elements import (
    STORAGE,
    add_to_bits,
    floor_power_of_two,
    integer_bits,
    load_codes,
    narrow,
    round_scale,
    round_to_grid,
    store_codes,
    widen,
)
from mqtui_kernels.cpu.simd import F32, F64, I8, I32, I64, LANES, Array, Value, Variable, constant, full, loop
from mqtui_kernels.cpu.super_blocks import scale_and_offset
from mqtui_kernels.cpu.tiles import Crosswise, PerGroup, Position, Tile, tiles
from mqtui_kernels.search import Search

_TURNS = 8  # the candidates that are under way together
_CROSSWISE_GROUP_SIZE = 32  # in longer groups, adding up the lanes is a small part of the search

Scales = Callable[[Value], tuple[Value, Value]]
"""Gives the step of one of a tile's groups, and its zero point or its offset, each spread over a vector."""


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for."""

    codec: Codec  # its group_size counts only if `fixed_size`
    fixed_size: bool
    float_type: ScaleType  # of the weights read or written
    search: Search | None = None  # without its moves, which are an argument
    weighted: bool = False

    def group_size(self, argument: Value) -> Value:
        return constant(self.codec.group_size, I64) if self.fixed_size else argument


def encode(
    variant: Variant,
    weight_address: Value,
    codes_address: Value,
    scale_address: Value,
    zero_address: Value,
    importance_address: Value,
    scratch_address: Value,
    global_scales_address: Value,
    moves_address: Value,
    sums_address: Value,
    count: Value,
    n_groups: Value,
    per_tile: Value,
    columns: Value,
    group_size: Value,
    n_moves: Value,
    tensor_scale: Value,
) -> None:
    """Quantize `count` matrices of `n_groups` groups each. The sums are float64 [count, 2, LANES].

    A super-block's scales are read, since `super_blocks.choose_records` has chosen them.
    """
    codec, group_size = variant.codec, variant.group_size(group_size)
    importance, moves, scratch = (
        Array(at, F32) for at in (importance_address, moves_address, scratch_address)
    )
    weight_bytes = 4 if variant.float_type == "fp32" else 2
    for matrix in loop(count):
        groups_before = matrix * n_groups
        weights_before = groups_before * group_size * codec.block_rows
        weight = Array(weight_address + weights_before * weight_bytes, STORAGE[variant.float_type])
        codes = Array(codes_address + weights_before * codec.code_bits // 8, I8)
        global_scale = Array(global_scales_address, F32)[matrix]
        sums = [Variable(full(0.0, F64)) for _ in range(2)]
        for tile in tiles(n_groups, per_tile, columns, group_size, codec.block_rows):
            encoder = _TileEncoder(variant, tile, weight, scratch, global_scale)
            first = groups_before + tile.first
            if codec.super_block:
                scales_of: Scales = partial(scale_and_offset, codec, scale_address, first)
            else:
                scale, zero = encoder.plain_scale()
                if variant.search:
                    scale, zero = encoder.search(variant.search, importance, moves, n_moves)
                scale = encoder.signed(tensor_scale.to(F32).broadcast().where(tensor_scale > 0, scale))
                stored = narrow(scale, codec.scale_type)
                Array(scale_address, STORAGE[codec.scale_type]).store_first(first, stored, tile.count)
                if not codec.symmetric:
                    Array(zero_address, I8).store_first(first, integer_bits(zero).to(I8), tile.count)
                scales_of = _of_lanes(scale / global_scale, zero)
            for total, tile_sum in zip(sums, encoder.write_codes(codes, scales_of), strict=True):
                total.value += tile_sum
        for index, total in enumerate(sums):
            Array(sums_address, F64).store((matrix * 2 + index) * LANES, total.value)


def decode(
    variant: Variant,
    codes_address: Value,
    scale_address: Value,
    zero_address: Value,
    weight_address: Value,
    n_groups: Value,
    per_tile: Value,
    columns: Value,
    group_size: Value,
    global_scale: Value,
) -> None:
    codec = variant.codec
    codes, weight = Array(codes_address, I8), Array(weight_address, STORAGE[variant.float_type])
    for tile in tiles(n_groups, per_tile, columns, variant.group_size(group_size), codec.block_rows):
        if codec.super_block:
            scales_of: Scales = partial(scale_and_offset, codec, scale_address, tile.first)
        else:
            stored = Array(scale_address, STORAGE[codec.scale_type]).load_first(tile.first, tile.count)
            zero = full(0.0)
            if not codec.symmetric:
                zero = Array(zero_address, I8).load_first(tile.first, tile.count).to(F32)
            scales_of = _of_lanes(widen(stored, codec.scale_type) / global_scale.to(F32), zero)
        for group in tile.groups():
            step, shift = scales_of(group)
            for place in tile.vectors(group):
                values = _scaled(load_codes(codes, place.in_matrix, codec), step, shift, codec)
                weight.store(place.in_matrix, narrow(values, variant.float_type))


def amax(float_type: ScaleType, weight_address: Value, lanes_address: Value, length: Value) -> None:
    """Each lane's largest magnitude. Magnitudes are compared as integers, among which NaN is the largest."""
    weight, largest = Array(weight_address, STORAGE[float_type]), Variable(full(0, I32))
    for position in loop(length, LANES):
        x = widen(weight.load(position), float_type)
        largest.value = largest.value.max(abs(x).view(I32))
    Array(lanes_address, I32).store(0, largest.value)


def _of_lanes(step: Value, zero: Value) -> Scales:
    steps, zeros = PerGroup(step), PerGroup(zero)
    return lambda group: (steps[group], zeros[group])


def _scaled(values: Value, step: Value, shift: Value, codec: Codec) -> Value:
    if codec.has_offsets:
        return values * step - shift
    return (values if codec.symmetric else values - shift) * step


class _TileEncoder:
    """Reads a tile once, into fp32 scratch that stays in cache, and makes every later pass over that."""

    def __init__(
        self, variant: Variant, tile: Tile, weight: Array, scratch: Array, global_scale: Value
    ) -> None:
        self.codec, self.grid, self.weighted = variant.codec, variant.codec.grid, variant.weighted
        self.tile, self.x, self.global_scale = tile, scratch, global_scale
        # A float grid mirrors at zero, so the scratch holds magnitudes, which need no lower clamp.
        self.weight, self.float_type, self.unsigned = weight, variant.float_type, not self.grid.is_integer

        def read(group: Value, place: Position, bounds: Sequence[Value]) -> list[Value]:
            x = widen(weight.load(place.in_matrix), variant.float_type)
            scratch.store(place.in_tile, abs(x) if self.unsigned else x)
            return [bounds[0].min(x), bounds[1].max(x)]

        self.low, self.high = tile.reduce(read, [Value.min, Value.max])
        self.crosswise = None
        is_short = variant.fixed_size and self.codec.group_length <= _CROSSWISE_GROUP_SIZE
        if variant.search and is_short and self.codec.block_rows == 1 and not self.weighted:
            self.crosswise = Crosswise(scratch, self.codec.group_size)

    def signed(self, magnitude: Value) -> Value:
        """Negative for the groups whose largest weight is positive, if the codec allows."""
        return (-magnitude).where(self.high > -self.low, magnitude) if self.codec.signed_scales else magnitude

    def plain_scale(self) -> tuple[Value, Value]:
        codec, grid, low, high = self.codec, self.grid, self.low, self.high
        extent = high.max(-low) if codec.symmetric else high * 0.5 - low * 0.5
        if codec.scale_type == "e8m0":
            exact = floor_power_of_two(add_to_bits(extent, 1 << 21)) * grid.per_top_binade
        else:
            exact = extent / codec.qmax
        scale = round_scale(exact * self.global_scale, codec)
        if codec.symmetric:
            return scale, full(0.0)
        return scale, round_to_grid(full(grid.lowest) - low / (scale / self.global_scale), grid)

    def search(self, search: Search, importance: Array, moves: Array, n_moves: Value) -> tuple[Value, Value]:
        """`moves` starts with a placeholder, in whose turn the plain scale is tried."""
        plain, plain_zero = self.plain_scale()
        best_scale, best_zero, best_error = Variable(plain), Variable(plain_zero), Variable(full(math.inf))
        middle = (self.low + self.high) * 0.5
        count = 3 if search.refit else 1
        scales, inverses, zeros, *sums = (Array.on_stack(F32, _TURNS * LANES) for _ in range(3 + count))
        # Three loops, so that one candidate's divisions need not wait for those of the one before.
        for first in loop(n_moves + 1, _TURNS):
            turns = (n_moves + 1 - first).min(_TURNS)
            for index in loop(turns):
                move, is_moved = moves[first + index], first + index > 0
                moved = add_to_bits(plain, move.view(I32)) if search.stepped else plain * move
                scale, zero = round_scale(moved, self.codec).where(is_moved, plain), plain_zero
                inverse = scale.like(self.global_scale) / scale
                if not self.codec.symmetric:
                    zero = round_to_grid(full(-0.5) - middle * inverse, self.grid).where(is_moved, zero)
                for array, value in ((scales, scale), (inverses, self.signed(inverse)), (zeros, zero)):
                    array.store(index * LANES, value)
            for at in loop(turns * LANES, LANES):
                totals = self._measure(inverses.load(at), zeros.load(at), importance, count)
                for array, total in zip(sums, totals, strict=True):
                    array.store(at, total)
            for at in loop(turns * LANES, LANES):
                scale, totals = scales.load(at), [array.load(at) for array in sums]
                fitted, error = self._refit(scale, *totals) if search.refit else (scale, totals[0])
                relative = scale / plain
                error *= relative * relative
                better = error < best_error.value
                for best, value in ((best_scale, fitted), (best_zero, zeros.load(at)), (best_error, error)):
                    best.value = value.where(better, best.value)
        return best_scale.value, best_zero.value

    def _measure(self, inverse: Value, zero: Value, importance: Array, count: int) -> list[Value]:
        """The first `count` of each group's Σ miss², Σ values × residual and Σ values², all in steps."""

        def measure(
            x: Value, totals: Sequence[Value], inverse: Value, zero: Value, weights: Value | None = None
        ) -> list[Value]:
            if self.codec.symmetric:
                target = x * inverse
                values = round_to_grid(target, self.grid, is_magnitude=self.unsigned)
                residual = target - values
            else:
                target = x.multiply_add(inverse, zero)
                codes = round_to_grid(target, self.grid)
                residual, values = target - codes, codes - zero
            products = [(residual, residual), (values, residual), (values, values)][: len(totals)]
            if weights is not None:
                products = [(a * weights, b) for a, b in products]
            return [a.multiply_add(b, total) for (a, b), total in zip(products, totals, strict=True)]

        def measure_at(group: Value, place: Position, totals: Sequence[Value]) -> list[Value]:
            weights = importance.load(place.column) if self.weighted else None
            return measure(self.x.load(place.in_tile), totals, inverses[group], zeros[group], weights)

        if self.crosswise:
            return self.crosswise.sums(partial(measure, inverse=inverse, zero=zero), count)
        inverses, zeros = PerGroup(inverse), PerGroup(zero)
        return self.tile.reduce(measure_at, [add] * count)

    def _refit(
        self, scale: Value, error: Value, overlap: Value, norm_of_values: Value
    ) -> tuple[Value, Value]:
        """The least-squares scale for the codes that `scale` gave, and its error in squared steps."""
        fitted = round_scale(scale + scale * (overlap / norm_of_values.max(2.0**-126)), self.codec)
        change = (fitted - scale) / scale
        return fitted, error + change * (
            change * norm_of_values - 2 * overlap
        )  # Σ (residual − change × values)²

    def write_codes(self, codes: Array, scales_of: Scales) -> list[Value]:
        """Round and pack. Returns each group's squared error and squared norm, in float64."""
        # Squares are taken in units near the group's magnitude, so that they stay within fp32's range.
        unit = floor_power_of_two(self.high.max(-self.low)).clamp(self.codec.least_unit, 2.0**126)
        per_unit = PerGroup(full(1.0) / unit)

        def write(group: Value, place: Position, totals: Sequence[Value]) -> list[Value]:
            x, (step, shift) = self.x.load(place.in_tile), scales_of(group)
            target = x / step
            if self.codec.has_offsets or not self.codec.symmetric:
                target += shift / step if self.codec.has_offsets else shift
            values = round_to_grid(target, self.grid, is_magnitude=self.unsigned)
            signs = widen(self.weight.load(place.in_matrix), self.float_type)
            store_codes(codes, place.in_matrix, values, signs, self.codec)
            residual, x = (
                (x - _scaled(values, step, shift, self.codec)) * per_unit[group],
                x * per_unit[group],
            )
            return [residual.multiply_add(residual, totals[0]), x.multiply_add(x, totals[1])]

        in_tile, wide_unit = self.tile.lanes_in_use(), unit.to(F64)
        return [
            s.where(in_tile, 0.0).to(F64) * wide_unit * wide_unit for s in self.tile.reduce(write, [add] * 2)
        ]
