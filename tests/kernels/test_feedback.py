import pytest
import torch

from mqtui_kernels.codec import GRIDS
from mqtui_kernels.cpu.feedback import round_panel
from mqtui_kernels.reference import round_to_grid


def shares(size, generator):
    """With the factor U of a random H⁻¹ = UᵀU."""
    x = torch.randn(4 * size, size, generator=generator) + torch.randn(4 * size, 1, generator=generator)
    upper = torch.linalg.cholesky((x.T @ x).inverse(), upper=True)
    return upper / upper.diagonal()[:, None]


@pytest.mark.parametrize("element", ["int3", "e2m1", "e4m3"])
def test_a_panel_is_rounded_as_gptq_rounds_it_under_the_kronecker_product(element):
    generator = torch.Generator().manual_seed(0)
    weight, across, down = torch.randn(5, 7, generator=generator), shares(5, generator), shares(7, generator)
    steps, zeros = torch.full((5, 7), 0.6), torch.full((5, 7), float(GRIDS[element].is_integer))
    found = round_panel(
        weight.clone(), steps, zeros, across.T.contiguous(), down.contiguous(), GRIDS[element]
    )

    flat, expected = weight.flatten(), []
    for index, spread in enumerate(torch.kron(across.contiguous(), down.contiguous())):
        expected.append(round_to_grid(flat[index] / 0.6 + zeros[0, 0], element))
        flat = flat - (flat[index] - (expected[-1] - zeros[0, 0]) * 0.6) * spread
    assert found.flatten().equal(torch.stack(expected))
