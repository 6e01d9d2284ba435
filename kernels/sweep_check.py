"""The spot check of the kernels for GPTQ's column loop."""

from mqtui_kernels.reference import round_to_grid
from mqtui_kernels.sweep import Panel, Swept

_CHECKED_ROWS = 8
_TOLERANCE = 1e-4  # of the sum of a target's terms, which a kernel may add in any order


def sweeping_fault(swept: Swept, panel: Panel) -> str | None:
    """What is wrong with a kernel's last rows, on the CPU.

    One near tie that falls the other way changes the rest of its row. So each value is held against the
    target that the kernel's own earlier errors give.
    """
    grids = panel.of_columns(panel.steps), panel.of_columns(panel.zeros)
    values, errors, weights, carried, steps, zeros = (
        tensor[-1, :, -_CHECKED_ROWS:].cpu() for tensor in (*swept, panel.weights, panel.carried, *grids)
    )
    stored, shares = (values - zeros) * steps, panel.shares[-1].cpu().tril(-1)
    if not ((weights - stored - errors).abs() <= _TOLERANCE * (weights.abs() + stored.abs())).all():
        return "wrong rounding errors"
    targets = (weights + carried + shares @ errors) / steps + zeros
    terms = (weights.abs() + carried.abs() + shares.abs() @ errors.abs()) / steps.abs() + zeros.abs()
    low, high = (round_to_grid(targets + sign * _TOLERANCE * terms, panel.element) for sign in (-1, 1))
    on_grid = values == round_to_grid(values, panel.element)
    return None if (on_grid & (low <= values) & (values <= high)).all() else "wrong codes"
