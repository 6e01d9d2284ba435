"""LDLQ's loop over a panel's columns. A strip of rows stays in the first-level cache throughout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.codec import GRIDS, Grid
from mqtui_kernels.cpu.elements import round_to_grid
from mqtui_kernels.cpu.simd import F32, I64, LANES, Array, Value, Variable, loop
from mqtui_kernels.ldlq import PANEL, TWO_SIDED_PANEL, Panel, RoundedPanel

# Four sums in flight hide the latency of a multiply-add, and a strip's errors then take 32 KiB.
_VECTORS = 4
_STRIP = _VECTORS * LANES


def round_panel_on_cpu(panel: Panel, launch: Callable[..., None]) -> RoundedPanel:
    if not panel.weights.is_cpu:
        raise ValueError(f"the cpu back end needs tensors on the CPU, not on {panel.weights.device}")
    if panel.output_factor is not None:
        return _two_sided_on_cpu(panel, panel.output_factor, launch)
    if (height := panel.weights.shape[2]) < LANES:
        names = "weights", "accumulated", "scales", "zeros"
        taller: dict[str, Any] = {name: pad(getattr(panel, name), (0, LANES), value=1.0) for name in names}
        return RoundedPanel(
            *(tensor[:, :, :height] for tensor in round_panel_on_cpu(replace(panel, **taller), launch))
        )
    rounded = RoundedPanel(torch.empty_like(panel.weights), torch.empty_like(panel.weights))
    strip = panel.weights.new_empty(PANEL, _STRIP)
    addresses = (tensor.data_ptr() for tensor in (*panel.tensors, *rounded, strip))
    launch(ldlq, GRIDS[panel.element], *addresses, *panel.weights.shape, panel.scales.shape[1])
    return rounded


def ldlq(grid: Grid, *arguments: Value) -> None:
    """Takes the addresses of a `Panel`, its results and the strip, then B, P, N (at least 16) and G."""
    *addresses, count, width, height, n_groups = arguments
    groups = Array(addresses.pop(3), I64)
    weights, accumulated, input_factor, scales, zeros, values, errors, strip = (
        Array(at, F32) for at in addresses
    )
    for matrix in loop(count):
        for first_row in loop(height, _STRIP):
            # The last vectors overlap, and write the same results again.
            rows = [(first_row + vector * LANES).min(height - LANES) for vector in range(_VECTORS)]
            for j in loop(width):
                column = matrix * width + j
                sums = [Variable(accumulated.load(column * height + row)) for row in rows]
                for p in loop(j):
                    factor = input_factor[column * width + p]
                    for vector, total in enumerate(sums):
                        total.value = strip.load(p * _STRIP + vector * LANES).multiply_add(
                            factor, total.value
                        )
                group = (matrix * n_groups + groups[column]) * height
                for vector, (row, total) in enumerate(zip(rows, sums, strict=True)):
                    weight = weights.load(column * height + row)
                    scale, zero = scales.load(group + row), zeros.load(group + row)
                    value = round_to_grid((weight + total.value) / scale + zero, grid)
                    error = weight - (value - zero) * scale
                    strip.store(j * _STRIP + vector * LANES, error)
                    values.store(column * height + row, value)
                    errors.store(column * height + row, error)


def _two_sided_on_cpu(panel: Panel, output_factor: Tensor, launch: Callable[..., None]) -> RoundedPanel:
    """The kernel goes row by row, so it takes each row of the panel as whole vectors."""
    count, width, height = panel.weights.shape
    by_row = panel.weights.new_empty(6, count, height, TWO_SIDED_PANEL)
    by_row[..., width:] = 1.0
    given = panel.weights, panel.accumulated, panel.of_columns(panel.scales), panel.of_columns(panel.zeros)
    for source, destination in zip(given, by_row, strict=False):
        destination[..., :width] = source.mT
    spread = pad(panel.input_factor.tril(-1).mT, (0, TWO_SIDED_PANEL - width) * 2).contiguous()
    deviations = by_row.new_empty(output_factor.shape[2], TWO_SIDED_PANEL)
    addresses = (tensor.data_ptr() for tensor in (*by_row, spread, output_factor, deviations))
    launch(two_sided_ldlq, GRIDS[panel.element], *addresses, count, height, output_factor.shape[2])
    return RoundedPanel(*by_row[4:, ..., :width].mT.contiguous())


def two_sided_ldlq(grid: Grid, *arguments: Value) -> None:
    """Takes the addresses that `_two_sided_on_cpu` prepares, then B, N and R."""
    *addresses, count, height, feedback_rows = arguments
    weights, accumulated, scales, zeros, values, errors, spread, output_factor, deviations = (
        Array(at, F32) for at in addresses
    )
    starts = range(0, TWO_SIDED_PANEL, LANES)
    for matrix in loop(count):
        for own_row in loop(height):
            row, place = matrix * height + own_row, own_row % feedback_rows
            originals = [weights.load(row * TWO_SIDED_PANEL + start) for start in starts]
            sums = [Variable(original) for original in originals]
            for k in loop(place):
                factor = output_factor[row * feedback_rows + k]
                for start, total in zip(starts, sums, strict=True):
                    total.value = deviations.load(k * TWO_SIDED_PANEL + start).multiply_add(
                        factor, total.value
                    )
            taken = [accumulated.load(row * TWO_SIDED_PANEL + start) for start in starts]
            for vector, start in enumerate(starts):
                at, wanted = row * TWO_SIDED_PANEL + start, sums[vector].value
                scale, zero = scales.load(at), zeros.load(at)
                # Each turn rounds the whole vector, and makes one more lane final.
                for lane in range(LANES):
                    value = round_to_grid((wanted + taken[vector]) / scale + zero, grid)
                    stored = (value - zero) * scale
                    error = (wanted - stored).shuffle([lane] * LANES)
                    for later in range(vector, len(starts)):
                        input_factor = spread.load(
                            (matrix * TWO_SIDED_PANEL + start + lane) * TWO_SIDED_PANEL + starts[later]
                        )
                        taken[later] = input_factor.multiply_add(error, taken[later])
                values.store(at, value)
                errors.store(at, wanted - stored)
                deviations.store(place * TWO_SIDED_PANEL + start, originals[vector] - stored)
