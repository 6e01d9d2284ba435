"""Choose super-blocks' scales, step by step as `kernels/super_blocks.py` does.

A vector holds one column of 16 rows. Each lane thus works on a super-block of its own, no sum crosses lanes,
and a column's importance is one number.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mqtui_kernels.codec import SUPER_BLOCK_SIZE, Codec, ScaleType
from mqtui_kernels.cpu.elements import STORAGE, clamp_magnitude, integer_bits, round_to_grid, widen
from mqtui_kernels.cpu.simd import F16, F32, I8, I16, LANES, Array, Value, Variable, full, loop, transposed
from mqtui_kernels.search import REFIT_DAMPENING, TINY

Rounding = Callable[[Value], Value]


@dataclass(frozen=True)
class Variant:
    """What the kernel is compiled for."""

    codec: Codec
    float_type: ScaleType
    weighted: bool


def scale_and_offset(codec: Codec, records_address: Value, first: Value, group: Value) -> tuple[Value, Value]:
    """Those of the group `first + group`, each spread over a vector."""
    per_block, index = codec.groups_per_super_block, first + group
    record = records_address + index // per_block * codec.record_bytes
    scale, offset = (
        Array(record, F16)[which].broadcast().to(F32)
        * Array(record, I8)[index % per_block + (4 + which * per_block)].broadcast().to(F32)
        for which in range(2)
    )
    return scale, offset


def choose_records(variant: Variant, *arguments: Value) -> None:
    """Takes the addresses of the weights, the importance, the search's table and the records; then the
    matrix's shape, and the lengths of the table's three parts."""
    weight_address, importance_address, table_address, records_address, rows, columns, *counts = arguments
    weight, records = Array(weight_address, STORAGE[variant.float_type]), Array(records_address, I8)
    x, record_bytes = _Vectors(SUPER_BLOCK_SIZE), variant.codec.record_bytes
    for first_row in loop(rows, LANES):
        for first_column in loop(columns, SUPER_BLOCK_SIZE):
            for start in loop(SUPER_BLOCK_SIZE, LANES):
                starts = ((first_row + lane).min(rows - 1) * columns + first_column for lane in range(LANES))
                tile = [widen(weight.load(at + start), variant.float_type) for at in starts]
                for index, column in enumerate(transposed(tile)):
                    x[start + index] = column
            importance = Array(importance_address + first_column * 4, F32)
            chosen = _Chooser(variant, x, importance, table_address, *counts).records()
            for lane in loop((rows - first_row).min(LANES)):
                record = ((first_row + lane) * columns + first_column) // SUPER_BLOCK_SIZE * record_bytes
                for byte in loop(record_bytes):
                    records.store(record + byte, chosen[byte * LANES + lane])


class _Vectors:
    def __init__(self, length: int) -> None:
        self._numbers = Array.on_stack(F32, length * LANES)

    def __getitem__(self, index: Value) -> Value:
        return self._numbers.load(index * LANES)

    def __setitem__(self, index: Value, value: Value) -> None:
        self._numbers.store(index * LANES, value)


class _Best:
    """The values offered with the least error, or else the first ones."""

    def __init__(self, *values: Value) -> None:
        self._error, *self._values = map(Variable, (full(math.inf), *values))

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self._error.value
        for best, value in zip((self._error, *self._values), (error, *values), strict=True):
            best.value = value.where(better, best.value)

    @property
    def values(self) -> list[Value]:
        return [best.value for best in self._values]


class _Sums(NamedTuple):
    rr: Value
    rq: Value
    qq: Value
    r: Value
    q: Value
    weight: Value

    def mean_code(self) -> Value:
        return self.q * (full(1.0) / self.weight.max(TINY))

    def curvature(self) -> Value:
        return self.qq - self.q * self.mean_code()

    def refit(
        self, scale: Value, offset: Value, round_scale: Rounding, round_offset: Rounding
    ) -> tuple[Value, Value, Value]:
        slope = self.rq - self.r * self.mean_code()
        new_scale = round_scale(scale + slope / (self.curvature() + self.qq * REFIT_DAMPENING + TINY))
        a = new_scale - scale
        new_offset = round_offset(offset + (a * self.q - self.r) * (full(1.0) / self.weight.max(TINY)))
        b = new_offset - offset
        change = a * (a * self.qq - 2 * self.rq) + b * (b * self.weight + 2 * (self.r - a * self.q))
        return new_scale, new_offset, change


class _Chooser:
    """Works on the super-blocks whose columns are in `x`."""

    def __init__(
        self, variant: Variant, x: _Vectors, importance: Array, table: Value, *counts: Value
    ) -> None:
        assert variant.codec.super_block
        self.codec, self.limits, self.weighted = variant.codec, variant.codec.super_block, variant.weighted
        self.x, self.importance, self.n_groups = x, importance, self.codec.groups_per_super_block
        self.n_moves, self.n_super_ratios, self.n_neighbours = counts
        starts = 0, self.n_moves * 2, self.n_moves * 2 + self.n_super_ratios
        self.moves, self.super_ratios, self.neighbours = (Array(table + at * 4, F32) for at in starts)
        self.scales, self.offsets, self.curvatures, self.mean_codes, self.weights = (
            _Vectors(self.n_groups) for _ in range(5)
        )

    def records(self) -> Array:
        """The records' bytes, with those of all lanes side by side."""
        for group in loop(self.n_groups):
            self._search_group(group)
        super_scale = self._choose_super_scale(self.scales, self.curvatures, self._scale_multiplier)
        super_offset = full(0.0)
        if self.codec.has_offsets:
            wanted = _Vectors(self.n_groups)
            for group in loop(self.n_groups):
                m = self._scale_multiplier(self.scales[group], super_scale)
                wanted[group] = self._offset_under(group, m * super_scale)
            super_offset = self._choose_super_scale(wanted, self.weights, self._offset_multiplier)

        record = Array.on_stack(I8, self.codec.record_bytes * LANES)
        totals = [Variable(full(0.0)) for _ in _Sums._fields]
        for group in loop(self.n_groups):
            m, n, *kept = self._try_neighbours(group, super_scale, super_offset)
            for start, multiplier in ((4, m), (4 + self.n_groups, n)):
                record.store((group + start) * LANES, integer_bits(multiplier).to(I8))
            for total, own, factor in zip(totals, kept, (full(1.0), m, m * m, n, m * n, n * n), strict=True):
                total.value += own * factor

        sums = _Sums(*(total.value for total in totals))
        round_offset = self._to_fp16 if self.codec.has_offsets else abs
        *fitted, change = sums.refit(super_scale, super_offset, self._to_fp16, round_offset)
        for start, new, old in zip((0, 2), fitted, (super_scale, super_offset), strict=True):
            bits = new.where(change < 0, old).to(F16).view(I16)
            record.store(start * LANES, bits.to(I8))
            record.store((start + 1) * LANES, (bits >> 8).to(I8))
        return record

    def _search_group(self, group: Value) -> None:
        grid, has_offsets = self.codec.grid, self.codec.has_offsets
        low, high = _bounds(self.x, group * self.codec.group_size, self.codec.group_size)
        weight = Variable(full(0.0))
        for column in self._columns(group):
            weight.value += self.importance[column] if self.weighted else 1.0
        self.weights[group] = weight.value
        plain = self._in_range(
            (high - low) / grid.highest if has_offsets else _extreme(low, high) / grid.lowest
        )
        offset = -low if has_offsets else full(0.0)
        best = _Best(plain, offset, full(0.0), full(0.0))
        for move in loop(self.n_moves * 2, 2):
            scale = plain * self.moves[move]
            if has_offsets:
                offset = scale * (self.moves[move + 1].broadcast() + grid.half_range) - (low + high) * 0.5
            sums = self._measure(group, scale, offset, weight.value)
            *fitted, change = sums.refit(scale, offset, self._in_range, lambda offset: offset.max(0.0))
            best.offer(sums.rr + change, *fitted, sums.curvature(), sums.mean_code())
        self.scales[group], self.offsets[group], self.curvatures[group], self.mean_codes[group] = best.values

    def _choose_super_scale(
        self, wanted: _Vectors, costs: _Vectors, multiplier: Callable[..., Value]
    ) -> Value:
        plain = _extreme(*_bounds(wanted, 0, self.n_groups)) / (self.limits.lowest or self.limits.highest)
        best = _Best(self._to_fp16(plain))
        for index in loop(self.n_super_ratios):
            tried, error = self._to_fp16(plain * self.super_ratios[index]), Variable(full(0.0))
            for group in loop(self.n_groups):
                miss = multiplier(wanted[group], tried) * tried - wanted[group]
                error.value += costs[group] * (miss * miss)
            best.offer(error.value, tried)
        return best.values[0]

    def _try_neighbours(self, group: Value, super_scale: Value, super_offset: Value) -> list[Value]:
        """The best multipliers, followed by their sums."""

        def multipliers(scale_move: Value | float, offset_move: Value | float) -> tuple[Value, Value]:
            m = self._scale_multiplier(self.scales[group], super_scale, scale_move)
            return m, self._offset_multiplier(
                self._offset_under(group, m * super_scale), super_offset, offset_move
            )

        best = _Best(*multipliers(0.0, 0.0), *[full(0.0)] * len(_Sums._fields))
        for move in loop(self.n_neighbours * 2, 2):
            m, n = multipliers(self.neighbours[move], self.neighbours[move + 1])
            sums = self._measure(group, m * super_scale, n * super_offset, self.weights[group])
            best.offer(sums.rr, m, n, *sums)
        return best.values

    def _measure(self, group: Value, scale: Value, offset: Value, weight: Value) -> _Sums:
        inverse, has_offsets = full(1.0) / scale, self.codec.has_offsets
        zero = offset * inverse
        rr, rq, qq, r, q = (Variable(full(0.0)) for _ in range(5))
        for column in self._columns(group):
            x = self.x[column]
            target = x.multiply_add(inverse, zero) if has_offsets else x * inverse
            code = weighted_code = round_to_grid(target, self.codec.grid)
            residual = weighted_residual = target - code
            if self.weighted:
                weighted_code, weighted_residual = (
                    each * self.importance[column] for each in (code, residual)
                )
            rr.value = weighted_residual.multiply_add(residual, rr.value)
            rq.value = weighted_residual.multiply_add(code, rq.value)
            qq.value = weighted_code.multiply_add(code, qq.value)
            if has_offsets:
                r.value += weighted_residual
                q.value += weighted_code
        return _Sums(rr.value * scale * scale, rq.value * scale, qq.value, r.value * scale, q.value, weight)

    def _columns(self, group: Value) -> Iterator[Value]:
        return (group * self.codec.group_size + column for column in loop(self.codec.group_size))

    def _offset_under(self, group: Value, scale: Value) -> Value:
        return (self.offsets[group] + (scale - self.scales[group]) * self.mean_codes[group]).max(0.0)

    def _scale_multiplier(self, scale: Value, super_scale: Value, move: Value | float = 0.0) -> Value:
        multiplier = ((scale / super_scale).round() + move).clamp(self.limits.lowest, self.limits.highest)
        return full(1.0).where(multiplier.equals(0.0), multiplier)

    def _offset_multiplier(self, offset: Value, super_offset: Value, move: Value | float = 0.0) -> Value:
        if not self.codec.has_offsets:
            return full(0.0)
        return ((offset / super_offset).round() + move).clamp(0.0, self.limits.highest)

    def _in_range(self, scale: Value, multiplier: int | None = None) -> Value:
        limits = self.codec.min_scale, self.codec.max_scale * (multiplier or self.limits.highest)
        return scale.clamp(*limits) if self.codec.has_offsets else clamp_magnitude(scale, *limits)

    def _to_fp16(self, scale: Value) -> Value:
        return self._in_range(scale, 1).to(F16).to(F32)


def _bounds(vectors: _Vectors, first: Value | int, count: int) -> tuple[Value, Value]:
    low, high = Variable(full(0.0)), Variable(full(0.0))
    for index in loop(count):
        low.value, high.value = low.value.min(vectors[index + first]), high.value.max(vectors[index + first])
    return low.value, high.value


def _extreme(low: Value, high: Value) -> Value:
    return high.where(high > -low, low)
