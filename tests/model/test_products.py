import pytest
import torch
from support.predictions import TOKENS, ours
from support.tiny import save_narrow
from torch.utils._python_dispatch import TorchDispatchMode

from mqtui.engine.calibration.hessian import HessianSum
from mqtui.engine.model import decoding, products

CPU = torch.device("cpu")


class Recorder(TorchDispatchMode):
    """Notes the dtype of every product that reaches torch's kernels."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.startswith(("mm.", "addmm.", "bmm.", "_scaled_dot", "convolution")):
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
    model = ours(save_narrow("llama", tmp_path, dtype))
    expected = logits_and_gradient(model)
    with Recorder() as recorder, products.fast_products(CPU, dtype):
        found = logits_and_gradient(model)
    assert recorder.dtypes == {torch.float32}
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == dtype
        assert (one - other).float().norm() < 0.03 * other.float().norm()


@pytest.mark.parametrize(("slow", "tolerance"), [(set(), 2**-8), ({torch.bfloat16}, 1e-5)])
def test_the_hessian_is_the_inputs_product_on_either_kind_of_cpu(slow, tolerance, monkeypatch):
    monkeypatch.setattr(products, "slow_dtypes", lambda: slow)
    x, sums = (
        torch.randn(400, 600, generator=torch.Generator().manual_seed(0)).bfloat16(),
        HessianSum(600, CPU),
    )
    for batch in x.split(150):
        sums.add(batch)
    found, expected = sums.total()[0].fill_diagonal_(0), (x.float().T @ x.float()).fill_diagonal_(0)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
@torch.no_grad()
def test_quick_decoding_gives_the_logits_of_stock_attention(family, tmp_path):
    model = ours(save_narrow(family, tmp_path, sliding_window=8))
    settings = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(TOKENS[:, :5], **settings).logits
    with decoding.packing_queries():
        torch.testing.assert_close(
            model.generate(TOKENS[:, :5], **settings).logits, expected, atol=1e-4, rtol=0
        )


def test_a_patch_embedding_is_widened_both_ways(monkeypatch):
    monkeypatch.setattr(products, "slow_dtypes", lambda: {torch.bfloat16})
    layer = torch.nn.Conv2d(3, 4, 8, 8).requires_grad_(False).bfloat16()
    pixels = torch.ones(1, 3, 16, 16, dtype=torch.bfloat16, requires_grad=True)
    with Recorder() as recorder, products.fast_products(CPU, torch.bfloat16):
        layer(pixels).sum().backward()
    assert recorder.dtypes == {torch.float32}
    assert pixels.grad[0, :, :8, :8].equal(layer.weight.float().sum(0).bfloat16())
