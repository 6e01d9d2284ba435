"""Sum and factor Hessians. One of a 70B model's takes 3.3 GB, so no step holds more than two copies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mqtui.errors import JobError

# Fractions of the Hessian's mean diagonal, tried in turn until it can be factored.
_DAMPENINGS = (0.01, 0.1, 1.0, 10.0)
# XᵀX is symmetric, so each band of its rows is computed from the diagonal on. Narrower bands run slower.
_MOST_BANDS, _LEAST_CPU_BAND, _LEAST_GPU_BAND = 8, 256, 2048
_PERMUTED_AT_ONCE = 2**22


def add_gram(total: Tensor, x: Tensor) -> None:
    """Add XᵀX to an fp32 sum [..., K, K], of which only the upper triangle is sure to be complete.

    With bf16 inputs each product is rounded to bf16. That noise averages out over the batches, and is
    smaller than the dampening.
    """
    size = total.shape[-1]
    step = max(-(-size // _MOST_BANDS), _LEAST_CPU_BAND if x.is_cpu else _LEAST_GPU_BAND)
    for start in range(0, size, step):
        total[..., start : start + step, start:].add_(x[..., start : start + step].mT @ x[..., start:])


def mirrored(gram: Tensor) -> Tensor:
    """Complete `add_gram`'s sum in place."""
    return gram.triu_().add_(gram.triu(1).mT)


@dataclass(frozen=True, eq=False)
class Factored:
    """A dampened Hessian H, in rounding order, as H = LᵀDL.

    With L, a column can correct for the distance of those before it from their original weights. That gives
    GPTQ's codes without inverting anything (LDLQ: Chee et al., arXiv:2307.13304).
    """

    order: Tensor  # [K], columns by falling diagonal (act-order)
    triangle: Tensor  # [K, K], L: lower triangular, with ones on its diagonal
    pivots: Tensor  # [K], D's diagonal: what a column's error still costs once later columns have corrected
    diagonal: Tensor  # [K], H's diagonal in the original order

    def solve(self, matrix: Tensor) -> Tensor:
        """matrix H⁻¹, both [N, K] in the original order."""
        matrix = _divided(matrix.index_select(1, self.order), self.triangle, upper=False).div_(self.pivots)
        matrix = _divided(matrix, self.triangle.T, upper=True)
        return matrix.index_select(1, self.order.argsort())


def factor(hessians: Sequence[Tensor]) -> list[Factored]:
    """Factor each XᵀX [K, K] into its own memory, waiting for the device once for all of them.

    Each is dampened by 1%. One that stays singular, from dead inputs or few tokens, is dampened further.
    """
    found: dict[int, Factored] = {}
    for dampening in _DAMPENINGS:
        if pending := {index: hessian for index, hessian in enumerate(hessians) if index not in found}:
            found |= _try_to_factor(pending, dampening)
    if len(found) < len(hessians):
        raise JobError(
            "A layer's inputs on the calibration text are not finite.",
            "Check the source model.",
            code="activations-not-finite",
        )
    return [found[index] for index in range(len(hessians))]


def _try_to_factor(hessians: dict[int, Tensor], dampening: float) -> dict[int, Factored]:
    attempts, failures = {}, []
    for index, hessian in hessians.items():
        order, level = hessian.diagonal().argsort(descending=True, stable=True), hessian.diagonal().mean()
        diagonal = hessian.diagonal() + dampening * level.where(level != 0, 1.0)
        backwards = order.flip(0)  # Cholesky's factorization runs from the last column to be rounded
        dampened = _permuted(hessian, backwards, hessian.new_empty(hessian.shape))
        dampened.diagonal().copy_(diagonal[backwards])
        # LAPACK stores columns together, so it can factor the transpose in place.
        failures.append(order.new_empty((), dtype=torch.int32))
        torch.linalg.cholesky_ex(dampened.T, out=(dampened.T, failures[-1]))
        attempts[index] = order, dampened, diagonal
    found = {}
    for index, failed in zip(hessians, torch.stack(failures).tolist(), strict=True):
        order, upper, diagonal = attempts.pop(index)
        if not failed:
            root = upper.diagonal().clone()
            reverse = torch.arange(len(order) - 1, -1, -1, device=order.device)
            triangle = _permuted(upper.div_(root[:, None]), reverse, hessians[index])
            found[index] = Factored(order, triangle, root.flip(0).square(), diagonal)
    return found


def _permuted(matrix: Tensor, order: Tensor, out: Tensor) -> Tensor:
    """Rows and columns alike, some rows at a time, so that no third copy is made."""
    step = max(1, _PERMUTED_AT_ONCE // len(order))
    for rows, part in zip(order.split(step), out.split(step), strict=True):
        torch.gather(matrix.index_select(0, rows), 1, order.expand(len(rows), -1), out=part)
    return out


def _divided(matrix: Tensor, triangle: Tensor, *, upper: bool) -> Tensor:
    """matrix triangle⁻¹, where the triangle has ones on its diagonal."""
    result: Tensor = torch.linalg.solve_triangular(
        triangle, matrix, upper=upper, left=False, unitriangular=True
    )
    return result
