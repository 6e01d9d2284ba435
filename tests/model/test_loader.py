import json
import os
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import tiny
from support.commands import INT4, quantize
from support.families import NARROW_FAMILIES
from support.predictions import TOKENS, distance, ours, stock
from support.tiny import save_narrow, tensors

from mqtui.errors import InputError, JobError

MOE_FAMILIES = ["mixtral", "granitemoe", "gpt_oss", "llama4_text", "qwen3_moe", "deepseek_v4"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_narrow("llama", tmp_path_factory.mktemp("llama"), torch.bfloat16)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", NARROW_FAMILIES)
def test_an_unquantized_model_gives_the_logits_of_stock_transformers(family, tmp_path):
    save_narrow(family, tmp_path)
    torch.testing.assert_close(
        tiny.logits(ours(tmp_path), TOKENS), tiny.logits(stock(tmp_path), TOKENS), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["llava", "qwen3_5", "mixtral"])
def test_renamed_towers_and_unsplit_banks_load(family, tmp_path):
    tiny.save(family, tmp_path, torch.float32, stacked=family == "mixtral")
    torch.testing.assert_close(tiny.logits(ours(tmp_path)), tiny.logits(tiny.load(tmp_path)))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_experts_of_mixed_widths_keep_the_models_function(family, tmp_path):
    source = save_narrow(family, tmp_path / "source")
    output = quantize(
        source,
        tmp_path / "output",
        {"select": "moe", "scheme": "W8A8"},
        {"select": "moe", "layers": "1", "scheme": "W8A16", "group_size": 32},
    )
    assert 1e-4 < distance(ours(output), stock(source)) < 0.03


def test_nvfp4_experts_keep_their_global_scale(tmp_path):
    source = save_narrow("qwen3_moe", tmp_path / "source")
    output = quantize(source, tmp_path / "output", {"select": "moe", "scheme": "NVFP4A16"})
    decoded = quantize(output, tmp_path / "decoded", {"select": "moe", "format": "bf16"})
    assert distance(ours(output), stock(decoded)) < 0.005
    assert distance(ours(output), stock(source)) < 0.2


@pytest.mark.parametrize("scheme", ["W8A8", "FP8", "FP8_DYNAMIC", "NVFP4", "MXFP8"])
def test_activations_are_quantized_as_in_stock_transformers(scheme, llama, tmp_path):
    output = quantize(llama, tmp_path / "output", {"select": "linear", "scheme": scheme})
    weights_only = ours(output)
    for module in weights_only.modules():
        module._forward_pre_hooks.clear()
    expected = stock(output)
    assert distance(ours(output), expected) < 0.2 * distance(weights_only, expected)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])  # these attend with SDPA, and eagerly
def test_an_fp8_cache_is_stock_transformers_own_with_the_queries_rounded_too(family, tmp_path, monkeypatch):
    source = save_narrow(family, tmp_path / "source", torch.bfloat16)
    # Our experts round in another order than stock's, which can reroute a token. So they add nothing here.
    silent = {name: own * (".experts.down_proj" not in name) for name, own in tensors(source).items()}
    save_file(silent, source / "model.safetensors")
    output = quantize(source, tmp_path / "output", kv_cache="fp8")
    found, reference = tiny.logits(ours(output), TOKENS), stock(output)
    unrounded = tiny.logits(reference, TOKENS)
    modeling = sys.modules[type(reference).__module__]
    rotate = modeling.apply_rotary_pos_emb

    def rotate_and_round(*args):
        queries, keys = rotate(*args)
        return queries.to(torch.float8_e4m3fn).to(queries.dtype), keys

    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", rotate_and_round)
    expected = tiny.logits(reference, TOKENS)
    assert tiny.relative_error(found, expected) < 0.5 * tiny.relative_error(unrounded, expected)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v4"])
def test_packed_weights_take_less_memory_and_generate_the_same(family, tmp_path):
    source = save_narrow(family, tmp_path / "source")
    output = quantize(source, tmp_path / "output", {"select": ["linear", "lm_head"], **INT4})
    packed, dense = ours(output, packed=True), ours(output)
    assert packed.num_parameters() < 0.4 * dense.num_parameters()
    assert torch.equal(tiny.logits(packed, TOKENS), tiny.logits(dense, TOKENS))
    answers = [model.generate(TOKENS[:1, :8], max_new_tokens=4, do_sample=False) for model in (packed, dense)]
    assert torch.equal(*answers)


def test_a_tied_head_shares_the_embeddings_memory(llama):
    model = ours(llama)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_missing_and_unexpected_weights_are_named_but_mtp_is_not(tmp_path):
    weights = tensors(save_narrow("llama", tmp_path))
    weights["mtp.fc.weight"] = torch.zeros(4, 4)
    save_file(weights, tmp_path / "model.safetensors")
    ours(tmp_path)
    weights["model.layers.1.mlp.side_proj.weight"] = weights.pop("model.layers.1.mlp.up_proj.weight")
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(JobError, match=r"lacks model.layers.1.mlp.up_proj.weight.*no place for .*side_proj"):
        ours(tmp_path)


def test_a_weight_of_the_wrong_shape_is_named(tmp_path):
    edit_config(save_narrow("llama", tmp_path), intermediate_size=128)
    with pytest.raises(JobError, match=r"gate_proj.weight .* is \[96, 64\].*\[128, 64\]"):
        ours(tmp_path)


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    source = save_narrow("llama", tmp_path / "source")
    expected = tiny.logits(stock(source), TOKENS)
    (source / "own.py").write_text(
        "import os\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "os.environ['OWN_CODE'] = 'ran'\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(source, model_type="own", architectures=["OwnForCausalLM"], auto_map=auto_map)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("OWN_CODE", "did not run")
    with pytest.raises(InputError, match="choose to trust it"):
        ours(source)
    assert os.environ["OWN_CODE"] == "did not run"
    torch.testing.assert_close(tiny.logits(ours(source, trust_remote_code=True), TOKENS), expected)


@pytest.mark.parametrize("family", ["llama", "mixtral", "llama4_text"])
def test_a_config_too_large_for_any_memory_is_held_against_the_tensors(family, tmp_path):
    source = tiny.rewrite(tiny.save(family, tmp_path / "tiny"), tmp_path / "huge", intermediate_size=2**42)
    with pytest.raises(JobError, match=r"config\.json calls for \[.*4398046511104"):
        ours(source)
