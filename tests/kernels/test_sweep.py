"""GPTQ's column loop: the kernels against the reference, and the spot check against broken results."""

from dataclasses import replace

import pytest
import torch

from mqtui_kernels.codec import GRIDS
from mqtui_kernels.reference import round_to_grid
from mqtui_kernels.sweep import PANEL, TWO_SIDED_PANEL, Panel, Swept
from mqtui_kernels.sweep_check import sweeping_fault


def make_panel(element, count, width, height, exact=False, block_rows=None):
    """With `exact`, all are short binary fractions whose sums round nowhere, and ties are frequent."""
    generator, grid = torch.Generator().manual_seed(0), GRIDS[element]
    weights, carried = torch.randn(2, count, width, height, generator=generator) * grid.reach / 2
    shares = torch.randn(count, width, width, generator=generator) / width**0.5
    powers, signs, zeros = torch.randint(-1, 2, (3, count, 3, height), generator=generator).float()
    steps = 2**powers * (signs + 0.5).sign()
    if exact:
        weights, carried, shares = ((tensor * 8).round() / 8 for tensor in (weights, carried, shares))
    else:
        steps *= 1 + torch.rand(steps.shape, generator=generator)
    groups = torch.randint(3, (count, width), generator=generator)
    down = None
    if block_rows:
        down = torch.randn(count, height, block_rows, generator=generator) / block_rows**0.5 / 2
        down = (down * 8).round() / 8 if exact else down
    return Panel(element, weights, carried / 4, shares, groups, steps, zeros * grid.is_integer, down)


@pytest.mark.parametrize(
    ("element", "shape"),
    [("int4", (1, PANEL, 16)), ("int4", (3, 5, 83)), ("e2m1", (2, 20, 7)), ("e4m3", (1, 9, 17))],
)
def test_kernels_give_the_references_values_and_errors(compiled, reference, element, shape):
    panel = make_panel(element, *shape, exact=True)
    for found, expected in zip(compiled.sweep(panel), reference.sweep(panel), strict=True):
        assert found.cpu().equal(expected)


@pytest.mark.parametrize(
    ("element", "shape", "block_rows"),
    [("int4", (1, TWO_SIDED_PANEL, 20), 20), ("int3", (2, 5, 83), 37), ("e2m1", (1, 20, 7), 9)],
)
def test_two_sided_kernels_give_the_references_values_and_errors(
    compiled, reference, element, shape, block_rows
):
    panel = make_panel(element, *shape, exact=True, block_rows=block_rows)
    for found, expected in zip(compiled.sweep(panel), reference.sweep(panel), strict=True):
        assert found.cpu().equal(expected)


@pytest.mark.parametrize("element", ["int3", "e2m1", "e4m3"])
def test_a_two_sided_panel_is_rounded_as_gptq_rounds_it_under_the_kronecker_product(reference, element):
    panel = make_panel(element, 1, 5, 7, block_rows=7)
    panel = replace(panel, carried=torch.zeros_like(panel.carried))
    across, down = (
        shares[0].tril(-1) + torch.eye(len(shares[0])) for shares in (panel.shares, panel.row_shares)
    )
    steps, zeros = (panel.of_columns(grid).flatten() for grid in (panel.steps, panel.zeros))

    flat, expected = panel.weights.flatten(), []
    for index, spread in enumerate(torch.kron(across, down).inverse().T):
        expected.append(round_to_grid(flat[index] / steps[index] + zeros[index], element))
        flat = flat - (flat[index] - (expected[-1] - zeros[index]) * steps[index]) * spread
    assert reference.sweep(panel).values.flatten().equal(torch.stack(expected))


def test_the_spot_check_finds_a_kernel_that_passes_no_errors_between_rows(reference):
    panel = make_panel("int4", 2, 40, 30, block_rows=16)
    assert sweeping_fault(reference.sweep(replace(panel, row_shares=None)), panel) == "wrong rounding errors"


@pytest.mark.parametrize(("element", "block_rows"), [("int4", None), ("e4m3", None), ("int4", 5)])
def test_the_spot_check_passes_a_sound_back_end(backend, element, block_rows):
    panel = make_panel(element, 2, 40, 9, block_rows=block_rows)
    assert sweeping_fault(backend.sweep(panel), panel) is None


def test_the_spot_check_finds_lost_feedback_and_wrong_errors(reference):
    panel = make_panel("int4", 2, 40, 9)
    for lost in ("shares", "carried"):
        careless = reference.sweep(replace(panel, **{lost: torch.zeros_like(getattr(panel, lost))}))
        assert sweeping_fault(careless, panel) == "wrong codes"
    values, errors = reference.sweep(panel)
    for wrong in (1.1 * errors, errors * torch.nan):
        assert sweeping_fault(Swept(values, wrong), panel) == "wrong rounding errors"


def test_a_panel_that_a_kernel_would_misread_is_refused():
    panel = make_panel("int4", 1, 8, 8)
    with pytest.raises(ValueError, match="carried must be contiguous"):
        replace(panel, carried=panel.carried.mT)
    with pytest.raises(ValueError, match=r"zeros must be torch.float32 \[1, 3, 8\]"):
        replace(panel, zeros=panel.zeros[:, :2])
    with pytest.raises(ValueError, match="at most 128 columns"):
        make_panel("int4", 1, PANEL + 1, 1)
