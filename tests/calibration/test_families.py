"""Models beyond the plain decoder: each block meets the inputs that stock transformers gives it."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import zoo
from support.commands import INT4, execute, make_plan
from support.families import NARROW
from support.predictions import TOKENS
from support.tiny import byte_tokenizer, make, relative_error, tensors

from mqtui.engine.calibration.state import PassState
from mqtui.errors import InputError

SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}
SHARING |= {"vocab_size_per_layer_input": 256, "layer_types": ["sliding_attention", "full_attention"] * 2}
SPEECH = {"d_model": 64, "max_source_positions": 8, "num_key_value_heads": 4, "decoder_attention_heads": 4}
MODELS = {
    "Gemma4ForCausalLM": SHARING | {"global_head_dim": 32},
    "Gemma3nForCausalLM": SHARING | {"laurel_rank": 32, "activation_sparsity_pattern": [0.0] * 4},
    "MambaForCausalLM": {},
    "Mamba2ForCausalLM": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "LlamaForSequenceClassification": {"pad_token_id": 0},
    "Qwen3Model": {},
    "BertForMaskedLM": {"tie_word_embeddings": True},
    "DistilBertForSequenceClassification": {"hidden_dim": 96},
    "MPNetModel": {"pad_token_id": 1},
}
SKIPPING = {"MllamaForCausalLM": {"num_hidden_layers": 3, "cross_attention_layers": [1], "bos_token_id": 1}}
UNCALIBRATED = {
    "WhisperForConditionalGeneration": SPEECH,
    "T5ForConditionalGeneration": {"d_ff": 96, "num_decoder_layers": 1},
    "ViTModel": {"image_size": 32},
}
LAST_PROJECTIONS = r"re:.*\.\d+\..*(down_proj|out_proj|output\.dense|lin2|fc2|wo)$"


def save(name, folder, **overrides):
    settings = NARROW | (MODELS | SKIPPING | UNCALIBRATED)[name] | overrides
    model = make(getattr(transformers, name), settings)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.fixture
def known_tokens(tmp_path):
    path = tmp_path / "tokens.jsonl"
    path.write_text("".join(f'{{"input_ids": {row}}}\n' for row in TOKENS.tolist()))
    return {"data": str(path), "samples": len(TOKENS), "sequence_length": TOKENS.shape[1]}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_static_scales_are_those_of_stock_transformers(name, known_tokens, tmp_path, monkeypatch):
    model, write = save(name, tmp_path / "source"), PassState.save
    plan = make_plan(
        tmp_path / "source", {"select": LAST_PROJECTIONS, "scheme": "FP8"}, calibration=known_tokens
    )

    def save_and_halve(state, path):
        """As when memory runs out, and through the file that a resumed job reads."""
        write(state.halved(), path)
        vars(state).update(vars(PassState.load(path)))

    monkeypatch.setattr(PassState, "save", save_and_halve)
    execute(plan, tmp_path / "out")
    found = {
        key: float(scale) for key, scale in tensors(tmp_path / "out").items() if key.endswith("input_scale")
    }
    expected = {}
    for key in found:
        model.get_submodule(key.removesuffix(".input_scale")).register_forward_pre_hook(
            lambda _, args, key=key: expected.update({key: float(args[0].abs().max()) / 448})
        )
    model(TOKENS)
    assert len(found) >= 2 and found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["Gemma4ForCausalLM", "BertForMaskedLM"])
@torch.no_grad()
def test_gptq_with_awq_beats_plain_rounding(name, known_tokens, tmp_path):
    model, errors = save(name, tmp_path / "source"), []
    for label, keys in (("calibrated", {"method": "gptq", "transform": "awq"}), ("plain", {"method": "rtn"})):
        group = {"select": ["attention", "mlp"], **INT4, **keys}
        execute(make_plan(tmp_path / "source", group, calibration=known_tokens), tmp_path / label)
        errors.append(
            relative_error(type(model).from_pretrained(tmp_path / label)(TOKENS)[0], model(TOKENS)[0])
        )
    assert errors[0] < 0.9 * errors[1]


def test_a_block_that_text_skips_is_reported_and_passed_over(known_tokens, tmp_path):
    save("MllamaForCausalLM", tmp_path / "source", pad_token_id=0, head_dim=16)
    group = {"select": "linear", "method": "gptq", "transform": "awq", **INT4}
    events = execute(make_plan(tmp_path / "source", group, calibration=known_tokens), tmp_path / "out")
    (idle,) = (
        event.message for event in events if event.kind == "note" and "No calibration" in event.message
    )
    assert "layers.1." in idle and "layers.2." not in idle


def refusal(tmp_path, **table):
    plan, events = (
        make_plan(tmp_path / "source", {"select": "linear", "method": "imatrix", **INT4}, **table),
        [],
    )
    with pytest.raises(InputError) as raised:
        execute(plan, tmp_path / "out", events.append)
    assert not list(tmp_path.glob("out*")) and not [event for event in events if event.kind == "progress"]
    return raised.value


@pytest.mark.parametrize("name", UNCALIBRATED)
def test_a_model_without_one_text_path_is_refused_before_the_work(name, known_tokens, tmp_path):
    save(name, tmp_path / "source")
    assert refusal(tmp_path, calibration=known_tokens).code == "cannot-calibrate"


@pytest.mark.parametrize("name", ["LlamaForSequenceClassification", "Qwen3Model", "BertForMaskedLM"])
def test_a_model_that_writes_no_text_is_calibrated_on_the_builtin_text(name, tmp_path):
    save(name, tmp_path / "source")
    events = execute(
        make_plan(tmp_path / "source", {"select": "linear", "method": "imatrix", **INT4}), tmp_path / "out"
    )
    assert sum(event.kind == "note" and "built-in text" in event.message for event in events) == 1
    assert 'data = "builtin"' in (tmp_path / "out/mqtui.toml").read_text()


@pytest.mark.auto
@pytest.mark.parametrize(
    ("family", "method"), [("idefics3", "guided"), ("electra", "guided"), ("blip", "mse")]
)
def test_auto_runs_models_with_unusual_surroundings_of_their_blocks(family, method, known_tokens, tmp_path):
    """Idefics3 asks an inner model for its device, and ELECTRA has layers before its head."""
    source = zoo.save(family, tmp_path / "source")
    plan = make_plan(source, {"select": "linear", "method": "auto", **INT4}, calibration=known_tokens)
    execute(plan, tmp_path / "out")
    assert f'method = "{method}"' in (tmp_path / "out/mqtui.toml").read_text()


def test_cache_scales_for_shared_keys_are_refused_before_the_work(known_tokens, tmp_path):
    save("Gemma4ForCausalLM", tmp_path / "source")
    weights = tensors(tmp_path / "source")
    unused = {
        "model.layers.2.self_attn.k_proj.weight": weights["model.layers.0.self_attn.k_proj.weight"].clone()
    }
    save_file(weights | unused, tmp_path / "source/model.safetensors")
    assert "Remove kv_cache" in str(refusal(tmp_path, calibration=known_tokens, kv_cache="fp8"))


@pytest.mark.parametrize("name", MODELS)
def test_gptq_runs_a_bfloat16_models_blocks_in_fp32(name, known_tokens, tmp_path, monkeypatch):
    save(name, tmp_path / "source").bfloat16().save_pretrained(tmp_path / "source")
    group = {"select": LAST_PROJECTIONS, "scheme": "FP8", "method": "gptq"}
    scales = []
    for slow in (set(), {torch.bfloat16}):
        monkeypatch.setattr("mqtui.engine.model.step.slow_dtypes", lambda slow=slow: slow)
        output = tmp_path / f"out-{len(slow)}"
        execute(make_plan(tmp_path / "source", group, calibration=known_tokens), output)
        scales.append([float(scale) for key, scale in tensors(output).items() if key.endswith("input_scale")])
    assert scales[0] and scales[1] == pytest.approx(scales[0], rel=0.1)
