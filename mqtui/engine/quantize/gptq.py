"""GPTQ: round a matrix column by column, moving each column's error into the columns still to come.

Frantar et al., arXiv:2210.17323. Scales come first, from the weighted search, and stay with their
columns, so rounding by falling Hessian diagonal (act-order) needs no permutation in the checkpoint.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui.engine.quantize.cholesky import Factored, factor
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.plan.workload import SOLVED_WEIGHTS
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Codec, Quantized
from mqtui_kernels.ldlq import PANEL, TWO_SIDED_PANEL, Panel
from mqtui_kernels.reference import scale_values

# The share of the earlier modules' error that a module tries to undo.
_COMPENSATION = 0.5
# Earlier errors reach this many columns in one product. For each panel, a CPU would wait for its memory.
_SPAN = 4 * PANEL
# In the weights and factors of one batch of experts. More would not stay in a CPU's cache.
_MOST_CPU_NUMBERS = 2**21


class Drift(NamedTuple):
    """How the quantized model's inputs X differ from the original model's, X₀."""

    products: Tensor
    """(X₀ − X)ᵀX [K, K]."""
    of_outputs: bool = False
    """The one weight is already applied, W (X₀ − X)ᵀX [N, K], which is smaller where that has few rows."""

    def solved(self, factored: Factored) -> "Drift":
        return self._replace(products=factored.solve(self.products))


class Siblings(NamedTuple):
    """Weights that share their input. Solving them overwrites the Hessian."""

    modules: Sequence[tuple[Quantizer, Tensor, MatrixScales]]
    hessian: Tensor
    drift: Drift | None = None


class RowFeedback(NamedTuple):
    """How errors pass between a weight's rows, which come in blocks of R."""

    order: Tensor  # [N], in which they are rounded; each stays in its block
    shares: Tensor  # [N, R] in that order, as `Panel.output_factor`


