import pytest
import torch
from support.predictions import TOKENS, open_reader
from support.tiny import save_narrow

from mqtui.engine.calibration.observe import observing
from mqtui.engine.model import step
from mqtui.engine.model.blocks import hidden_in
from mqtui.engine.model.runner import Runner


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen3_5_text", "deepseek_v4"])
@torch.no_grad()
def test_a_block_run_in_fp32_leaves_everything_in_the_models_dtype(family, tmp_path, monkeypatch):
    reader, results = open_reader(save_narrow(family, tmp_path, torch.bfloat16)), []
    runner = Runner.for_steps(reader)
    runner.load_all()
    before = {name: tensor.dtype for name, tensor in runner.model.state_dict().items()}
    name, linear = next(item for item in runner.weights.linears().items() if ".layers.0." in item[0])
    received = []
    linear.register_forward_pre_hook(lambda _, args: received.append(args[0].dtype))
    for slow in (set(), {torch.bfloat16}):
        monkeypatch.setattr(step, "slow_dtypes", lambda slow=slow: slow)
        with observing({name: linear}, keep=[name]) as seen:
            ((output, _),) = runner.step(0, [{"input_ids": TOKENS}], None).outputs()
        results.append(hidden_in(output))
        assert results[-1].dtype == seen[name].batches[0].dtype == torch.bfloat16
    assert received == [torch.bfloat16, torch.float32]
    assert {name: tensor.dtype for name, tensor in runner.model.state_dict().items()} == before
    narrow, wide = (result.float() for result in results)
    assert ((wide - narrow).norm(dim=-1) / narrow.norm(dim=-1)).median() < 0.03


@pytest.mark.parametrize(
    ("family", "settings", "gains"),
    [
        ("llama", {}, {"o_proj": 1, "down_proj": 1}),
        ("granitemoe", {"residual_multiplier": 0.22}, {"o_proj": 0.22}),
        ("qwen3_5_text", {}, {"out_proj": 1, "down_proj": 1}),
        ("gemma2", {}, {}),  # a norm stands between each part and the stream
        ("olmo2", {}, {}),
        ("cohere", {}, {}),  # attention and the MLP are added at once
    ],
)
@torch.no_grad()
def test_the_layers_that_add_to_the_residual_stream_are_found(family, settings, gains, tmp_path):
    reader = open_reader(save_narrow(family, tmp_path, torch.bfloat16, **settings))
    runner = Runner.for_steps(reader)
    runner.load_all()
    leaves = {linear: name.rpartition(".")[2] for name, linear in runner.weights.linears().items()}
    projections = runner.step(0, [{"input_ids": TOKENS}], None).output_projections
    found = {leaves[layer]: own.residual.gain for layer, own in projections.items() if own.residual}
    assert found == pytest.approx(gains, rel=0.01)
