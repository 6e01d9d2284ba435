"""Which scales the `mse` search tries. All back ends follow the same list, so they agree."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from mqtui_kernels.codec import Codec


@dataclass(frozen=True)
class Search:
    """Candidates to try after plain rounding's scale."""

    moves: tuple[float, ...] = ()
    n_coarse: int = 0
    stepped: bool = False
    refit: bool = False

    def table(self) -> Tensor:
        """The moves as a kernel reads them: 32 bits each, after a placeholder for the plain scale's turn."""
        return torch.tensor((0, *self.moves), dtype=torch.int32 if self.stepped else torch.float32)


@cache
def plan_search(codec: Codec, n_candidates: int, weighted: bool) -> Search:
    n = n_candidates - 1
    if n < 1:
        return Search()
    if codec.scale_type == "e8m0":
        moves = (-1.0 * 2**23, 1.0 * 2**23)[:n]
        return Search(moves, len(moves), stepped=True)
    if codec.scale_type == "e4m3":
        moves = tuple(step * 2.0**20 for step in (-1, 1, 5, 4, -2, 6, 3, 2, 7, -3)[:n])
        return Search(moves, len(moves), stepped=True)
    low, high = {"int4": (0.85, 1.15), "int8": (0.96, 1.02)}.get(codec.element, (1.0, 2.0))
    return Search(tuple(low + (high - low) * (i + 0.5) / n for i in range(n)), n, refit=codec.grid.is_integer)
