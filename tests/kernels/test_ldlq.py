"""GPTQ's column loop: the kernels against the reference, and the spot check against broken results."""

from dataclasses import replace

import pytest
import torch

from mqtui_kernels.codec import GRIDS
from mqtui_kernels.elements import round_to_grid
from mqtui_kernels.ldlq import PANEL, TWO_SIDED_PANEL, Panel, RoundedPanel
from mqtui_kernels.spot_check import rounding_fault


def make_panel(element, count, width, height, exact=False, block_rows=None):
    """With `exact`, all are short binary fractions whose sums round nowhere, and ties are frequent."""
    generator, grid = torch.Generator().manual_seed(0), GRIDS[element]
    weights, accumulated = torch.randn(2, count, width, height, generator=generator) * grid.half_range / 2
    input_factor = torch.randn(count, width, width, generator=generator) / width**0.5
    powers, signs, zeros = torch.randint(-1, 2, (3, count, 3, height), generator=generator).float()
    scales = 2**powers * (signs + 0.5).sign()
    if exact:
        weights, accumulated, input_factor = (
            (tensor * 8).round() / 8 for tensor in (weights, accumulated, input_factor)
        )
    else:
        scales *= 1 + torch.rand(scales.shape, generator=generator)
    groups = torch.randint(3, (count, width), generator=generator)
    down = None
    if block_rows:
        down = torch.randn(count, height, block_rows, generator=generator) / block_rows**0.5 / 2
        down = (down * 8).round() / 8 if exact else down
    return Panel(
        element, weights, accumulated / 4, input_factor, groups, scales, zeros * grid.is_integer, down
    )


@pytest.mark.parametrize(
    ("element", "shape"),
    [
        ("int4", (1, PANEL, 16)),
        ("int4", (3, 5, 83)),
        ("e2m1", (2, 20, 7)),
        ("e4m3", (1, 9, 17)),
        ("iq4", (1, 9, 17)),
    ],
)
def test_kernels_give_the_references_values_and_errors(compiled, reference, element, shape):
    panel = make_panel(element, *shape, exact=True)
    for found, expected in zip(compiled.round_panel(panel), reference.round_panel(panel), strict=True):
        assert found.cpu().equal(expected)


@pytest.mark.parametrize(
    ("element", "shape", "block_rows"),
    [
        ("int4", (1, TWO_SIDED_PANEL, 20), 20),
        ("int3", (2, 5, 83), 37),
        ("e2m1", (1, 20, 7), 9),
        ("iq4", (1, 9, 7), 4),
    ],
)
def test_two_sided_kernels_give_the_references_values_and_errors(
    compiled, reference, element, shape, block_rows
):
    panel = make_panel(element, *shape, exact=True, block_rows=block_rows)
    for found, expected in zip(compiled.round_panel(panel), reference.round_panel(panel), strict=True):
        assert found.cpu().equal(expected)


@pytest.mark.parametrize("element", ["int3", "e2m1", "e4m3"])
def test_a_two_sided_panel_is_rounded_as_gptq_rounds_it_under_the_kronecker_product(reference, element):
    panel = make_panel(element, 1, 5, 7, block_rows=7)
    panel = replace(panel, accumulated=torch.zeros_like(panel.accumulated))
    across, down = (
        input_factor[0].tril(-1) + torch.eye(len(input_factor[0]))
        for input_factor in (panel.input_factor, panel.output_factor)
    )
    scales, zeros = (panel.of_columns(grid).flatten() for grid in (panel.scales, panel.zeros))

    flat, expected = panel.weights.flatten(), []
    for index, spread in enumerate(torch.kron(across, down).inverse().T):
        expected.append(round_to_grid(flat[index] / scales[index] + zeros[index], element))
        flat = flat - (flat[index] - (expected[-1] - zeros[index]) * scales[index]) * spread
    assert reference.round_panel(panel).values.flatten().equal(torch.stack(expected))


def test_the_spot_check_finds_a_kernel_that_passes_no_errors_between_rows(reference):
    panel = make_panel("int4", 2, 40, 30, block_rows=16)
    assert (
        rounding_fault(reference.round_panel(replace(panel, output_factor=None)), panel)
        == "wrong rounding errors"
    )


@pytest.mark.parametrize(("element", "block_rows"), [("int4", None), ("e4m3", None), ("int4", 5)])
def test_the_spot_check_passes_a_sound_back_end(backend, element, block_rows):
    panel = make_panel(element, 2, 40, 9, block_rows=block_rows)
    assert rounding_fault(backend.round_panel(panel), panel) is None


def test_the_spot_check_finds_lost_feedback_and_wrong_errors(reference):
    panel = make_panel("int4", 2, 40, 9)
    for lost in ("input_factor", "accumulated"):
        careless = reference.round_panel(replace(panel, **{lost: torch.zeros_like(getattr(panel, lost))}))
        assert rounding_fault(careless, panel) == "wrong codes"
    values, errors = reference.round_panel(panel)
    for wrong in (1.1 * errors, errors * torch.nan):
        assert rounding_fault(RoundedPanel(values, wrong), panel) == "wrong rounding errors"


def test_a_panel_that_a_kernel_would_misread_is_refused():
    panel = make_panel("int4", 1, 8, 8)
    with pytest.raises(ValueError, match="accumulated must be contiguous"):
        replace(panel, accumulated=panel.accumulated.mT)
    with pytest.raises(ValueError, match=r"zeros must be torch.float32 \[1, 3, 8\]"):
        replace(panel, zeros=panel.zeros[:, :2])
    with pytest.raises(ValueError, match="at most 128 columns"):
        make_panel("int4", 1, PANEL + 1, 1)
