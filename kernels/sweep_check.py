"""The spot check of the kernels for GPTQ's column loop."""

import torch

from mqtui_kernels.reference import round_to_grid
from mqtui_kernels.sweep import Panel, Swept

_CHECKED_ROWS = 8
_TOLERANCE = 1e-4  # of the sum of a target's terms, which a kernel may add in any order


def sweeping_fault(swept: Swept, panel: Panel) -> str | None:
    """What is wrong with a kernel's last rows, on the CPU. With `row_shares`, those are a whole block.

    One near tie that falls the other way changes all that is rounded after it. So each value is held against
    the target that the kernel's own earlier errors give.
    """
    height = panel.weights.shape[2]
    if panel.row_shares is None:
        rows = slice(max(0, height - _CHECKED_ROWS), height)
        row_shares = torch.zeros(rows.stop - rows.start, rows.stop - rows.start)
    else:
        rows = slice(height - 1 - (height - 1) % panel.row_shares.shape[2], height)
        row_shares = panel.row_shares[-1, rows, : height - rows.start].cpu().tril(-1)
    grids = panel.of_columns(panel.steps), panel.of_columns(panel.zeros)
    values, errors, weights, carried, steps, zeros = (
        tensor[-1, :, rows].cpu() for tensor in (*swept, panel.weights, panel.carried, *grids)
    )
    stored, shares = (values - zeros) * steps, panel.shares[-1].cpu().tril(-1)
    wanted = weights + (weights - stored) @ row_shares.T
    terms = weights.abs() + (weights - stored).abs() @ row_shares.abs().T
    if not ((wanted - stored - errors).abs() <= _TOLERANCE * (terms + stored.abs())).all():
        return "wrong rounding errors"
    targets = (wanted + carried + shares @ errors) / steps + zeros
    terms = (terms + carried.abs() + shares.abs() @ errors.abs()) / steps.abs() + zeros.abs()
    low, high = (round_to_grid(targets + sign * _TOLERANCE * terms, panel.element) for sign in (-1, 1))
    on_grid = values == round_to_grid(values, panel.element)
    return None if (on_grid & (low <= values) & (values <= high)).all() else "wrong codes"
