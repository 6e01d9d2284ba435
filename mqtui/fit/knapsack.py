"""The multiple-choice knapsack problem: take one option from each set, for the least cost at every size.

The lists of undominated (size, cost) pairs are merged set by set, after Nemhauser and Ullmann. Unlike
a greedy ranking, that stays right when one unit, such as all the experts, dwarfs the others.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_POINTS = 4096
"""Longer lists are thinned evenly. Every point that remains has its exact size and cost."""
_BUCKETS_PER_KNOT = 16

OptionSet = Sequence[tuple[int, float]]
"""Each option's size and cost."""


class Frontier:
    """Points of rising size and falling cost, from the smallest choice to the cheapest."""

    def __init__(self, option_sets: Sequence[OptionSet]) -> None:
        self.sizes: NDArray[np.int64] = np.zeros(1, np.int64)
        self.costs: NDArray[np.float64] = np.zeros(1)
        # For each set: how many points there were before it, and for each point after it, the option that
        # it took times that number, plus the earlier point that it extends.
        self._steps: list[tuple[int, NDArray[np.int32]]] = []
        for option_set in option_sets:
            option_sizes, option_costs = zip(*option_set, strict=True)
            sizes = np.add.outer(option_sizes, self.sizes).ravel()
            costs = np.add.outer(option_costs, self.costs).ravel()
            kept = _undominated(sizes, costs)
            self._steps.append((len(self.sizes), kept.astype(np.int32)))
            self.sizes, self.costs = sizes[kept], costs[kept]

    def choices(self, point: int) -> list[int]:
        """The option that the point takes from each set."""
        chosen = []
        for count, origins in reversed(self._steps):
            option, point = divmod(int(origins[point]), count)
            chosen.append(option)
        return chosen[::-1]

    def last_within(self, size: int) -> int:
        """The cheapest point of at most this size; the smallest if there is none."""
        return max(0, int(np.searchsorted(self.sizes, min(size, int(self.sizes[-1])), side="right")) - 1)


def _undominated(sizes: NDArray[np.int64], costs: NDArray[np.float64]) -> NDArray[np.intp]:
    order = np.argsort(sizes, kind="stable")
    best_before = np.minimum.accumulate(np.concatenate([[np.inf], costs[order][:-1]]))
    order = order[costs[order] < best_before]
    # Of equal sizes, the last is the cheapest.
    kept: NDArray[np.intp] = order[np.diff(sizes[order], append=-1) != 0]
    return kept if len(kept) <= MAX_POINTS else kept[_thinned(sizes[kept], costs[kept])]


def _thinned(sizes: NDArray[np.int64], costs: NDArray[np.float64]) -> NDArray[np.intp]:
    """Both ends, and from each bucket the point that lies furthest below the curve's trend.

    Taking each bucket's first or last instead loses a little at every merge, and that adds up.
    """
    # Even in size plus log cost, so that the steep end keeps as many points as the flat one.
    progress = _unit_range(sizes) + _unit_range(-np.log(costs + costs[0] * 1e-2))
    buckets = (progress * (MAX_POINTS / 2)).astype(np.int64)
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    knots = np.append(starts[::_BUCKETS_PER_KNOT], len(sizes) - 1)
    excess = costs - np.interp(sizes, sizes[knots], costs[knots])
    least = np.repeat(np.minimum.reduceat(excess, starts), np.diff(starts, append=len(sizes)))
    best = np.flatnonzero(excess == least)
    return np.union1d(best[np.diff(buckets[best], prepend=-1) != 0], [0, len(sizes) - 1])


def _unit_range(rising: NDArray[np.int64] | NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((rising - rising[0]) / (rising[-1] - rising[0]), np.float64)
