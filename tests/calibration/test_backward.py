import pytest
import torch
from model.families import open_reader, save_model, stock

from mqtui.engine.calibration import backward
from mqtui.engine.calibration.blocks import Blocks
from mqtui.engine.hardware.memory import Memory
from mqtui.engine.model.streamed import StreamedModel
from mqtui.events import discard

NAME = "model.layers.0.self_attn.v_proj"


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("free_bytes", [0, 2**40], ids=["a trip a batch", "one trip"])
def test_block_by_block_gives_the_gradient_of_the_whole_model(family, free_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(backward, "memory_of", lambda _: Memory(free_bytes, 2**40))
    folder, tokens = save_model(family, tmp_path), torch.arange(4, 52).view(4, 12)
    reader, found = open_reader(folder), []
    streamed = StreamedModel(reader.checkpoint, reader, "cpu")
    blocks = Blocks(streamed)
    blocks.load_stem()
    observers = {streamed.linears()[NAME]: lambda x, gradient: found.append(gradient.T @ x)}
    loaded = []

    def after_block():
        loaded.append([not next(module.parameters()).is_meta for module in blocks.modules].index(True))

    at_input = backward.backpropagate(blocks, list(tokens.split(2)), observers, 0, discard, after_block)
    assert loaded == [2, 1, 0] * (1 if free_bytes else 2)

    model = stock(folder).requires_grad_()
    (embedded := model.get_input_embeddings()(tokens)).retain_grad()
    logits = model(inputs_embeds=embedded).logits.flatten(0, 1)
    draws = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(0))
    drawn = (logits.softmax(-1).cumsum(-1) < draws).sum(-1)
    torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    torch.testing.assert_close(sum(found), model.get_submodule(NAME).weight.grad, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(torch.cat(at_input), embedded.grad, rtol=1e-3, atol=1e-3)
