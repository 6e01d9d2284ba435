"""GPTQ's column loop as one Numba kernel. A strip of rows stays in the first-level cache throughout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad

from mqtui_kernels.codec import GRIDS, Grid
from mqtui_kernels.cpu.elements import round_to_grid
from mqtui_kernels.cpu.simd import F32, I64, LANES, Array, Value, Variable, loop
from mqtui_kernels.sweep import PANEL, Panel, Swept

# Four sums in flight hide the latency of a multiply-add, and a strip's errors then take 32 KiB.
_VECTORS = 4
_STRIP = _VECTORS * LANES


def sweep_on_cpu(panel: Panel, launch: Callable[..., None]) -> Swept:
    if not panel.weights.is_cpu:
        raise ValueError(f"the numba back end needs tensors on the CPU, not on {panel.weights.device}")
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
