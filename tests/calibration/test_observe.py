import pytest
import torch

from mqtui.engine.calibration.hessian import HessianSum
from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.methods.cholesky import factor
from mqtui.engine.methods.gptq import correction_for


@pytest.mark.parametrize("sink_norm", [1, 1000])
def test_a_layer_restores_what_the_stream_lost_whatever_its_sinks_lost(sink_norm):
    """Every token's stream is a tenth off. Only the ordinary tokens' loss follows from the layer's input."""
    torch.manual_seed(0)
    weight, fault = torch.randn(2, 32, 32) / 32**0.5
    x, stream = torch.randn(2, 4096, 32)
    lost, is_sink = 0.1 * x @ fault.T, torch.arange(4096) % 256 == 0
    stream[is_sink] = sink_norm * stream[0]
    lost[is_sink] = 0.1 * sink_norm * torch.randn(32)

    original = LayerInput(
        ["o"], outputs=[x @ weight.T], residuals=[stream], residual_norms=[stream.norm(dim=1)]
    )
    sums = HessianSum(32, x.device, original)
    sums.add(x, weight, stream - lost)
    hessian, cross_term = sums.total()
    moved = 0.5 * correction_for(cross_term, *factor([hessian])).matrix

    left = (lost - x @ moved.T)[~is_sink]
    assert left.norm() < 0.6 * lost[~is_sink].norm()
