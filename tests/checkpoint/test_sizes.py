"""config.json against the tensors, and models beyond the plain decoder."""

import json

import pytest
import torch
import transformers
from support import outsiders, tiny
from support.commands import group, messages, plan, quantize
from support.families import TEXT

import mqtui

INT8 = group("linear", "W8A16", group_size=32)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "num_hidden_layers", 3),
        ("llama", "num_hidden_layers", 1),
        ("llama", "hidden_size", 512),
        ("llama", "vocab_size", 129),
        ("llama", "intermediate_size", 512),
        ("llama", "num_attention_heads", 8),
        ("llama", "num_key_value_heads", 4),
        ("gpt_neox", "hidden_size", 64),
        ("mixtral", "num_local_experts", 8),
        ("mixtral", "intermediate_size", 64),
    ],
)
def test_a_size_that_the_tensors_contradict_fails_verify_and_stops_a_plan(tmp_path, family, key, value):
    source = tiny.save(family, tmp_path)
    assert mqtui.verify(mqtui.open_checkpoint(source)).ok
    tiny.rewrite(source, source, **{key: value})
    assert f"{key} is {value}" in messages(mqtui.verify(mqtui.open_checkpoint(source)), "error")
    assert f"{key} is {value}" in messages(plan(source, INT8), "error")


def test_an_untied_head_must_be_stored(llama, tmp_path):
    weights = {name: tensor for name, tensor in tiny.tensors(llama).items() if name != "lm_head.weight"}
    assert "no lm_head is stored" in messages(plan(tiny.rewrite(llama, tmp_path, weights), INT8), "error")


def saved(folder, architecture, **settings):
    tiny.make(getattr(transformers, architecture), settings).bfloat16().save_pretrained(folder)
    return folder


MAMBA = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 1}
SPEECH = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
SPEECH |= {"conv_dim": [32], "conv_kernel": [10], "conv_stride": [5]}


@pytest.mark.parametrize(
    ("architecture", "settings", "leaves"),
    [
        ("MambaForCausalLM", MAMBA, {"in_proj", "out_proj"}),
        (
            "Mamba2ForCausalLM",
            MAMBA | {"num_heads": 8, "head_dim": 32, "n_groups": 1},
            {"in_proj", "out_proj"},
        ),
        (
            "Wav2Vec2ForCTC",
            SPEECH,
            {"q_proj", "k_proj", "v_proj", "out_proj", "intermediate_dense", "output_dense"},
        ),
        ("BertForSequenceClassification", TEXT, {"query", "key", "value", "dense"}),
    ],
)
def test_linear_takes_the_projections_of_every_kind_of_block(tmp_path, architecture, settings, leaves):
    planned = plan(saved(tmp_path, architecture, **settings), INT8)
    quantized = [entry.module for entry in planned.entries if entry.scheme]
    assert {module.name.rpartition(".")[2] for module in quantized} == leaves
    assert all(module.layer is not None for module in quantized)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "glm4_moe"])
def test_a_stacked_bank_splits_into_the_experts_that_transformers_saves(tmp_path, family):
    stacked = quantize(tiny.save(family, tmp_path / "stacked", stacked=True), tmp_path / "out", INT8)
    apart = tiny.tensors(tiny.save(family, tmp_path / "apart"))
    (gate,) = (
        name for name in apart if ".1." in name[:16] and name.endswith(("3.gate_proj.weight", "3.w1.weight"))
    )
    found = outsiders.decoded(stacked, "model.layers.1.mlp.experts.3.gate_proj")
    assert tiny.relative_error(found, apart[gate]) < 0.01


def test_the_plan_says_how_much_stays_dense_in_banks_that_it_cannot_split(llama, tmp_path):
    weights = tiny.tensors(llama) | {"model.layers.0.moe.w13.weight": torch.ones(8, 256, 128).bfloat16()}
    assert "stay unquantized: 524.3 kB" in messages(
        plan(tiny.rewrite(llama, tmp_path, weights), INT8), "warning"
    )


def test_mistrals_own_layout_is_refused_with_the_way_out(llama, tmp_path):
    (tiny.rewrite(llama, tmp_path) / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    (tmp_path / "config.json").unlink()
    (tmp_path / "params.json").write_text(json.dumps({"dim": 128}))
    assert "transformers release" in messages(plan(tmp_path, INT8), "error")


def test_untying_the_head_adds_bits_and_no_weights(tmp_path):
    source = tiny.save("llama", tmp_path, tie_word_embeddings=True)
    tied, untied = (plan(source, group(select, "W8A8")) for select in (["linear"], ["linear", "lm_head"]))
    assert untied.bits_per_weight / tied.bits_per_weight == pytest.approx(
        untied.tensor_bytes / tied.tensor_bytes
    )
