import pytest
import torch
from support.commands import execute, make_plan, quantize
from support.predictions import TOKENS, distance, ours, stock
from support.tiny import relative_error, save_narrow, tensors

from mqtui.events import Note, Progress

EMBEDDING = {"select": "embedding", "scheme": "W3A16", "group_size": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_narrow("llama", tmp_path_factory.mktemp("llama"))


def test_gradients_round_an_embedding_closer_to_the_original(llama, tmp_path):
    damage = {}
    for method in ("mse", "imatrix", "gptq"):
        events = execute(make_plan(llama, EMBEDDING | {"method": method}), tmp_path / method)
        assert not [event for event in events if isinstance(event, Note) and "observe" in event.message]
        damage[method] = distance(ours(tmp_path / method), stock(llama))
    assert damage["gptq"] < 0.95 * damage["imatrix"] and damage["imatrix"] < damage["mse"]


def test_a_tied_head_keeps_the_original_weights(llama, tmp_path):
    written = tensors(quantize(llama, tmp_path / "output", EMBEDDING | {"method": "guided"}))
    assert torch.equal(written["lm_head.weight"], tensors(llama)["model.embed_tokens.weight"].bfloat16())


@torch.no_grad()
def test_the_first_block_makes_up_for_the_embeddings_error(llama, tmp_path):
    """With 8 bits, the block's own rounding is far smaller than the embedding's."""
    (text := tmp_path / "tokens.jsonl").write_text(
        "".join(f'{{"input_ids": {row}}}\n' for row in TOKENS.tolist())
    )
    calibration = {"data": str(text), "samples": len(TOKENS), "sequence_length": TOKENS.shape[1]}
    first = {"select": "attention", "layers": "0", "method": "gptq", "scheme": "W8A16", "group_size": 32}
    output = quantize(
        llama, tmp_path / "output", EMBEDDING | {"method": "imatrix"}, first, calibration=calibration
    )
    original, quantized = stock(llama).model, ours(output).model

    def values(embedding_of, block_of):
        block = block_of.layers[0]
        return block.self_attn.v_proj(block.input_layernorm(embedding_of.embed_tokens(TOKENS)))

    with_own_block, with_original_block = (
        relative_error(values(quantized, block_of), values(original, original))
        for block_of in (quantized, original)
    )
    assert with_own_block < 0.95 * with_original_block


def test_one_backward_pass_serves_the_embedding_and_the_guides(llama, tmp_path):
    plan = make_plan(llama, EMBEDDING | {"select": ["embedding", "mlp"], "method": "guided"})
    steps = [event for event in execute(plan, tmp_path / "output") if isinstance(event, Progress)]
    assert [step.done for step in steps if step.label == "Measuring sensitivity"] == [1, 2, 6, 10, 14]
