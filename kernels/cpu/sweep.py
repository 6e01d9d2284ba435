"""GPTQ's column loop as one kernel. A strip of rows stays in the first-level cache throughout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.codec import GRIDS, Grid
from mqtui_kernels.cpu.elements import round_to_grid
from mqtui_kernels.cpu.simd import F32, I64, LANES, Array, Value, Variable, loop
from mqtui_kernels.sweep import PANEL, TWO_SIDED_PANEL, Panel, Swept

# Four sums in flight hide the latency of a multiply-add, and a strip's errors then take 32 KiB.
_VECTORS = 4
_STRIP = _VECTORS * LANES


def sweep_on_cpu(panel: Panel, launch: Callable[..., None]) -> Swept:
    if not panel.weights.is_cpu:
        raise ValueError(f"the cpu back end needs tensors on the CPU, not on {panel.weights.device}")
    if panel.row_shares is not None:
        return _two_sided_on_cpu(panel, panel.row_shares, launch)
    if (height := panel.weights.shape[2]) < LANES:
        names = "weights", "carried", "steps", "zeros"
        taller: dict[str, Any] = {name: pad(getattr(panel, name), (0, LANES), value=1.0) for name in names}
        return Swept(*(tensor[:, :, :height] for tensor in sweep_on_cpu(replace(panel, **taller), launch)))
    swept = Swept(torch.empty_like(panel.weights), torch.empty_like(panel.weights))
    strip = panel.weights.new_empty(PANEL, _STRIP)
    addresses = (tensor.data_ptr() for tensor in (*panel.tensors, *swept, strip))
    launch(sweep, GRIDS[panel.element], *addresses, *panel.weights.shape, panel.steps.shape[1])
    return swept


def sweep(grid: Grid, *arguments: Value) -> None:
    """Takes the addresses of a `Panel`, a `Swept` and the strip, then B, P, N (a vector or more) and G."""
    *addresses, count, width, height, n_groups = arguments
    groups = Array(addresses.pop(3), I64)
    weights, carried, shares, steps, zeros, values, errors, strip = (Array(at, F32) for at in addresses)
    for matrix in loop(count):
        for first_row in loop(height, _STRIP):
            # The last vectors overlap, and write the same results again.
            rows = [(first_row + vector * LANES).min(height - LANES) for vector in range(_VECTORS)]
            for j in loop(width):
                column = matrix * width + j
                sums = [Variable(carried.load(column * height + row)) for row in rows]
                for p in loop(j):
                    share = shares[column * width + p]
                    for vector, total in enumerate(sums):
                        total.value = strip.load(p * _STRIP + vector * LANES).multiply_add(share, total.value)
                group = (matrix * n_groups + groups[column]) * height
                for vector, (row, total) in enumerate(zip(rows, sums, strict=True)):
                    weight = weights.load(column * height + row)
                    step, zero = steps.load(group + row), zeros.load(group + row)
                    value = round_to_grid((weight + total.value) / step + zero, grid)
                    error = weight - (value - zero) * step
                    strip.store(j * _STRIP + vector * LANES, error)
                    values.store(column * height + row, value)
                    errors.store(column * height + row, error)


def _two_sided_on_cpu(panel: Panel, row_shares: Tensor, launch: Callable[..., None]) -> Swept:
    """The kernel goes row by row, so it takes each row of the panel as whole vectors."""
    count, width, height = panel.weights.shape
    by_row = panel.weights.new_empty(6, count, height, TWO_SIDED_PANEL)
    by_row[..., width:] = 1.0
    given = panel.weights, panel.carried, panel.of_columns(panel.steps), panel.of_columns(panel.zeros)
    for source, destination in zip(given, by_row, strict=False):
        destination[..., :width] = source.mT
    spread = pad(panel.shares.tril(-1).mT, (0, TWO_SIDED_PANEL - width) * 2).contiguous()
    misses = by_row.new_empty(row_shares.shape[2], TWO_SIDED_PANEL)
    addresses = (tensor.data_ptr() for tensor in (*by_row, spread, row_shares, misses))
    launch(two_sided_sweep, GRIDS[panel.element], *addresses, count, height, row_shares.shape[2])
    return Swept(*by_row[4:, ..., :width].mT.contiguous())


def two_sided_sweep(grid: Grid, *arguments: Value) -> None:
    """Takes the addresses that `_two_sided_on_cpu` prepares, then B, N and R."""
    *addresses, count, height, block_rows = arguments
    weights, carried, steps, zeros, values, errors, spread, row_shares, misses = (
        Array(at, F32) for at in addresses
    )
    starts = range(0, TWO_SIDED_PANEL, LANES)
    for matrix in loop(count):
        for own_row in loop(height):
            row, place = matrix * height + own_row, own_row % block_rows
            originals = [weights.load(row * TWO_SIDED_PANEL + start) for start in starts]
            sums = [Variable(original) for original in originals]
            for k in loop(place):
                share = row_shares[row * block_rows + k]
                for start, total in zip(starts, sums, strict=True):
                    total.value = misses.load(k * TWO_SIDED_PANEL + start).multiply_add(share, total.value)
            taken = [carried.load(row * TWO_SIDED_PANEL + start) for start in starts]
            for vector, start in enumerate(starts):
                at, wanted = row * TWO_SIDED_PANEL + start, sums[vector].value
                step, zero = steps.load(at), zeros.load(at)
                # Each turn rounds the whole vector, and makes one more lane final.
                for lane in range(LANES):
                    value = round_to_grid((wanted + taken[vector]) / step + zero, grid)
                    stored = (value - zero) * step
                    error = (wanted - stored).shuffle([lane] * LANES)
                    for later in range(vector, len(starts)):
                        shares = spread.load(
                            (matrix * TWO_SIDED_PANEL + start + lane) * TWO_SIDED_PANEL + starts[later]
                        )
                        taken[later] = shares.multiply_add(error, taken[later])
                values.store(at, value)
                errors.store(at, wanted - stored)
                misses.store(place * TWO_SIDED_PANEL + start, originals[vector] - stored)
