"""LDLQ's loop over a panel's columns in Triton. A program keeps a few rows in registers throughout."""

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
from mqtui_kernels.ldlq import PANEL, TWO_SIDED_PANEL, Panel, RoundedPanel


@dataclass(frozen=True)
class PanelVariant:
    """What the kernel is compiled for. Its tile is not tuned: no GPU has timed it."""

    grid: Grid
    tile_width: int = PANEL
    tile_groups: int = 16  # rows of the matrix; so few that 4,096 of them occupy every multiprocessor
    n_warps: int = 4
    source: str = source_digest()


def round_panel_on_gpu(panel: Panel, launch: Callable[..., None]) -> RoundedPanel:
    count, width, height = panel.weights.shape
    rounded = RoundedPanel(torch.empty_like(panel.weights), torch.empty_like(panel.weights))
    tensors, sizes = (*panel.tensors, *rounded), (width, height, panel.scales.shape[1])
    if panel.output_factor is None:
        variant = PanelVariant(GRIDS[panel.element])
        launch(ldlq, variant, (triton.cdiv(height, variant.tile_groups), count), *tensors, *sizes)
    else:
        variant = PanelVariant(GRIDS[panel.element], TWO_SIDED_PANEL, tile_groups=16, n_warps=8)
        feedback_rows, deviations = panel.output_factor.shape[2], torch.empty_like(panel.weights)
        programs = triton.cdiv(height, feedback_rows), count
        launch(two_sided_ldlq, variant, programs, *tensors, deviations, *sizes, feedback_rows)
    return rounded


@triton.jit(do_not_specialize=["width", "n_groups"])
def ldlq(
    weights_ptr,
    accumulated_ptr,
    input_factor_ptr,
    groups_ptr,
    scales_ptr,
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
    taken = tl.load(accumulated_ptr + columns[:, None] * height + rows[None, :], inside, other=0.0)
    j = 0
    while j < width:
        column = matrix * width + j
        group = (matrix * n_groups + tl.load(groups_ptr + column)) * height
        weight = tl.load(weights_ptr + column * height + rows, live, other=0.0)
        scale = tl.load(scales_ptr + group + rows, live, other=1.0)
        zero = tl.load(zeros_ptr + group + rows, live, other=0.0)
        target = weight + tl.sum(tl.where((places == j)[:, None], taken, 0.0), 0)
        value = round_to_grid(tl.div_rn(target, scale) + zero, GRID)
        error = weight - (value - zero) * scale
        tl.store(values_ptr + column * height + rows, value, live)
        tl.store(errors_ptr + column * height + rows, error, live)
        input_factor = tl.load(
            input_factor_ptr + columns * width + j, (places > j) & (places < width), other=0.0
        )
        taken += input_factor[:, None] * error[None, :]
        j += 1


@triton.jit(do_not_specialize=["width", "n_groups", "feedback_rows"])
def two_sided_ldlq(
    weights_ptr,
    accumulated_ptr,
    input_factor_ptr,
    groups_ptr,
    scales_ptr,
    zeros_ptr,
    output_factor_ptr,
    values_ptr,
    errors_ptr,
    deviations_ptr,
    width,
    height,
    n_groups,
    feedback_rows,
    V: tl.constexpr,
):
    """A program takes one block of rows, a tile at a time.

    A weight depends on those above it and to its left, so a tile is rounded along its anti-diagonals. Earlier
    tiles reach it by matrix products with their deviations, W − Ŵ.
    """
    GRID: tl.constexpr = V.grid
    ROWS: tl.constexpr = V.tile_groups
    matrix = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * feedback_rows
    n_rows = tl.minimum(feedback_rows, height - block)
    j = tl.arange(0, V.tile_width)[:, None]
    i = tl.arange(0, ROWS)[None, :]
    # With the block's start in the pointers, offsets fit 32 bits and take half the registers.
    start = matrix * width * height + block
    weights_ptr += start
    accumulated_ptr += start
    values_ptr += start
    errors_ptr += start
    deviations_ptr += start
    scales_ptr += matrix * n_groups * height + block
    zeros_ptr += matrix * n_groups * height + block
    columns = j * height
    groups = tl.load(groups_ptr + matrix * width + j, j < width, other=0).to(tl.int32) * height
    input_factor_ptr += matrix * width * width
    output_factor_ptr += (matrix * height + block) * feedback_rows
    first = 0
    while first < n_rows:
        rows = first + i
        inside = (j < width) & (rows < n_rows)
        weights = tl.load(weights_ptr + columns + rows, inside, other=0.0)
        wanted = weights
        earlier = 0
        while earlier < first:
            above = tl.load(deviations_ptr + columns + earlier + i, j < width, other=0.0)
            places = rows * feedback_rows + earlier + tl.arange(0, ROWS)[:, None]
            row_factor = tl.load(output_factor_ptr + places, rows < n_rows, other=0.0)
            wanted += tl.dot(above, row_factor, input_precision="ieee")
            earlier += ROWS
        accumulated = tl.load(accumulated_ptr + columns + rows, inside, other=0.0)
        scales = tl.load(scales_ptr + groups + rows, inside, other=1.0)
        zeros = tl.load(zeros_ptr + groups + rows, inside, other=0.0)
        deviations = tl.zeros_like(weights)
        errors = tl.zeros_like(weights)
        diagonal = 0
        while diagonal < width + tl.minimum(ROWS, n_rows - first) - 1:
            # On this diagonal, row i has its weight in column `diagonal - i`, and column j in row `own_row`.
            own_column, own_row = diagonal - i, first + diagonal - j
            is_left = (j < own_column) & (own_column < width)
            column_factor = tl.load(input_factor_ptr + own_column * width + j, is_left, other=0.0)
            is_above = (rows < own_row) & (own_row < n_rows)
            own_factor = tl.load(output_factor_ptr + own_row * feedback_rows + rows, is_above, other=0.0)
            with_rows = wanted + tl.sum(own_factor * deviations, 1, keep_dims=True)
            targets = with_rows + accumulated + tl.sum(column_factor * errors, 0, keep_dims=True)
            values = round_to_grid(tl.div_rn(targets, scales) + zeros, GRID)
            stored = (values - zeros) * scales
            now = inside & (j == own_column)
            deviations = tl.where(now, weights - stored, deviations)
            errors = tl.where(now, with_rows - stored, errors)
            tl.store(values_ptr + columns + rows, values, now)
            diagonal += 1
        tl.store(errors_ptr + columns + rows, errors, inside)
        tl.store(deviations_ptr + columns + rows, deviations, inside)
        tl.debug_barrier()  # other threads of this program read those deviations
        first += ROWS
