"""Each family as GGUF: llama.cpp must compute what transformers computes from the source."""

import copy

import pytest
import torch
import transformers
from support import llama_cpp, tiny
from support.commands import group, quantize
from support.llama_cpp import needs_llama_cpp

from mqtui.checkpoint.gguf.families import FAMILIES
from mqtui.checkpoint.gguf.keys import config_from, model_keys
from mqtui.checkpoint.gguf.rotary import rotary_of
from mqtui.checkpoint.gguf.settings import Settings

ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}
LONG = {"long_factor": [1 + at / 2 for at in range(24)], "short_factor": [1 + at / 9 for at in range(24)]}
MULTIPLIERS = {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
GEMMA = {
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
VALUE_HEADS = {"linear_num_value_heads": 8, "head_dim": 64}
SECTIONS = {
    "rope_type": "default",
    "rope_theta": 500.0,
    "mrope_section": [3, 3, 2],
    "partial_rotary_factor": 0.25,
}
HYBRID = {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["attention"] * 2}

CASES = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "tie_word_embeddings": True}),
    "llama, biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "mistral 3": ("mistral3", {"head_dim": 128, "rope_parameters": YARN | {"attention_factor": 1.5}}),
    "ministral 3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
    ),
    "mixtral": ("mixtral", {}),
    "mixtral, stacked": ("mixtral", {"stacked": True, "num_local_experts": 12}),
    "granite": ("granite", MULTIPLIERS),
    "granite 4": ("granitemoehybrid", MULTIPLIERS | HYBRID | {"shared_intermediate_size": 512}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3 moe": ("qwen3_moe", {"norm_topk_prob": True, "moe_intermediate_size": 256}),
    "qwen3.5": ("qwen3_5", VALUE_HEADS | {"rope_parameters": SECTIONS}),
    "qwen3.5 moe": ("qwen3_5_moe_text", VALUE_HEADS | {"stacked": True}),
    "gemma 3": ("gemma3", GEMMA | {"rope_parameters": GEMMA_ROPE}),
    "gemma 3 text": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0}),
    "phi-3": (
        "phi3",
        ORIGINAL | {"rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **LONG}},
    ),
}


@pytest.fixture(autouse=True)
def tasks_that_cut_through_heads(small_tasks, monkeypatch):
    monkeypatch.setattr("mqtui.engine.tasks.TASK_BYTES", 90_000)
    monkeypatch.setattr("mqtui.engine.tasks.BATCH_BYTES", 2_000_000)


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_the_logits_of_the_source_and_of_the_decoded_weights(case, tmp_path):
    family, settings = CASES[case]
    source = llama_cpp.save(family, tmp_path / "source", torch.float32, **settings)
    kept = group(["linear", "embedding", "lm_head", "re:.*"], format="keep")
    ids, found = llama_cpp.logits(quantize(source, tmp_path / "kept", kept, container="gguf"))
    assert ids.numel() > 40
    original = tiny.logits(tiny.load(source), ids)
    assert tiny.relative_error(found, original) < 1e-3

    rounded = group(["linear", "embedding", "lm_head"], "Q6_K")
    output = quantize(source, tmp_path / "output", rounded, container="gguf")
    ids, found = llama_cpp.logits(output)
    decoded = tiny.logits(llama_cpp.decoded(output, tmp_path / "decoded"), ids)
    assert llama_cpp.typical_error(found, decoded) < 0.04  # llama.cpp may round activations to 8 bits
    assert llama_cpp.typical_error(found, original) < 0.2


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_a_silent_config_has_the_defaults_of_transformers(family):
    ours = Settings({"model_type": family.model_type})
    theirs = Settings(transformers.CONFIG_MAPPING[family.model_type]().to_dict())
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    same = [*family.required, "rms_norm_eps", "max_position_embeddings", "sliding_window"]
    same += [*sizes, "head_dim", "num_key_value_heads"] if family.architecture == "gemma3" else []
    same = [name for name in same if name != "sliding_window" or not family.architecture.startswith("qwen")]
    assert {name: ours.get(name) for name in same} == {name: theirs.get(name) for name in same}
    ours["head_dim"] = theirs["head_dim"]  # a wrong size shows in the tensors' shapes
    assert family.architecture == "mistral3" or rotary_of(ours) == rotary_of(theirs)


@pytest.mark.parametrize("case", CASES)
def test_the_keys_give_back_a_config_with_the_same_keys(case):
    family, overrides = CASES[case]
    settings = Settings(llama_cpp.config(family, **overrides).to_dict())
    keys, tables = model_keys(settings), rotary_of(settings).tables
    shapes = dict.fromkeys(tables, ()) | {"token_embd.weight": (128, 256)}
    config = config_from(keys | {"general.architecture": settings.family.architecture}, shapes, tables.get)
    again = Settings(transformers.AutoConfig.for_model(**config).to_dict())
    if case == "llama 3":  # its table comes back as LongRoPE's two
        assert list(rotary_of(again).tables.values()) == [*tables.values()] * 2
    else:
        for key in keys.keys() - {"mistral3.rope.scaling.yarn_log_multiplier"}:
            assert model_keys(again)[key] == pytest.approx(keys[key]), key
        assert rotary_of(again).tables == tables


@pytest.mark.parametrize(
    "old",
    [
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3},
        {
            "model_type": "qwen2",
            "rope_theta": 1e6,
            "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL},
        },
        {
            "model_type": "gemma3_text",
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {
            "model_type": "phi3",
            "partial_rotary_factor": 0.5,
            "rope_scaling": {"type": "longrope", **LONG},
            **ORIGINAL,
        },
    ],
    ids=lambda old: old["model_type"],
)
def test_an_older_config_gives_the_keys_of_its_present_form(old):
    old = {"hidden_size": 3072, "intermediate_size": 512, "vocab_size": 50000} | old
    present = transformers.AutoConfig.for_model(**copy.deepcopy(old)).to_dict()
    assert "rope_scaling" not in present
    assert model_keys(Settings(old)) == model_keys(Settings(present))
    assert rotary_of(Settings(old)) == rotary_of(Settings(present))
