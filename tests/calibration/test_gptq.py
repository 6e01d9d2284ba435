import pytest
import torch

from mqtui.engine.quantize import gptq
from mqtui.errors import JobError
from mqtui_kernels.codec import Codec
from mqtui_kernels.reference import ReferenceBackend

CODEC = Codec("int4", "fp32", 32)


def correlated(tokens, columns):
    return torch.randn(tokens, columns) @ (torch.eye(columns) + 0.1 * torch.randn(columns, columns))


def test_panels_give_the_codes_of_the_papers_column_by_column_update():
    torch.manual_seed(0)
    weight, x = torch.randn(8, 352), correlated(2000, 352)
    hessian = x.T @ x
    start = ReferenceBackend().encode(weight, CODEC).quantized
    (values,) = gptq.round_columns([weight], [start], CODEC, gptq.factor(hessian))

    inverse = torch.linalg.inv(hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(352))
    rest, expected = weight.double(), torch.empty_like(weight)
    for column in hessian.diagonal().argsort(descending=True):
        step = start.scale[:, column // 32]
        expected[:, column] = (rest[:, column] / step).round().clamp(-8, 7)
        pivot = inverse[column] / inverse[column, column]
        rest = rest - torch.outer(rest[:, column] - expected[:, column] * step, pivot)
        inverse = inverse - torch.outer(inverse[:, column], pivot)
    assert torch.equal(values, expected)


@pytest.mark.parametrize(
    "hessian",
    [torch.zeros(32, 32), torch.ones(32, 32), torch.ones(32, 32) - 0.3 * torch.eye(32)],
    ids=["no input", "rank one", "indefinite"],
)
def test_dampening_recovers_from_a_singular_hessian(hessian):
    assert gptq.factor(hessian).upper.isfinite().all()


def test_a_hessian_beyond_repair_is_an_error():
    with pytest.raises(JobError, match="not finite"):
        gptq.factor(torch.full((4, 4), torch.nan))


def test_compensation_undoes_a_distortion_of_the_inputs():
    torch.manual_seed(0)
    weight, original = torch.randn(8, 32), correlated(500, 32)
    now = original @ (torch.eye(32) + 0.02 * torch.randn(32, 32))
    fitted = gptq.compensate(weight, (original - now).T @ now, gptq.factor(now.T @ now))
    wanted = original @ weight.T
    assert (now @ fitted.T - wanted).norm() < 0.1 * (now @ weight.T - wanted).norm()
