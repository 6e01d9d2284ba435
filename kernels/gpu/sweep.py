"""GPTQ's column loop as one Triton kernel. A program keeps a few rows' targets in registers throughout."""

# Triton gives annotations its own meaning, and checks these functions' types when it compiles them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from mqtui_kernels.backends import source_digest
from mqtui_kernels.codec import GRIDS, Grid
from mqtui_kernels.gpu.elements import round_to_grid
from mqtui_kernels.sweep import PANEL, Panel, Swept


@dataclass(frozen=True)
class Variant:
    """What the kernel is compiled for. Its tile is not tuned: no GPU has timed it."""

    grid: Grid
    tile_width: int = PANEL
    tile_groups: int = 16  # rows of the matrix; so few that 4,096 of them occupy every multiprocessor
    source: str = source_digest()


def sweep_on_gpu(panel: Panel, launch: Callable[..., None]) -> Swept:
    count, width, height = panel.weights.shape
    variant = Variant(GRIDS[panel.element])
    swept = Swept(torch.empty_like(panel.weights), torch.empty_like(panel.weights))
    programs = triton.cdiv(height, variant.tile_groups), count
    launch(sweep, variant, programs, *panel.tensors, *swept, width, height, panel.steps.shape[1])
    return swept


@triton.jit(do_not_specialize=["width", "n_groups"])
def sweep(
    weights_ptr,
    carried_ptr,
    shares_ptr,
    groups_ptr,
    steps_ptr,
    zeros_ptr,
    values_ptr,
    errors_ptr,
    width,
    height,
    n_groups,
    V: tl.constexpr,
):
    GRID: tl.constexpr = V.grid
    matrix = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * V.tile_groups + tl.arange(0, V.tile_groups)
    live = rows < height
    places = tl.arange(0, V.tile_width)
    columns = matrix * width + places
    inside = (places < width)[:, None] & live[None, :]
    taken = tl.load(carried_ptr + columns[:, None] * height + rows[None, :], inside, other=0.0)
    j = 0
    while j < width:
        column = matrix * width + j
        group = (matrix * n_groups + tl.load(groups_ptr + column)) * height
        weight = tl.load(weights_ptr + column * height + rows, live, other=0.0)
        step = tl.load(steps_ptr + group + rows, live, other=1.0)
        zero = tl.load(zeros_ptr + group + rows, live, other=0.0)
        target = weight + tl.sum(tl.where((places == j)[:, None], taken, 0.0), 0)
        value = round_to_grid(tl.div_rn(target, step) + zero, GRID)
        error = weight - (value - zero) * step
        tl.store(values_ptr + column * height + rows, value, live)
        tl.store(errors_ptr + column * height + rows, error, live)
        shares = tl.load(shares_ptr + columns * width + j, (places > j) & (places < width), other=0.0)
        taken += shares[:, None] * error[None, :]
        j += 1
