import pytest
import torch

from mqtui.engine.calibration.observe import observing
from mqtui.engine.quantize import gptq
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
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
    steps, zeros = gptq.grid_of(start, CODEC, len(weight))
    (values,) = gptq.round_columns(
        weight[None], steps[None], zeros[None], [gptq.factor(hessian)], CODEC, ReferenceBackend()
    )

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
    assert gptq.factor(hessian).solve(torch.eye(32)).isfinite().all()


def test_a_hessian_beyond_repair_is_an_error():
    with pytest.raises(JobError, match="not finite"):
        gptq.factor(torch.full((4, 4), torch.nan))


@pytest.mark.parametrize("rows", [8, 48])
def test_compensation_undoes_half_a_distortion_of_the_inputs(rows):
    torch.manual_seed(0)
    weight, original = torch.randn(rows, 32), correlated(500, 32)
    now = original @ (torch.eye(32) + 0.02 * torch.randn(32, 32))
    fitted = gptq.compensate(weight, (original - now).T @ now, gptq.factor(now.T @ now))
    half_way = (original + now) / 2 @ weight.T
    assert (now @ fitted.T - half_way).norm() < 0.1 * (now @ weight.T - half_way).norm()


def test_a_factor_gives_the_inverse_that_the_paper_works_with():
    torch.manual_seed(0)
    x = correlated(500, 40)
    factored = gptq.factor(hessian := x.T @ x)
    dampened = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(40))[factored.order][:, factored.order]
    upper = torch.linalg.cholesky(dampened.double().inverse(), upper=True).float()
    torch.testing.assert_close(factored.shares(), (upper / upper.diagonal()[:, None]).T)
    torch.testing.assert_close(
        factored.unexplained[factored.order], upper.diagonal() ** -2, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("token_weights", [None, torch.linspace(0.5, 1.5, 300)])
def test_a_layers_outputs_give_the_same_drift_as_its_inputs(token_weights):
    torch.manual_seed(0)
    layer, original = torch.nn.Linear(48, 16).requires_grad_(False), correlated(300, 48)

    def seen(x, **options):
        with observing({"layer": layer}, **options) as found:
            for batch in x.split(200):
                layer(batch)
        return found["layer"]

    now = seen(original + 0.1 * torch.randn(300, 48), keep=["layer"])
    (_, whole), (_, applied) = (
        now.products(layer.weight.device, seen(original, **{option: ["layer"]}), layer.weight, token_weights)
        for option in ("keep", "keep_outputs")
    )
    torch.testing.assert_close(applied.products, layer.weight @ whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "codec", [CODEC, Codec("int3", "bf16", 32, symmetric=False), Codec("e2m1", "e4m3", 16)], ids=repr
)
def test_experts_solved_together_get_the_codes_they_get_alone(codec):
    torch.manual_seed(0)
    sweeps = []

    class Counting(ReferenceBackend):
        def sweep(self, panel):
            sweeps.append(len(panel.weights))
            return super().sweep(panel)

    quantizer, experts = Quantizer(Counting(), codec, 2, per_tensor=False), []
    for heights in [(4, 4), (4, 4), (5,), (8,)]:
        x = correlated(400, 160) * torch.rand(160)
        modules = [(quantizer, torch.randn(rows, 160), MatrixScales()) for rows in heights]
        experts.append(gptq.Siblings(modules, x.T @ x, None))
    together = gptq.quantize_together(experts)
    assert sweeps == [3, 3, 1, 1]
    for expert, results in zip(experts, together, strict=True):
        for module, found in zip(expert.modules, results, strict=True):
            (alone,) = gptq.quantize([module], expert.hessian, None)
            assert found.quantized.codes.equal(alone.quantized.codes)
            error = quantizer.decode(found.quantized, 160) - module[1]
            assert found.squared_error == pytest.approx(float(error.square().sum()), rel=1e-4)
