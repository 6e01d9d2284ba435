"""GPTQ: round a matrix column by column, moving each column's error into the columns still to come.

Frantar et al., arXiv:2210.17323. Scales come first, from the weighted search, and stay with their
columns, so rounding by falling Hessian diagonal (act-order) needs no permutation in the checkpoint.
Choosing Q4_K's scales only when a super-block's turn comes gains at most 5% of a layer's error on Granite.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui.engine.methods.cholesky import Factored, factor
from mqtui.engine.methods.solver import CrossTerm, Layer, Siblings
from mqtui.plan.workload import SOLVED_WEIGHTS
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Codec, Quantized
from mqtui_kernels.ldlq import PANEL, TWO_SIDED_PANEL, Panel
from mqtui_kernels.reference import steps_and_zeros

# The share of the earlier layers' error that a layer tries to undo. QEP calls it the propagation strength.
_COMPENSATION = 0.5
# GPTQ's lazy batch: the errors of all earlier columns reach this many columns in one matrix product. With a
# product for each panel, a CPU would wait for its memory.
_SPAN = 4 * PANEL
# In the weights and factors of one batch of experts. More would not stay in a CPU's cache.
_MOST_CPU_NUMBERS = 2**21


class RowFeedback(NamedTuple):
    """The factored output Hessian, by which errors pass between a weight's rows. They come in blocks of R."""

    order: Tensor  # [N], in which they are rounded; each stays in its block
    factor: Tensor  # [N, R] in that order, as `Panel.output_factor`


