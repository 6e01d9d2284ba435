"""How the CPU kernels walk a matrix: in tiles of up to 16 groups.

Inside a group, the lanes of a vector are neighbouring columns. What belongs to a whole group (its range, its
scale, its error) is one lane of a vector for the tile, so choosing scales is vectorised too. Groups are whole
and a multiple of 16 wide; `padding.py` sees to that.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mqtui_kernels.cpu.simd import (
    F32,
    I32,
    LANES,
    Array,
    Value,
    Variable,
    full,
    lane_indices,
    loop,
    reduce_each,
    transposed,
)


@dataclass(frozen=True)
class Position:
    """Where one vector of a group lies, in elements."""

    in_matrix: Value
    in_tile: Value  # with the tile's groups laid end to end
    column: Value


@dataclass(frozen=True)
class Tile:
    first: Value  # the index of its first group among the scales
    count: Value
    columns: Value
    group_size: Value
    block_rows: int

    def groups(self) -> Iterator[Value]:
        return loop(self.count)

    def lanes_in_use(self) -> Value:
        return lane_indices() < self.count.to(I32)

    def vectors(self, group: Value) -> Iterator[Position]:
        along = (self.first + group) * self.group_size  # as if each block were one row
        column = along % self.columns
        corner = along if self.block_rows == 1 else (along - column) * self.block_rows + column
        for row in loop(self.block_rows):
            for offset in loop(self.group_size, LANES):
                in_tile = (group * self.block_rows + row) * self.group_size + offset
                yield Position(corner + row * self.columns + offset, in_tile, column + offset)

    def reduce(
        self,
        step: Callable[[Value, Position, Sequence[Value]], Sequence[Value]],
        combiners: Sequence[Callable[[Value, Value], Value]],
    ) -> list[Value]:
        """Fold `step(group, place, totals)` over each group from zero. Lane i of each result is group i's."""
        partials = [Array.on_stack(F32, LANES * LANES) for _ in combiners]
        for group in self.groups():
            totals = [Variable(full(0.0)) for _ in combiners]
            for place in self.vectors(group):
                for total, value in zip(totals, step(group, place, [t.value for t in totals]), strict=True):
                    total.value = value
            for partial, total in zip(partials, totals, strict=True):
                partial.store(group * LANES, total.value)
        return [
            reduce_each([partial.load(group * LANES) for group in range(LANES)], combine)
            for partial, combine in zip(partials, combiners, strict=True)
        ]


class Crosswise:
    """A tile of short groups turned over: a vector is one column of all 16, so sums need no shuffles."""

    def __init__(self, tile: Array, group_size: int) -> None:
        self._columns, self._group_size = Array.on_stack(F32, group_size * LANES), group_size
        for start in range(0, group_size, LANES):
            rows = [tile.load(group * group_size + start) for group in range(LANES)]
            for index, column in enumerate(transposed(rows), start):
                self._columns.store(index * LANES, column)

    def sums(self, step: Callable[[Value, Sequence[Value]], Sequence[Value]], count: int) -> list[Value]:
        """Fold `step(column, totals)` from zero. It adds in the order of `Tile.reduce`, for the same bits."""

        def over(first: int, stride: int) -> list[Value]:
            if stride < LANES:
                halves = over(first, 2 * stride), over(first + stride, 2 * stride)
                return [a + b for a, b in zip(*halves, strict=True)]
            totals = [full(0.0)] * count
            for index in range(first, self._group_size, LANES):
                totals = list(step(self._columns.load(index * LANES), totals))
            return totals

        return over(0, 1)


class PerGroup:
    """A tile's vector, from which one group's lane can be spread over a vector."""

    def __init__(self, lanes: Value) -> None:
        self._lanes = Array.on_stack(F32, LANES)
        self._lanes.store(0, lanes)

    def __getitem__(self, group: Value) -> Value:
        return self._lanes[group].broadcast()


def tiles(
    n_groups: Value, per_tile: Value, columns: Value, group_size: Value, block_rows: int
) -> Iterator[Tile]:
    for first in loop(n_groups, per_tile):
        yield Tile(first, (n_groups - first).min(per_tile), columns, group_size, block_rows)
