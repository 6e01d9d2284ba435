import pytest
import torch
from model.families import TOKENS, ours, save_model
from torch.utils._python_dispatch import TorchDispatchMode

from mqtui.engine.calibration import observe
from mqtui.engine.model import products

CPU = torch.device("cpu")


class Recorder(TorchDispatchMode):
    """Notes the dtype of every product that reaches torch's kernels."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.startswith(("mm.", "addmm.", "bmm.", "_scaled_dot")):
            self.dtypes.add(args[1].dtype)
        return operation(*args, **kwargs or {})


def logits_and_gradient(model):
    with torch.enable_grad():
        embedded = model.get_input_embeddings()(TOKENS).requires_grad_()
        logits = model(inputs_embeds=embedded).logits
        logits.float().square().sum().backward()
    return logits.detach(), embedded.grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_widened_products_keep_a_models_results_and_dtype(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "slow_dtypes", lambda: {dtype})
    model = ours(save_model("llama", tmp_path, dtype))
    expected = logits_and_gradient(model)
    with Recorder() as recorder, products.fast_products(CPU, dtype):
        found = logits_and_gradient(model)
    assert recorder.dtypes == {torch.float32}
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == dtype
        assert (one - other).float().norm() < 0.03 * other.float().norm()


@pytest.mark.parametrize("slow", [set(), {torch.bfloat16}])
def test_the_hessian_is_the_inputs_product_on_either_kind_of_cpu(slow, monkeypatch):
    monkeypatch.setattr(observe, "slow_dtypes", lambda: slow)
    x = torch.randn(400, 50, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = x.double().T @ x.double()
    expected.diagonal().mul_(1 + 0.25 * 50 / 400)
    torch.testing.assert_close(observe.hessian(list(x.split(150)), CPU).double(), expected, atol=0.01, rtol=0)