@dataclass(frozen=True, eq=False)
class LayerProblem:
    """One layer, with all that rounding it takes."""

    layer: Layer
    factored: Factored
    importance: Tensor
    """[K], for the search for scales."""
    correction: CrossTerm | None
    """The cross term, times H⁻¹."""
    row_feedback: RowFeedback | None = None

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    @property
    def codec(self) -> Codec:
        return self.layer.quantizer.codec

    @property
    def feedback_rows(self) -> int:
        """R: how many rows pass errors to each other."""
        return self.row_feedback.factor.shape[1] if self.row_feedback else 1

    def target(self) -> Tensor:
        """The weight in fp32, moved towards the least-squares fit of the original model's outputs."""
        weight = self.weight.float()
        if self.correction is None:
            return weight
        if self.correction.in_output_space:
            return weight.add(self.correction.matrix, alpha=_COMPENSATION)
        return weight.addmm(weight, self.correction.matrix, alpha=_COMPENSATION)

    def parts(self) -> Iterator["LayerProblem"]:
        """Runs of rows that share no scale and pass no error to each other, each small enough to solve."""
        (height, width), unit = self.weight.shape, lcm(self.codec.block_rows, self.feedback_rows)
        step = max(1, SOLVED_WEIGHTS // width // unit) * unit
        for first in range(0, height, step):
            own, correction, rows = slice(first, first + step), self.correction, self.row_feedback
            if correction and correction.in_output_space:
                correction = correction._replace(matrix=correction.matrix[own])
            if rows:
                rows = RowFeedback(rows.order[own] - first, rows.factor[own])
            yield replace(
                self,
                layer=self.layer._replace(weight=self.weight[own]),
                correction=correction,
                row_feedback=rows,
            )


def quantize(sets: Sequence[Siblings]) -> list[Quantized]:
    problems = []
    for (layers, _, cross_term), factored in zip(sets, factor([own.hessian for own in sets]), strict=True):
        correction = correction_for(cross_term, factored)
        problems += [LayerProblem(layer, factored, factored.diagonal, correction) for layer in layers]
    return solve(problems)


def correction_for(cross_term: CrossTerm | None, factored: Factored) -> CrossTerm | None:
    return cross_term and cross_term._replace(matrix=factored.solve(cross_term.matrix))


def solve(problems: Sequence[LayerProblem]) -> list[Quantized]:
    """Choose scales, round and pack. Nothing here waits for the device."""
    parts = [list(problem.parts()) for problem in problems]
    solved: dict[LayerProblem, Quantized] = {}
    for batch in _batches([part for own in parts for part in own]):
        solved.update(_round(batch))
    return [_below_each_other([solved[part] for part in own]) for own in parts]


def _batches(problems: list[LayerProblem]) -> Iterator[list[list[LayerProblem]]]:
    """Siblings of one codec are stacked into one matrix, and stacks of one shape are rounded side by side."""
    siblings: dict[Hashable, list[list[LayerProblem]]] = defaultdict(list)
    for problem in problems:
        stacks = siblings[problem.factored, problem.codec, problem.feedback_rows]
        ends_a_block = stacks and _height(stacks[-1]) % problem.feedback_rows == 0
        if ends_a_block and _height([*stacks[-1], problem]) * problem.weight.shape[1] <= SOLVED_WEIGHTS:
            stacks[-1].append(problem)
        else:
            stacks.append([problem])
    alike: dict[tuple[Codec, int, int, int], list[list[LayerProblem]]] = defaultdict(list)
    for stack in (stack for stacks in siblings.values() for stack in stacks):
        first = stack[0]
        alike[first.codec, first.feedback_rows, _height(stack), first.weight.shape[1]].append(stack)
    for (*_, height, width), stacks in alike.items():
        most = _MOST_CPU_NUMBERS if stacks[0][0].weight.is_cpu else SOLVED_WEIGHTS
        size = max(1, most // ((height + width) * width))
        yield from (stacks[first : first + size] for first in range(0, len(stacks), size))


def _height(stack: list[LayerProblem]) -> int:
    return sum(len(problem.weight) for problem in stack)


def _round(batch: list[list[LayerProblem]]) -> Iterator[tuple[LayerProblem, Quantized]]:
    first = batch[0][0]
    backend, codec, width = first.layer.quantizer.backend, first.codec, first.weight.shape[1]
    # Everything is transposed, so that a column is contiguous.
    columns, scales, zeros = (
        first.weight.new_empty(len(batch), size, _height(batch[0]), dtype=torch.float32)
        for size in (width, *[codec.groups_shape(1, width)[1]] * 2)
    )
    places: dict[LayerProblem, tuple[int, slice, slice]] = {}
    for index, stack in enumerate(batch):
        for at, problem in enumerate(stack):
            places[problem] = index, slice(None), slice(_height(stack[:at]), _height(stack[: at + 1]))
    starts = {
        problem: _load_target_and_scales(problem, columns[place], scales[place], zeros[place])
        for problem, place in places.items()
    }
    output_factor = None
    if first.row_feedback:
        factors = [problem.row_feedback.factor for problem in places if problem.row_feedback]
        output_factor = torch.cat(factors).view(len(batch), -1, first.feedback_rows)
    round_columns(
        columns, scales, zeros, [stack[0].factored for stack in batch], codec, backend, output_factor
    )
    for problem, place in places.items():
        codes = backend.pack(columns[place].contiguous().T.contiguous(), codec)
        if problem.row_feedback:
            codes = (
                codes.view(torch.uint8)
                .index_select(0, problem.row_feedback.order.argsort())
                .view(codes.dtype)
            )
        yield problem, replace(starts[problem], codes=codes)


def _load_target_and_scales(
    problem: LayerProblem, columns: Tensor, scales: Tensor, zeros: Tensor
) -> Quantized:
    """Correct a weight, choose its scales, and copy those into the transposed buffers in rounding order.

    Of the result, only the scales and zero points are kept: error feedback will give other codes.
    """
    target = problem.target()
    start = problem.layer.quantizer.codes(target, problem.importance, problem.layer.scales)
    of_rows = scales_of_rows(start, problem.codec, len(target))
    for source, destination in zip((target, *of_rows), (columns, scales, zeros), strict=True):
        ordered = source.index_select(0, problem.row_feedback.order) if problem.row_feedback else source
        # torch transposes in tiles that fit the cache only into a contiguous matrix.
        destination.copy_(ordered.T if destination.is_contiguous() else ordered.T.contiguous())
    return start


def round_columns(
    columns: Tensor,
    scales: Tensor,
    zeros: Tensor,
    factors: list[Factored],
    codec: Codec,
    backend: Backend,
    output_factor: Tensor | None = None,
) -> None:
    """Turn transposed fp32 matrices [B, K, N] into grid values. Scales and zeros are [B, groups, N]."""
    orders = _stacked([factored.order for factored in factors])
    input_factor = _stacked([factored.triangle for factored in factors])
    count, width, height = columns.shape
    places = orders + width * torch.arange(count, device=orders.device)[:, None]
    groups, panel_width = orders // codec.group_size, PANEL if output_factor is None else TWO_SIDED_PANEL
    # Until a column is rounded, its place in `errors` holds the error feedback from earlier spans.
    errors, lines = torch.empty_like(columns), columns.view(-1, height)
    for first in range(0, width, panel_width):
        here, start = slice(first, first + panel_width), first - first % _SPAN
        if first == start:
            span = slice(start, start + _SPAN)
            errors[:, span].baddbmm_(input_factor[:, span, :start], errors[:, :start], beta=0)
        errors[:, here].baddbmm_(input_factor[:, here, start:first], errors[:, start:first])
        panel = Panel(
            codec.element,
            weights=lines.index_select(0, places[:, here].flatten()).view(count, -1, height),
            accumulated=errors[:, here].contiguous(),
            input_factor=input_factor[:, here, here].contiguous(),
            groups=groups[:, here].contiguous(),
            scales=scales,
            zeros=zeros,
            output_factor=output_factor,
        )
        values, errors[:, here] = backend.round_panel(panel)
        lines.index_copy_(0, places[:, here].flatten(), values.flatten(0, 1))


def scales_of_rows(start: Quantized, codec: Codec, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's scales and zero points, fp32 [N, groups]."""
    scales, zeros = steps_and_zeros(start, codec)
    blocks = torch.arange(rows, device=scales.device) // codec.block_rows
    return scales[blocks], zeros[blocks]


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
