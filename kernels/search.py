"""Which scales the `mse` search tries. All back ends follow the same list, so they agree.

The constants were fitted to the linear layers of SmolLM2-135M-Instruct, with and without importance.
"""

from dataclasses import dataclass
from functools import cache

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


@dataclass(frozen=True)
class Search:
    """The candidates that follow plain rounding's scale, each as a move away from it."""

    moves: tuple[float, ...] = ()
    stepped: bool = False  # a move is added to the scale's fp32 bits; otherwise it multiplies the scale
    refit: bool = False  # each candidate is replaced by the least-squares scale for the codes it gave

    def table(self) -> NDArray[np.int32 | np.float32]:
        """The moves as a kernel reads them: 32 bits each, after a placeholder for the plain scale's turn."""
        return np.array((0, *self.moves), np.int32 if self.stepped else np.float32)


@cache
def plan_search(codec: Codec, n_candidates: int, weighted: bool) -> Search:
    """At most `n_candidates` − 1 moves: 8-bit scales have only so many useful neighbours."""
    if n_candidates < 1:
        raise ValueError(f"n_candidates must be at least 1, not {n_candidates}")
    n_moves = n_candidates - 1
    # MXFP8's plain scale never clips, and another power of two only shifts the same grid.
    if n_moves == 0 or (codec.element, codec.scale_type) == ("e4m3", "e8m0"):
        return Search()
    if codec.scale_type == "e8m0":
        return Search((-1 << 23, 1 << 23)[:n_moves], stepped=True)
    if codec.scale_type == "e4m3":
        return Search(tuple(step << 20 for step in _E4M3_STEPS[:n_moves]), stepped=True)
    if codec.grid.is_integer:
        return Search(_integer_ratios(codec, n_moves, weighted), refit=True)
    return Search(tuple(_float_ratio(codec, index) for index in range(1, n_candidates)))


def _integer_ratios(codec: Codec, n_moves: int, weighted: bool) -> tuple[float, ...]:
    """Quantiles of a log-logistic model of where the best scale lies, as ratios to the plain one.

    The longer a group, the further out its largest weight, and the more it pays to clip that. Importance
    widens the spread, since the largest weight may then matter very little or very much.
    """
    at_32, decay, spread = _INTEGER_MODELS[codec.grid.bits]
    centre = at_32 * (codec.group_length / 32) ** -(decay if codec.symmetric else 0.8 * decay)
    spread *= 2 if weighted else 1
    return tuple(centre * (rank / (n_moves + 1 - rank)) ** spread for rank in range(1, n_moves + 1))


def _float_ratio(codec: Codec, index: int) -> float:
    """A float grid repeats every octave, so clipping gains nothing: try larger scales, up to double.

    The octave is divided in halves, then quarters, and so on. For FP8, the first seven candidates thus put a
    group's largest weight exactly on each of the seven values below 448.
    """
    fraction = int(f"{index:b}"[::-1], 2) / (1 << index.bit_length())
    top = codec.grid.highest * codec.grid.per_top_binade
    lowered = top - fraction
    return top / (lowered if lowered >= 1 else (1 + lowered) / 2)  # values lie twice as close below 1
