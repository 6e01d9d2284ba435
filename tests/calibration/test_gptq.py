from types import SimpleNamespace

import pytest
import torch

from mqtui.engine.calibration.hessian import HessianSum
from mqtui.engine.calibration.observe import observing
from mqtui.engine.calibration.output_hessians import OutputHessians
from mqtui.engine.hardware.ranks import ALONE
from mqtui.engine.methods import gptq, guided
from mqtui.engine.methods.cholesky import factor
from mqtui.engine.methods.output_hessian import OutputHessian
from mqtui.engine.methods.solver import CrossTerm, Layer, Siblings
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
    steps, zeros = gptq.scales_of_rows(start, CODEC, len(weight))
    columns, *grid = (matrix.T.contiguous()[None] for matrix in (weight, steps, zeros))
    gptq.round_columns(columns, *grid, factor([hessian.clone()]), CODEC, ReferenceBackend())
    values = columns[0].T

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
    sound, singular = factor([torch.eye(32), hessian.clone()])
    assert singular.solve(torch.eye(32)).isfinite().all()
    torch.testing.assert_close(sound.solve(torch.eye(32)), torch.eye(32) / 1.01)


def test_a_hessian_beyond_repair_is_an_error():
    with pytest.raises(JobError, match="not finite"):
        factor([torch.full((4, 4), torch.nan)])


@pytest.mark.parametrize("rows", [8, 48])
def test_compensation_undoes_half_a_distortion_of_the_inputs(rows):
    torch.manual_seed(0)
    weight, original = torch.randn(rows, 32), correlated(500, 32)
    now = original @ (torch.eye(32) + 0.02 * torch.randn(32, 32))
    (factored,) = factor([now.T @ now])
    shift = gptq.correction_for(CrossTerm((original - now).T @ now), factored)
    fitted = gptq.LayerProblem(
        Layer(None, weight, MatrixScales()), factored, factored.diagonal, shift
    ).target()
    half_way = (original + now) / 2 @ weight.T
    assert (now @ fitted.T - half_way).norm() < 0.1 * (now @ weight.T - half_way).norm()


def test_a_factor_gives_the_inverse_that_the_paper_works_with():
    torch.manual_seed(0)
    x = correlated(500, 40)
    (factored,), hessian = factor([x.T @ x]), x.T @ x
    dampened = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(40))[factored.order][:, factored.order]
    upper = torch.linalg.cholesky(dampened.double().inverse(), upper=True).float()
    torch.testing.assert_close(factored.triangle.inverse(), (upper / upper.diagonal()[:, None]).T)
    torch.testing.assert_close(factored.pivots, upper.diagonal() ** -2, rtol=1e-4, atol=0)


@pytest.mark.parametrize("token_weights", [None, torch.linspace(0.5, 1.5, 300)])
def test_a_layers_outputs_give_the_same_cross_term_as_its_inputs(token_weights):
    torch.manual_seed(0)
    layer, original = torch.nn.Linear(48, 16).requires_grad_(False), correlated(300, 48)

    now, cross_terms = original + 0.1 * torch.randn(300, 48), []
    for option in ("keep", "keep_outputs"):
        with observing({"layer": layer}, **{option: ["layer"]}) as seen:
            for batch in original.split(200):
                layer(batch)
        hessian = HessianSum(48, layer.weight.device, seen["layer"], token_weights)
        for batch in now.split(200):
            hessian.add(batch, layer.weight)
        cross_terms.append(hessian.total()[1].matrix)
    weighed = now if token_weights is None else now * token_weights[:, None]
    torch.testing.assert_close(cross_terms[0], (original - now).T @ weighed, atol=1e-3, rtol=0)
    torch.testing.assert_close(cross_terms[1], layer.weight @ cross_terms[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "codec", [CODEC, Codec("int3", "bf16", 32, symmetric=False), Codec("e2m1", "e4m3", 16)], ids=repr
)
def test_experts_solved_together_get_the_codes_they_get_alone(codec):
    torch.manual_seed(0)
    panels = []

    class Counting(ReferenceBackend):
        def round_panel(self, panel):
            panels.append(len(panel.weights))
            return super().round_panel(panel)

    quantizer, experts = Quantizer(Counting(), codec, 2, per_tensor=False), []
    for heights in [(4, 4), (4, 4), (5,), (8,)]:
        x = correlated(400, 160) * torch.rand(160)
        modules = [Layer(quantizer, torch.randn(rows, 160), MatrixScales()) for rows in heights]
        experts.append(Siblings(modules, x.T @ x, None))
    copies = [expert._replace(hessian=expert.hessian.clone()) for expert in experts]
    together = iter(gptq.quantize(copies))
    assert panels == [3, 3, 1, 1]
    for expert in experts:
        for module in expert.layers:
            (alone,) = gptq.quantize([Siblings([module], expert.hessian.clone())])
            assert next(together).codes.equal(alone.codes)


@pytest.mark.parametrize("is_guided", [False, True])
@pytest.mark.parametrize(
    "codec", [Codec("int3", "bf16", 32, symmetric=False), Codec("e4m3", "fp32", 32, block_rows=8)], ids=repr
)
def test_a_weight_too_large_to_solve_at_once_gets_the_same_codes_in_parts(codec, is_guided, monkeypatch):
    torch.manual_seed(0)
    x, weight, cross_term = (
        correlated(400, 64),
        torch.randn(70, 64),
        CrossTerm(torch.randn(70, 64), in_output_space=True),
    )
    outputs, heights = OutputHessian.empty(70, 12, weight.device), []
    outputs.add(correlated(400, 70))

    class Measuring(ReferenceBackend):
        def round_panel(self, panel):
            heights.append(panel.weights.shape[2])
            return super().round_panel(panel)

    def solved():
        sets = [
            Siblings(
                [Layer(Quantizer(Measuring(), codec, 2, False), weight, MatrixScales(), outputs)],
                x.T @ x,
                cross_term,
            )
        ]
        (quantized,) = guided.quantize(sets) if is_guided else gptq.quantize(sets)
        return ReferenceBackend().decode(quantized, codec, 64, torch.float32)

    whole = solved()
    monkeypatch.setattr(gptq, "SOLVED_WEIGHTS", 24 * 64)
    assert solved().equal(whole)
    assert (heights[0], max(heights[1:])) == (70, 24)


def test_output_hessians_are_dampened_by_the_tokens_of_all_the_ranks(tmp_path):
    """Two ranks with the same 10,000 tokens must round as one rank that has them twice."""
    torch.manual_seed(0)
    x, gradient, layer = correlated(400, 64), correlated(10_000, 48), torch.nn.Linear(64, 48)
    twins = SimpleNamespace(count=2, gather=lambda value: [value] * 2, sum=lambda tensor: 2 * tensor)
    codes = []
    for ranks, repeats in ((twins, 1), (ALONE, 2)):
        summed, kept = OutputHessian.empty(48, 48, x.device), OutputHessians([{"o": layer}], tmp_path, ranks)
        for _ in range(repeats):
            summed.add(gradient)
        kept._save(0, {"o": summed})
        quantizer = Quantizer(ReferenceBackend(), CODEC, 2, False)
        own = Layer(quantizer, layer.weight.detach(), MatrixScales(), kept.of_block(0)["o"])
        codes.append(guided.quantize([Siblings([own], x.T @ x)])[0].codes)
    assert codes[0].equal(codes[1])