@dataclass(frozen=True, eq=False)
class LayerProblem:
    """One weight, with all that rounding it takes."""

    quantizer: Quantizer
    weight: Tensor
    scales: MatrixScales
    factored: Factored
    importance: Tensor
    shift: Drift | None
    """The drift, solved."""
    rows: RowFeedback | None = None

    @property
    def block_rows(self) -> int:
        return self.rows.shares.shape[1] if self.rows else 1

    def target(self) -> Tensor:
        """The weight in fp32, moved towards the least-squares fit of the original model's outputs.

        This lets a module undo error that the modules before it have added.
        """
        weight = self.weight.float()
        if self.shift is None:
            return weight
        if self.shift.of_outputs:
            return weight.add(self.shift.products, alpha=_COMPENSATION)
        return weight.addmm(weight, self.shift.products, alpha=_COMPENSATION)

    def parts(self) -> Iterator["LayerProblem"]:
        """Runs of rows that share no scale and pass no error to each other, each small enough to solve."""
        (height, width), unit = self.weight.shape, lcm(self.quantizer.codec.block_rows, self.block_rows)
        step = max(1, SOLVED_WEIGHTS // width // unit) * unit
        for first in range(0, height, step):
            own, shift, rows = slice(first, first + step), self.shift, self.rows
            if shift and shift.of_outputs:
                shift = shift._replace(products=shift.products[own])
            if rows:
                rows = RowFeedback(rows.order[own] - first, rows.shares[own])
            yield replace(self, weight=self.weight[own], shift=shift, rows=rows)


def quantize(sets: Sequence[Siblings]) -> list[Quantized]:
    """The modules of all the sets, in order."""
    problems = []
    for (modules, _, drift), factored in zip(sets, factor([one.hessian for one in sets]), strict=True):
        shift = drift and drift.solved(factored)
        problems += [LayerProblem(*module, factored, factored.importance, shift) for module in modules]
    return solve(problems)


def solve(problems: Sequence[LayerProblem]) -> list[Quantized]:
    """Nothing here waits for the device."""
    parts = [list(problem.parts()) for problem in problems]
    solved: dict[LayerProblem, Quantized] = {}
    for batch in _batches([part for own in parts for part in own]):
        solved.update(_round(batch))
    return [_below_each_other([solved[part] for part in own]) for own in parts]


def _batches(problems: list[LayerProblem]) -> Iterator[list[list[LayerProblem]]]:
    """Siblings of one codec are stacked into one matrix, and stacks of one shape are rounded side by side."""
    siblings: dict[Hashable, list[list[LayerProblem]]] = defaultdict(list)
    for problem in problems:
        stacks = siblings[problem.factored, problem.quantizer.codec, problem.block_rows]
        ends_a_block = stacks and _height(stacks[-1]) % problem.block_rows == 0
        if ends_a_block and _height([*stacks[-1], problem]) * problem.weight.shape[1] <= SOLVED_WEIGHTS:
            stacks[-1].append(problem)
        else:
            stacks.append([problem])
    alike: dict[tuple[Codec, int, int, int], list[list[LayerProblem]]] = defaultdict(list)
    for stack in (stack for stacks in siblings.values() for stack in stacks):
        first = stack[0]
        alike[first.quantizer.codec, first.block_rows, _height(stack), first.weight.shape[1]].append(stack)
    for (*_, height, width), stacks in alike.items():
        most = _MOST_CPU_NUMBERS if stacks[0][0].weight.is_cpu else SOLVED_WEIGHTS
        size = max(1, most // ((height + width) * width))
        yield from (stacks[first : first + size] for first in range(0, len(stacks), size))


def _height(stack: list[LayerProblem]) -> int:
    return sum(len(problem.weight) for problem in stack)


def _round(batch: list[list[LayerProblem]]) -> Iterator[tuple[LayerProblem, Quantized]]:
    first = batch[0][0]
    backend, codec, width = first.quantizer.backend, first.quantizer.codec, first.weight.shape[1]
    # Everything is transposed, so that a column is contiguous.
    columns, steps, zeros = (
        first.weight.new_empty(len(batch), size, _height(batch[0]), dtype=torch.float32)
        for size in (width, *[codec.scale_shape(1, width)[1]] * 2)
    )
    places: dict[LayerProblem, tuple[int, slice, slice]] = {}
    for index, stack in enumerate(batch):
        for at, problem in enumerate(stack):
            places[problem] = index, slice(None), slice(_height(stack[:at]), _height(stack[: at + 1]))
    starts = {
        problem: _search_scales(problem, columns[place], steps[place], zeros[place])
        for problem, place in places.items()
    }
    output_factor = None
    if first.rows:
        shares = [problem.rows.shares for problem in places if problem.rows]
        output_factor = torch.cat(shares).view(len(batch), -1, first.block_rows)
    round_columns(
        columns, steps, zeros, [stack[0].factored for stack in batch], codec, backend, output_factor
    )
    for problem, place in places.items():
        codes = backend.pack(columns[place].contiguous().T.contiguous(), codec)
        if problem.rows:
            codes = codes.view(torch.uint8).index_select(0, problem.rows.order.argsort()).view(codes.dtype)
        yield problem, replace(starts[problem], codes=codes)


def _search_scales(problem: LayerProblem, *transposed: Tensor) -> Quantized:
    """Fill in a weight's columns, steps and zero points, with its rows in the order they are rounded."""
    target = problem.target()
    start = problem.quantizer.codes(target, problem.importance, problem.scales)
    grid = grid_of(start, problem.quantizer.codec, len(target))
    for source, destination in zip((target, *grid), transposed, strict=True):
        ordered = source.index_select(0, problem.rows.order) if problem.rows else source
        # torch transposes in tiles that fit the cache only into a contiguous matrix.
        destination.copy_(ordered.T if destination.is_contiguous() else ordered.T.contiguous())
    return start


def round_columns(
    columns: Tensor,
    steps: Tensor,
    zeros: Tensor,
    factors: list[Factored],
    codec: Codec,
    backend: Backend,
    output_factor: Tensor | None = None,
) -> None:
    """Turn transposed fp32 matrices [B, K, N] into grid values. Steps and zeros are [B, groups, N]."""
    orders = _stacked([factored.order for factored in factors])
    feedback = _stacked([factored.feedback for factored in factors])
    count, width, height = columns.shape
    places = orders + width * torch.arange(count, device=orders.device)[:, None]
    groups, panel_width = orders // codec.group_size, PANEL if output_factor is None else TWO_SIDED_PANEL
    # Until a column is rounded, its place in `errors` holds what it takes on from earlier spans.
    errors, lines = torch.empty_like(columns), columns.view(-1, height)
    for first in range(0, width, panel_width):
        here, start = slice(first, first + panel_width), first - first % _SPAN
        if first == start:
            span = slice(start, start + _SPAN)
            errors[:, span].baddbmm_(feedback[:, span, :start], errors[:, :start], beta=0)
        errors[:, here].baddbmm_(feedback[:, here, start:first], errors[:, start:first])
        panel = Panel(
            codec.element,
            weights=lines.index_select(0, places[:, here].flatten()).view(count, -1, height),
            accumulated=errors[:, here].contiguous(),
            input_factor=feedback[:, here, here].contiguous(),
            groups=groups[:, here].contiguous(),
            scales=steps,
            zeros=zeros,
            output_factor=output_factor,
        )
        values, errors[:, here] = backend.round_panel(panel)
        lines.index_copy_(0, places[:, here].flatten(), values.flatten(0, 1))


def grid_of(start: Quantized, codec: Codec, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's steps and zero points, fp32 [N, groups]."""
    steps = scale_values(start.scale, codec, start.global_scale)
    zeros = torch.zeros_like(steps) if start.zero_point is None else start.zero_point.float()
    blocks = torch.arange(rows, device=steps.device) // codec.block_rows
    return steps[blocks], zeros[blocks]


def _below_each_other(parts: list[Quantized]) -> Quantized:
    if len(parts) == 1:
        return parts[0]
    tensors = {
        name: torch.cat([getattr(part, name) for part in parts])
        for name in ("codes", "scale", "zero_point")
        if getattr(parts[0], name) is not None
    }
    return Quantized(**tensors, global_scale=parts[0].global_scale)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
