"""Which scales the `mse` search tries. All back ends follow the same list, so they agree.

The constants were fitted to the linear layers of SmolLM2-135M-Instruct, with and without importance.
"""

from dataclasses import dataclass
from functools import cache
from itertools import chain, product

import numpy as np
from numpy.typing import NDArray

from mqtui_kernels.codec import Codec

# Codes above or below the plain scale's, most useful first. A step of 4 to 6 multiplies the scale by about
# 1.5, which puts a group's largest weight on FP4's 4 instead of its 6, where the grid is finer.
_E4M3_STEPS = (5, -1, 4, 1, -2, 6, 3, 2, -4, -3, 7, 8, -5, 9, -6)
# By width: the best scale's median ratio in groups of 32, how it falls with their length, and its spread.
_INTEGER_MODELS = {
    2: (0.7, 0.2, 0.14),
    3: (0.9, 0.16, 0.11),
    4: (1.02, 0.11, 0.08),
    5: (1.03, 0.06, 0.045),
    6: (1.03, 0.035, 0.027),
    7: (1.03, 0.018, 0.017),
    8: (1.03, 0.009, 0.011),
}
# For ggml's own elements, fitted to granite-4.0-350m: the best scale's median ratio and its spread, without
# importance and with it.
_GGML_MODELS = {
    "uint2": ((0.9, 0.1), (0.9, 0.16)),
    "uint4": ((1.0, 0.04), (1.0, 0.06)),
    "uint5": ((1.03, 0.028), (1.03, 0.045)),
    "int3": ((0.97, 0.09), (1.03, 0.25)),
    "int6": ((1.08, 0.04), (1.1, 0.08)),
    "iq4": ((1.04, 0.07), (1.08, 0.18)),
}
# These elements have more to search: an offset, or the scale's sign. Each candidate becomes this many.
_GGML_MOVES_PER_CANDIDATE = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2

TINY = 2.0**-100
"""Keeps a divisor from zero where a group has no importance at all."""
REFIT_DAMPENING = 1e-5
"""Where a group's codes are all alike, they cannot tell its scale from its offset."""


@dataclass(frozen=True)
class Search:
    """The candidates that follow plain rounding's scale, each as a move away from it."""

    moves: tuple[float, ...] = ()
    stepped: bool = False  # a move is added to the scale's fp32 bits; otherwise it multiplies the scale
    refit: bool = False  # each candidate is replaced by the least-squares scale for the codes it gave

    def table(self) -> NDArray[np.int32 | np.float32]:
        """The moves as a kernel reads them: 32 bits each, after a placeholder for the plain scale's turn."""
        return np.array((0, *self.moves), np.int32 if self.stepped else np.float32)


@dataclass(frozen=True)
class SuperBlockSearch:
    """What the steps in `super_blocks.py` try."""

    moves: tuple[tuple[float, float], ...] = ()  # a ratio to the plain scale, and a shift in grid steps
    super_ratios: tuple[float, ...] = ()  # to the FP16 scale under which the largest multiplier is reached
    neighbours: tuple[tuple[int, int], ...] = ()  # added to the multipliers of the scale and of the offset

    def table(self) -> NDArray[np.float32]:
        """All three as a kernel reads them, and a spare number that keeps the table from being empty."""
        return np.array((*chain(*self.moves), *self.super_ratios, *chain(*self.neighbours), 0), np.float32)


@cache
def plan_super_block_search(codec: Codec, n_candidates: int, weighted: bool) -> SuperBlockSearch:
    if not _count_moves(n_candidates):
        return SuperBlockSearch()
    ratios = _ggml_ratios(codec, n_candidates, weighted)
    moves = ((ratio, index * _GOLDEN_RATIO % 1 - 0.5) for index, ratio in enumerate(ratios, 1))
    near = 0, 1, -1
    neighbours = product(near, near) if codec.has_offsets else product((*near, 2, -2), [0])
    return SuperBlockSearch(
        ((1.0, 0.0), *moves), (1.0, *np.geomspace(0.97, 1.15, 23).tolist()), tuple(neighbours)
    )


@cache
def plan_search(codec: Codec, n_candidates: int, weighted: bool) -> Search:
    """There may be fewer moves than asked for: 8-bit scales have only so many useful neighbours."""
    n_moves = _count_moves(n_candidates)
    # MXFP8's plain scale never clips, and another power of two only shifts the same grid.
    if n_moves == 0 or (codec.element, codec.scale_type) == ("e4m3", "e8m0"):
        return Search()
    if codec.scale_type == "e8m0":
        return Search((-1 << 23, 1 << 23)[:n_moves], stepped=True)
    if codec.scale_type == "e4m3":
        return Search(tuple(step << 20 for step in _E4M3_STEPS[:n_moves]), stepped=True)
    if codec.grid.is_table:
        return Search(_ggml_ratios(codec, n_candidates, weighted), refit=True)
    if codec.grid.is_integer:
        return Search(_integer_ratios(codec, n_moves, weighted), refit=True)
    return Search(tuple(_float_ratio(codec, index) for index in range(1, n_candidates)))


def _count_moves(n_candidates: int) -> int:
    if n_candidates < 1:
        raise ValueError(f"n_candidates must be at least 1, not {n_candidates}")
    return n_candidates - 1


def _ggml_ratios(codec: Codec, n_candidates: int, weighted: bool) -> tuple[float, ...]:
    """A table differs on its two sides, so every third ratio turns it over, which puts the largest weight at
    its shorter end."""
    centre, spread = _GGML_MODELS[codec.element][weighted]
    ratios, grid = _quantiles(centre, spread, _GGML_MOVES_PER_CANDIDATE * n_candidates - 1), codec.grid
    turned = grid.lowest / grid.highest if grid.is_table else 1
    return tuple(ratio * turned if index % 3 == 2 else ratio for index, ratio in enumerate(ratios))


def _quantiles(centre: float, spread: float, count: int) -> tuple[float, ...]:
    return tuple(centre * (rank / (count + 1 - rank)) ** spread for rank in range(1, count + 1))


def _integer_ratios(codec: Codec, n_moves: int, weighted: bool) -> tuple[float, ...]:
    """Quantiles of a log-logistic model of where the best scale lies, as ratios to the plain one.

    The longer a group, the further out its largest weight, and the more it pays to clip that. Importance
    widens the spread, since the largest weight may then matter very little or very much.
    """
    at_32, decay, spread = _INTEGER_MODELS[codec.grid.bits]
    centre = at_32 * (codec.group_length / 32) ** -(decay if codec.symmetric else 0.8 * decay)
    return _quantiles(centre, 2 * spread if weighted else spread, n_moves)


def _float_ratio(codec: Codec, index: int) -> float:
    """A float grid repeats every octave, so clipping gains nothing: try larger scales, up to double.

    The octave is divided in halves, then quarters, and so on. For FP8, the first seven candidates thus put a
    group's largest weight exactly on each of the seven values below 448.
    """
    fraction = int(f"{index:b}"[::-1], 2) / (1 << index.bit_length())
    top = codec.grid.highest * codec.grid.per_top_binade
    lowered = top - fraction
    return top / (lowered if lowered >= 1 else (1 + lowered) / 2)  # values lie twice as close below 1
