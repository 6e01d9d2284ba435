"""GPTQ: round a matrix column by column, moving each column's error into the columns still to come.

Frantar et al., arXiv:2210.17323. Scales come first, from the weighted search, and stay with their
columns, so rounding in order of input energy needs no permutation in the checkpoint.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.errors import JobError
from mqtui_kernels.backends import Backend, load_backend
from mqtui_kernels.codec import Codec, Encoded, Quantized
from mqtui_kernels.reference import scale_values
from mqtui_kernels.sweep import PANEL, Panel

# Fractions of the Hessian's mean diagonal, tried in turn until it can be factored.
_DAMPENINGS = (0.01, 0.1, 1.0, 10.0)
# The share of the earlier modules' error that a module tries to undo.
_COMPENSATION = 0.5
# Earlier errors reach this many columns in one product. For each panel, a CPU would wait for its memory.
_SPAN = 4 * PANEL


class OutputDrift(NamedTuple):
    """The drift with one weight already applied, which takes fewer products where that has few rows."""

    products: Tensor  # [N, K], W (X₀ − X)ᵀX


Drift = Tensor | OutputDrift
"""(X₀ − X)ᵀX [K, K], for the original model's inputs X₀ and the quantized model's X."""


class Siblings(NamedTuple):
    """Weights that share their input."""

    modules: Sequence[tuple[Quantizer, Tensor, MatrixScales]]
    hessian: Tensor
    drift: Drift | None


@dataclass(frozen=True)
class Factored:
    """A dampened Hessian H, in rounding order, as H = FᵀDF.

    With F, a column can correct for the distance of those before it from their original weights. That gives
    GPTQ's codes without inverting anything (LDLQ: Chee et al., arXiv:2307.13304).
    """

    order: Tensor  # [K], columns by falling input energy
    feedback: Tensor  # [K, K], F: lower triangular, with ones on its diagonal
    pivots: Tensor  # [K], D's diagonal
    importance: Tensor  # [K], H's diagonal in the original order

    @property
    def unexplained(self) -> Tensor:
        """[K] in the original order: what a column's error still costs once later columns have corrected."""
        return self.pivots[self.order.argsort()]

    def shares(self) -> Tensor:
        """[K, K]: at [j, p], the share that column j takes on of column p's distance from its target."""
        return self._inverse

    @cached_property
    def _inverse(self) -> Tensor:
        identity = torch.eye(len(self.order), device=self.order.device)
        return _divided(identity, self.feedback, upper=False).contiguous()

    def solve(self, matrix: Tensor) -> Tensor:
        """matrix H⁻¹, both [N, K] in the original order."""
        half = _divided(matrix.index_select(1, self.order), self.feedback, upper=False).div_(self.pivots)
        return _divided(half, self.feedback.T, upper=True).index_select(1, self.order.argsort())


def factor(hessian: Tensor) -> Factored:
    """Factor XᵀX [K, K]. A singular one, from dead inputs or few tokens, is dampened until it factors."""
    energy = hessian.diagonal()
    level = float(energy.mean()) or 1.0
    order = energy.argsort(descending=True, stable=True)
    backwards = order.flip(0)  # Cholesky's factorization runs from the last column to be rounded
    for dampening in _DAMPENINGS:
        dampened = _permuted(hessian, backwards)
        dampened.diagonal().add_(dampening * level)
        # LAPACK stores columns together, so it can factor the transpose in place.
        lower, failed = dampened.T, order.new_empty((), dtype=torch.int32)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if not failed:
            root = lower.diagonal().clone()
            feedback = lower.div_(root).T.flip(0, 1)
            return Factored(order, feedback, root.flip(0).square(), energy + dampening * level)
    raise JobError(
        "A layer's inputs on the calibration text are not finite.",
        "Check the source model.",
        code="activations-not-finite",
    )


def quantize(
    modules: Sequence[tuple[Quantizer, Tensor, MatrixScales]], hessian: Tensor, drift: Drift | None
) -> Iterator[Encoded]:
    """Round weights that share their input."""
    return iter(quantize_together([Siblings(modules, hessian, drift)])[0])


def quantize_together(sets: Sequence[Siblings]) -> list[list[Encoded]]:
    """Siblings of one codec are rounded as one matrix, and matrices of one shape in one sweep."""
    batches: dict[Hashable, list[_Stack]] = defaultdict(list)
    members: list[list[_Member]] = []
    for modules, hessian, drift in sets:
        factored = factor(hessian)
        members.append([_Member(*module, drift, factored) for module in modules])
        for codec in dict.fromkeys(member.codec for member in members[-1]):
            stack = _Stack([member for member in members[-1] if member.codec == codec], factored)
            batches[codec, sum(stack.heights), len(hessian)].append(stack)
    results = {member: encoded for batch in batches.values() for member, encoded in _round(batch)}
    return [[results[member] for member in siblings] for siblings in members]


def compensate(weight: Tensor, drift: Drift | None, factored: Factored) -> Tensor:
    """The matrix whose outputs on the quantized model's inputs X best match the original's on its own, X₀.

    This lets a module undo error that the modules before it have added.
    """
    if drift is None:
        return weight
    if isinstance(drift, OutputDrift):
        return weight.add(factored.solve(drift.products), alpha=_COMPENSATION)
    if len(weight) < len(drift):
        return compensate(weight, OutputDrift(weight @ drift), factored)
    return weight.addmm(weight, factored.solve(drift), alpha=_COMPENSATION)


