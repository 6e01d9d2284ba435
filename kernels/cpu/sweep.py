"""GPTQ's column loop as one Numba kernel. A strip of rows stays in the first-level cache throughout."""

from collections.abc import Callable

import torch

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
    swept = Swept(torch.empty_like(panel.weights), torch.empty_like(panel.weights))
    addresses = (tensor.data_ptr() for tensor in (*panel.tensors, *swept))
    launch(sweep, GRIDS[panel.element], *addresses, *panel.weights.shape, panel.steps.shape[1])
    return swept


def sweep(grid: Grid, *arguments: Value) -> None:
    """Takes the addresses of a `Panel`'s tensors and of a `Swept`'s, then B, P, N and G."""
    *addresses, count, width, height, n_groups = arguments
    groups = Array(addresses.pop(3), I64)
    weights, carried, shares, steps, zeros, values, errors = (Array(address, F32) for address in addresses)
    strip = Array.on_stack(F32, PANEL * _STRIP)
    for matrix in loop(count):
        for first_row in loop(height, _STRIP):
            rows = [first_row + vector * LANES for vector in range(_VECTORS)]
            lanes = [(height - row).max(0).min(LANES) for row in rows]
            for j in loop(width):
                column = matrix * width + j
                sums = [
                    Variable(carried.load_first(column * height + row, live))
                    for row, live in zip(rows, lanes, strict=True)
                ]
                for p in loop(j):
                    share = shares[column * width + p]
                    for vector, total in enumerate(sums):
                        total.value = strip.load(p * _STRIP + vector * LANES).multiply_add(share, total.value)
                group = (matrix * n_groups + groups[column]) * height
                for vector, (row, live, total) in enumerate(zip(rows, lanes, sums, strict=True)):
                    weight = weights.load_first(column * height + row, live)
                    step, zero = steps.load_first(group + row, live), zeros.load_first(group + row, live)
                    value = round_to_grid((weight + total.value) / step + zero, grid)
                    error = weight - (value - zero) * step
                    strip.store(j * _STRIP + vector * LANES, error)
                    values.store_first(column * height + row, value, live)
                    errors.store_first(column * height + row, error, live)
