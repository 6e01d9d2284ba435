"""GPTQ: round a matrix column by column, moving each column's error into the columns still to come.

Frantar et al., arXiv:2210.17323. Scales come first, from the weighted search, and stay with their
columns, so rounding in order of input energy needs no permutation in the checkpoint.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.errors import JobError
from mqtui_kernels.codec import Codec, Encoded, Quantized
from mqtui_kernels.reference import pack, round_to_grid, scale_values

# Fractions of the Hessian's mean diagonal, tried in turn until it can be factored.
_DAMPENINGS = (0.01, 0.1, 1.0, 10.0)
# Errors spread column by column within a panel and by one matrix product beyond it.
_PANEL = 32
_OUTER_PANEL = 256
# The share of the earlier modules' error that a module tries to undo.
_COMPENSATION = 0.5


@dataclass(frozen=True)
class Factored:
    """A dampened Hessian H, in rounding order, as H⁻¹ = UᵀU."""

    order: Tensor  # [K], columns by falling input energy
    upper: Tensor  # [K, K], U
    importance: Tensor  # [K], H's diagonal in the original order

    def shares(self) -> Tensor:
        """[K, K]: the share of column p's error that column j takes on is at [j, p]."""
        return (self.upper / self.upper.diagonal()[:, None]).T.contiguous()


def factor(hessian: Tensor) -> Factored:
    """Factor XᵀX [K, K]. A singular one, from dead inputs or few tokens, is dampened until it factors."""
    energy = hessian.diagonal()
    level = float(energy.mean()) or 1.0
    order = energy.argsort(descending=True, stable=True)
    # With rows and columns reversed, one Cholesky factorization and one inversion give U.
    backwards = order.flip(0)
    identity = torch.eye(len(hessian), device=hessian.device)
    for dampening in _DAMPENINGS:
        dampened = hessian[backwards][:, backwards]
        dampened.diagonal().add_(dampening * level)
        lower, failed = torch.linalg.cholesky_ex(dampened)
        if not failed:
            upper = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
            return Factored(order, upper.contiguous(), energy + dampening * level)
    raise JobError(
        "A layer's inputs on the calibration text are not finite.",
        "Check the source model.",
        code="activations-not-finite",
    )


def quantize(
    modules: Sequence[tuple[Quantizer, Tensor, MatrixScales]], hessian: Tensor, drift: Tensor | None
) -> Iterator[Encoded]:
    """Round weights that share their input. Those of one codec take a single sweep together."""
    factored = factor(hessian)
    for codec, alike in groupby(modules, key=lambda module: module[0].codec):
        weights, targets, starts = [], [], []
        for quantizer, weight, scales in alike:
            weights.append(weight := weight.float())
            targets.append(compensate(weight, drift, factored))
            starts.append(quantizer.encode(targets[-1], factored.importance, scales).quantized)
        values = round_columns(targets, starts, codec, factored)
        yield from map(partial(as_encoded, codec=codec), weights, values, starts)


def compensate(weight: Tensor, drift: Tensor | None, factored: Factored) -> Tensor:
    """The matrix whose outputs on the quantized model's inputs X best match the original's on its own, X₀.

    `drift` is (X₀ − X)ᵀX. This lets a module undo error that the modules before it have added.
    """
    if drift is None:
        return weight
    drift = _COMPENSATION * drift
    correction = torch.linalg.multi_dot([weight, drift[:, factored.order], factored.upper.T, factored.upper])
    return weight.index_add(1, factored.order, correction)


def round_columns(
    weights: list[Tensor], starts: list[Quantized], codec: Codec, factored: Factored
) -> list[Tensor]:
    """Grid values for fp32 matrices [N, K] that share their input, under the scales of `starts`."""
    grids = [grid_of(start, codec, len(weight)) for weight, start in zip(weights, starts, strict=True)]
    # Everything is transposed, so that a column is contiguous: steps and zeros [groups, N], columns [K, N].
    steps, zeros = (torch.cat(parts).T.contiguous() for parts in zip(*grids, strict=True))
    columns = torch.cat(weights).T[factored.order].contiguous()
    groups = (factored.order // codec.group_size).tolist()
    spread = factored.shares()
    values = torch.empty_like(columns)

    # Once a column is rounded, its place in `columns` holds its error.
    for panel in range(0, len(columns), _PANEL):
        outer, end = panel - panel % _OUTER_PANEL, panel + _PANEL
        if panel == outer:
            rest = slice(outer, outer + _OUTER_PANEL)
            columns[rest].addmm_(spread[rest, :outer], columns[:outer], alpha=-1)
        columns[panel:end].addmm_(spread[panel:end, outer:panel], columns[outer:panel], alpha=-1)
        for index, group in enumerate(groups[panel:end], panel):
            column, step = columns[index], steps[group]
            column.addmv_(columns[panel:index].T, spread[index, panel:index], alpha=-1)
            if codec.symmetric:
                values[index] = rounded = round_to_grid(column / step, codec.element)
            else:
                values[index] = round_to_grid(column / step + zeros[group], codec.element)
                rounded = values[index] - zeros[group]
            column.addcmul_(rounded, step, value=-1)
    return list(values[factored.order.argsort()].T.split([len(weight) for weight in weights]))


def as_encoded(original: Tensor, values: Tensor, start: Quantized, codec: Codec) -> Encoded:
    """Pack grid values under `start`'s scales, with their error against the original weights."""
    groups = torch.arange(values.shape[1], device=values.device) // codec.group_size
    steps, zeros = grid_of(start, codec, len(values))
    error = (values - zeros[:, groups]) * steps[:, groups] - original
    quantized = replace(start, codes=pack(values.contiguous(), codec))
    return Encoded(quantized, float(error.square().sum()), float(original.float().square().sum()))


def grid_of(start: Quantized, codec: Codec, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's steps and zero points, fp32 [N, groups]."""
    steps = scale_values(start.scale, codec, start.global_scale)
    zeros = torch.zeros_like(steps) if start.zero_point is None else start.zero_point.float()
    blocks = torch.arange(rows, device=steps.device) // codec.block_rows
    return steps[blocks], zeros[blocks]
