"""Round weights one by one, each correcting for the errors of those before it, along both axes."""

import math
from functools import cache
from typing import Any

import numba
from torch import Tensor

from mqtui_kernels.codec import Grid
from mqtui_kernels.cpu.jit import compile_function


def round_panel(
    columns: Tensor, steps: Tensor, zeros: Tensor, across: Tensor, down: Tensor, grid: Grid
) -> Tensor:
    """Grid values for a few columns of a matrix. Each row of `columns` [P, N] is one, and becomes its error.

    `across[j, p]` is the share of column p's error that column j takes on. Rows come in blocks of B, and
    `down[i, k]` is the share of row i's error that the k-th row of its block takes on. All are fp32 on the
    CPU and contiguous; `steps` and `zeros` are [P, N].
    """
    values = columns.clone()
    arrays = (tensor.numpy() for tensor in (columns, steps, zeros, across, down, values))
    _kernel()(*arrays, grid.lowest, grid.highest, grid.mantissa_bits, grid.min_exponent)
    return values


@cache
def _kernel() -> Any:
    signature = (*[numba.float32[:, ::1]] * 6, numba.float32, numba.float32, numba.int64, numba.int64)
    return compile_function(_round_panel, "round_panel", signature)


def _round_panel(
    columns: Any,
    steps: Any,
    zeros: Any,
    across: Any,
    down: Any,
    values: Any,
    lowest: float,
    highest: float,
    mantissa_bits: int,
    min_exponent: int,
) -> None:
    height, block_rows = down.shape
    for j in range(len(columns)):
        column, wanted = columns[j], values[j]
        for p in range(j):
            share, error = across[j, p], columns[p]
            for i in range(height):
                column[i] -= share * error[i]
        wanted[:] = column
        for i in range(height):
            target = min(max(wanted[i] / steps[j, i] + zeros[j, i], lowest), highest)
            spacing = 1.0
            if mantissa_bits:
                spacing = math.ldexp(1.0, max(math.frexp(target)[1] - 1, min_exponent) - mantissa_bits)
            value = round(target / spacing) * spacing
            stored = numba.float32((value - zeros[j, i]) * steps[j, i])
            miss = wanted[i] - stored
            column[i] -= stored
            wanted[i] = value
            shares = down[i, i % block_rows + 1 :]
            later = wanted[i + 1 : i + 1 + len(shares)]
            for k in range(len(later)):
                later[k] -= miss * shares[k]
