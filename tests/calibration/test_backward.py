import pytest
import torch
from support.predictions import open_reader, stock
from support.tiny import save_narrow

from mqtui.engine.calibration import backward
from mqtui.engine.model.blocks import text_batches
from mqtui.engine.model.runner import Runner
from mqtui.events import discard
from mqtui.plan import workload

NAME = "model.layers.0.self_attn.v_proj"


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("disk_bytes", [0, 2**40], ids=["inputs computed again", "inputs on disk"])
def test_block_by_block_gives_the_gradient_of_the_whole_model(family, disk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "_MOST_CHECKPOINT_DISK_BYTES", disk_bytes)
    monkeypatch.setattr(workload, "CHECKPOINTS_IN_MEMORY", 2)
    monkeypatch.setattr("mqtui.engine.model.runner.logit_positions", lambda *_: 7)
    folder, tokens = save_narrow(family, tmp_path, num_hidden_layers=4), torch.arange(4, 52).view(4, 12)
    reader, found = open_reader(folder), []
    runner = Runner.for_steps(reader)
    runner.load_stem()
    observers = {runner.weights.linears()[NAME]: lambda x, gradient: found.append(gradient.T @ x)}
    loaded = []

    def after_block(_):
        loaded.append([not next(module.parameters()).is_meta for module in runner.text_path].index(True))

    at_input = backward.backpropagate(
        runner, text_batches(tokens, 2), observers, 0, tmp_path / "work", discard, after_block
    )
    assert loaded == [4, 3, 2, 1, 0]

    model = stock(folder).requires_grad_()
    (embedded := model.get_input_embeddings()(tokens)).retain_grad()
    logits = model(inputs_embeds=embedded).logits.flatten(0, 1)
    draws = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(0))
    drawn = (logits.softmax(-1).cumsum(-1) < draws).sum(-1)
    torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    torch.testing.assert_close(sum(found), model.get_submodule(NAME).weight.grad, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(torch.cat(at_input), embedded.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("depth", "forward_steps"), [(1, 1), (8, 8), (32, 50), (80, 146), (200, 467)])
def test_a_deep_model_keeps_few_inputs_and_runs_as_few_blocks_again_as_it_can(depth, forward_steps):
    """Griewank and Walther's least count for n steps, s slots and r runs of each is r·n − C(s + r, s + 1)."""
    kept, reversed_blocks, schedule = {0}, [], workload.backward_schedule(depth, state_bytes=10**10)
    for run in schedule:
        assert run.start in kept
        if run:
            kept.add(run.stop)
        else:
            kept.remove(run.start)
            reversed_blocks.append(run.start)
        assert len(kept - {0}) <= 14
    assert reversed_blocks == list(range(depth, -1, -1))
    assert sum(map(len, schedule)) == forward_steps
