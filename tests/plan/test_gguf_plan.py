"""What a plan for GGUF decides, and what it refuses."""

import os

import pytest
import torch
from support import llama_cpp, published, tiny, twins
from support.commands import group, messages, plan

from mqtui.checkpoint.gguf.keys import model_keys
from mqtui.checkpoint.gguf.rotary import rotary_of
from mqtui.checkpoint.gguf.settings import Settings
from mqtui.containers.gguf.contents import contents_of
from mqtui.errors import InputError
from mqtui.plan.cost import cost_of
from mqtui.preset.files import build_preset, parse_preset, preset_text

Q4 = group("linear", "Q4_K")
EMBEDDING = "model.embed_tokens"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return llama_cpp.save("llama", tmp_path_factory.mktemp("wide"), tie_word_embeddings=True)


def gguf_plan(source, *groups, **keys):
    return plan(source, *groups, container="gguf", **keys)


def test_a_preset_takes_ggml_types_in_any_case_and_keeps_its_runtimes():
    preset = build_preset({"container": "GGUF", "group": [{"select": "mlp", "format": "iq4-xs"}]})
    assert (preset.groups[0].target().label, preset.runtimes) == ("IQ4_XS", ("llama.cpp",))
    for own in (preset, preset.model_copy(update={"runtimes": ("vllm",)}), preset.in_container("other")):
        assert parse_preset(preset_text(own)).runtimes == own.runtimes


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"scheme": "q4_k_m"}, 'Write "Q4_K"'),
        ({"scheme": "IQ2_XXS"}, "only reads"),
        ({"scheme": "Q4_K", "group_size": 32}, "Remove group_size"),
    ],
)
def test_a_group_refuses_what_ggml_types_lack(keys, advice):
    with pytest.raises(InputError, match=advice):
        build_preset({"container": "gguf", "group": [{"select": "mlp", **keys}]})


def test_a_setting_of_the_other_container_gets_its_equivalent(wide):
    assert 'scheme = "Q4_K"' in messages(gguf_plan(wide, group("linear", "W4A16")), "error")
    assert 'scheme = "Q8_0"' in messages(gguf_plan(wide, group("linear", "FP8")), "error")
    assert 'format = "int5"' in messages(plan(wide, group("linear", "Q5_K")), "error")
    assert "-ctk q8_0" in messages(gguf_plan(wide, Q4, kv_cache="fp8"), "error")


@pytest.mark.parametrize("selector", ["embedding", "lm_head"])
def test_either_name_decides_a_tied_pair(wide, selector):
    planned = gguf_plan(wide, group("embedding", "Q2_K"), Q4, group(selector, "Q6_K"))
    assert not planned.problems
    assert planned.tensors[f"{EMBEDDING}.weight"].dtype == planned.entry_of["lm_head"].label == "Q6_K"
    assert "lm_head.weight" not in planned.tensors
    assert planned.config["tie_word_embeddings"]


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_models_stored_head_is_dropped_only_if_it_is_a_copy(wide, tmp_path, is_copy):
    weights = tiny.tensors(wide)
    weights["lm_head.weight"] = weights[f"{EMBEDDING}.weight"] * (1 if is_copy else 2)
    planned = gguf_plan(tiny.rewrite(wide, tmp_path / "source", weights), Q4)
    assert ("lm_head.weight" in planned.tensors) != is_copy


def test_a_width_gets_the_nearest_type_that_divides_it(tmp_path):
    source = llama_cpp.save("llama", tmp_path, torch.float32, hidden_size=96, intermediate_size=80)
    planned = gguf_plan(source, Q4)
    dtypes = {name.split(".")[-2]: tensor.dtype for name, tensor in planned.tensors.items()}
    assert [dtypes[leaf] for leaf in ("up_proj", "down_proj", "lm_head", "norm")] == [
        "IQ4_NL",
        "BF16",
        "BF16",
        "F32",
    ]
    assert not messages(planned, "error")
    assert "does not divide the width 96" in messages(planned, "note")
    assert "does not divide the width 80" in messages(planned, "note")


def test_experts_share_a_type_and_routers_have_no_choice(tmp_path):
    source = llama_cpp.save("mixtral", tmp_path)
    planned = gguf_plan(source, group("*", "Q4_K"))
    assert not messages(planned, "error")
    assert planned.tensors["model.layers.0.block_sparse_moe.gate.weight"].dtype == "F32"
    mixed = gguf_plan(source, Q4, group("*.experts.1.w2", "Q6_K"))
    assert "all the experts of a projection one type" in messages(mixed, "error")
    assert mixed.size_bytes