class _Member:
    """One weight, with the matrix that is rounded in its place and the scales for that."""

    def __init__(
        self,
        quantizer: Quantizer,
        weight: Tensor,
        scales: MatrixScales,
        drift: Drift | None,
        factored: Factored,
    ) -> None:
        self.backend, self.codec, self.weight = quantizer.backend, quantizer.codec, weight.float()
        self.target = compensate(self.weight, drift, factored)
        self.start = quantizer.encode(self.target, factored.importance, scales).quantized


class _Stack(NamedTuple):
    """Siblings of one codec, one below the other."""

    members: list[_Member]
    factored: Factored

    @property
    def heights(self) -> list[int]:
        return [len(member.weight) for member in self.members]


def _round(batch: list[_Stack]) -> Iterator[tuple[_Member, Encoded]]:
    backend, codec = batch[0].members[0].backend, batch[0].members[0].codec
    grids = [
        [grid_of(member.start, codec, len(member.weight)) for member in stack.members] for stack in batch
    ]
    values = round_columns(
        _stacked([_joined([member.target for member in stack.members]) for stack in batch]),
        _stacked([_joined([steps for steps, _ in parts]) for parts in grids]),
        _stacked([_joined([zeros for _, zeros in parts]) for parts in grids]),
        [stack.factored for stack in batch],
        codec,
        backend,
    )
    for stack, stacked in zip(batch, values, strict=True):
        for member, own in zip(stack.members, stacked.split(stack.heights), strict=True):
            yield member, as_encoded(member.weight, own, member.start, codec, backend)


def round_columns(
    weights: Tensor, steps: Tensor, zeros: Tensor, factors: list[Factored], codec: Codec, backend: Backend
) -> Tensor:
    """Grid values for fp32 matrices [B, N, K], each with its own factor, steps and zeros [B, N, groups]."""
    orders = _stacked([factored.order for factored in factors])
    feedback = _stacked([factored.feedback for factored in factors])
    # Everything is transposed, so that a column is contiguous. Once it is rounded, its values replace it.
    columns, steps, zeros = map(_transposed, (weights, steps, zeros))
    count, width, height = columns.shape
    places = orders + width * torch.arange(count, device=orders.device)[:, None]
    # Before that, a column's place in `errors` holds what it takes on from earlier spans.
    errors, lines = torch.empty_like(columns), columns.view(-1, height)
    for first in range(0, width, PANEL):
        here, start = slice(first, first + PANEL), first - first % _SPAN
        if first == start:
            span = slice(start, start + _SPAN)
            errors[:, span].baddbmm_(feedback[:, span, :start], errors[:, :start], beta=0)
        errors[:, here].baddbmm_(feedback[:, here, start:first], errors[:, start:first])
        panel = Panel(
            codec.element,
            weights=lines.index_select(0, places[:, here].flatten()).view(count, -1, height),
            carried=errors[:, here].contiguous(),
            shares=feedback[:, here, here].contiguous(),
            groups=orders[:, here] // codec.group_size,
            steps=steps,
            zeros=zeros,
        )
        values, errors[:, here] = backend.sweep(panel)
        lines.index_copy_(0, places[:, here].flatten(), values.flatten(0, 1))
    return _transposed(columns, errors.view(weights.shape))


def as_encoded(
    original: Tensor, values: Tensor, start: Quantized, codec: Codec, backend: Backend | None = None
) -> Encoded:
    """Pack grid values under `start`'s scales, with their error against the original weights."""
    backend = backend or load_backend("reference")
    # Under a scale of 1, values on the grid are their own codes.
    unscaled = replace(codec, symmetric=True, signed_scales=False)
    quantized = replace(start, codes=backend.encode(values, unscaled, tensor_scale=1.0).quantized.codes)
    error = backend.decode(quantized, codec, values.shape[1], torch.float32).sub_(original)
    return Encoded(quantized, _sum_of_squares(error), _sum_of_squares(original.float()))


def grid_of(start: Quantized, codec: Codec, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's steps and zero points, fp32 [N, groups]."""
    steps = scale_values(start.scale, codec, start.global_scale)
    zeros = torch.zeros_like(steps) if start.zero_point is None else start.zero_point.float()
    blocks = torch.arange(rows, device=steps.device) // codec.block_rows
    return steps[blocks], zeros[blocks]


def _permuted(matrix: Tensor, order: Tensor) -> Tensor:
    """Rows and columns alike, some rows at a time, so that no second copy is made."""
    result = torch.empty_like(matrix, memory_format=torch.contiguous_format)
    for rows, part in zip(order.split(PANEL), result.split(PANEL), strict=True):
        torch.index_select(matrix.index_select(0, rows), 1, order, out=part)
    return result


def _divided(matrix: Tensor, triangle: Tensor, *, upper: bool) -> Tensor:
    """matrix triangle⁻¹, where the triangle has ones on its diagonal."""
    result: Tensor = torch.linalg.solve_triangular(
        triangle, matrix, upper=upper, left=False, unitriangular=True
    )
    return result


def _sum_of_squares(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix, dim=1).square().sum())


def _transposed(matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """One at a time, since torch transposes only single matrices in tiles that fit the cache."""
    out = matrices.new_empty(matrices.mT.shape) if out is None else out
    for source, destination in zip(matrices, out, strict=True):
        destination.copy_(source.T)
    return out


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