def test_a_multimodal_source_gives_its_text_model(tmp_path):
    source = llama_cpp.save("qwen3_5", tmp_path / "source")
    weights = tiny.tensors(source) | {"mtp.fc.weight": torch.zeros(256, 512)}
    planned = gguf_plan(tiny.rewrite(source, tmp_path / "drafting", weights), Q4, group("vision", "Q8_0"))
    assert not messages(planned, "error")
    assert "Only the text model" in messages(planned, "note") and "mtp.fc" in messages(planned, "note")
    assert not [name for name in planned.tensors if "visual" in name or "mtp" in name]


def test_a_window_that_llama_cpp_ignores_bounds_the_context(wide, tmp_path):
    planned = gguf_plan(tiny.rewrite(wide, tmp_path / "source", model_type="mistral", sliding_window=64), Q4)
    assert "a context of 64 tokens" in messages(planned, "note")
    assert b"llama.context_length\4\0\0\0" + (64).to_bytes(4, "little") in planned.shards[0].header


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "olmo"}, "olmo"),
        ({"model_type": "granitemoe"}, "granitemoe"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, "mamba"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 4}, "num_local_experts"),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob"),
        ({"model_type": "qwen3"}, "q_norm"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "beta_fast": 16}}, "beta_fast"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_parameters": "yarn"}, "rope_parameters"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_what_the_file_cannot_express_is_refused_by_name(wide, tmp_path, changes, named):
    planned = gguf_plan(tiny.rewrite(wide, tmp_path / "source", **changes), Q4)
    assert named in messages(planned, "error")
    assert planned.size_bytes


def test_a_tensor_without_a_place_is_refused(wide, tmp_path):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    assert not gguf_plan(tiny.rewrite(wide, tmp_path / "stale", tiny.tensors(wide) | stale), Q4).problems
    extra = tiny.tensors(wide) | {"model.layers.0.self_attn.sinks": torch.ones(4)}
    assert "self_attn.sinks" in messages(
        gguf_plan(tiny.rewrite(wide, tmp_path / "extra", extra), Q4), "error"
    )


def test_an_embedding_model_is_refused(wide, tmp_path):
    (tiny.rewrite(wide, tmp_path) / "modules.json").write_text("[]")
    assert "pooling" in messages(gguf_plan(tmp_path, Q4), "error")


@pytest.mark.parametrize("name", published.CONFIGS)
def test_a_published_config_means_what_it_does_to_transformers_and_llama_cpp_loads_it(name, tmp_path):
    as_read = Settings(published.write_twin(tmp_path, published.CONFIGS[name]))
    planned = gguf_plan(tmp_path, Q4)
    planned.require_sound()
    contents = contents_of(planned.checkpoint)
    assert (contents.keys, contents.tables) == (model_keys(as_read), rotary_of(as_read).tables)
    if llama_cpp.FOLDER:  # this program checks every key and tensor, and builds the graph, but reads no data
        (shard,) = planned.shards
        (file := tmp_path / shard.file).write_bytes(shard.header)
        os.truncate(file, shard.size_bytes)
        assert "Host" in llama_cpp.run(
            "llama-fit-params", "-m", file, "-c", 512, "-t", 1, "--fit-print", "on"
        )


def test_gemma_is_tied_though_its_config_does_not_say_so(tmp_path):
    config = published.CONFIGS["Gemma 3 1B"] | {"vocab_size": 128}
    published.write_twin(tmp_path, config, stores_head=True)
    assert "lm_head.weight" not in gguf_plan(tmp_path, Q4).tensors


def test_a_70b_model_is_one_file_so_that_ollama_can_import_it(tmp_path):
    tiny.save_tokenizer(twins.write_decoder(tmp_path, twins.LLAMA_70B))
    (shard,) = gguf_plan(tmp_path, group("linear", "Q8_0")).shards
    assert shard.size_bytes > 70e9


def test_a_linked_template_from_outside_the_folder_is_not_embedded(wide, tmp_path):
    (tmp_path / "private.txt").write_text("a secret")
    source = tiny.rewrite(wide, tmp_path / "source")
    (source / "chat_template.jinja").symlink_to(tmp_path / "private.txt")
    planned = gguf_plan(source, Q4)
    assert "chat_template.jinja" in messages(planned, "error")
    assert b"a secret" not in planned.shards[0].header


def test_iq4_is_expected_to_take_longer(tmp_path):
    tiny.save_tokenizer(twins.write_decoder(tmp_path, twins.LLAMA_8B))
    plans = (gguf_plan(tmp_path, group("linear", own)) for own in ("Q4_K", "IQ4_NL"))
    usual, slow = (cost_of(own, smoke=False).elapsed_s for own in plans)
    assert slow > 1.2 * usual
