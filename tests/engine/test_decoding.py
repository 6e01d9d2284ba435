"""`bf16` gives back a model that stock transformers loads, whatever quantizing packed or split."""

import re

import pytest
import torch
from support import tiny, zoo
from support.commands import execute, group, make_plan, quantize
from transformers.conversion_mapping import get_checkpoint_conversion_mapping as conversion_rules

import mqtui
from mqtui.checkpoint.families import INTERLEAVED, stacking_of
from mqtui.preset.files import load_preset
from mqtui.verification.checks import verify

INT8 = group(["linear", "embedding"], "W8A16", group_size=32, method="rtn")


def decoded(folder, output):
    plan = mqtui.resolve(mqtui.open_checkpoint(folder), load_preset("bf16"))
    assert plan.verdicts["transformers"].status == "loads"
    assert {plan.entry_of[name].label for name in plan.checkpoint.selectable} == {"BF16"}
    execute(plan, output)
    return output


@pytest.mark.parametrize(
    ("family", "stacked"),
    [
        ("granitemoe", False),
        ("gpt_oss", False),
        ("llama4_text", False),
        ("mixtral", True),
        ("qwen3_moe", False),
    ],
)
def test_a_decoded_model_has_its_sources_tensors_and_logits(tmp_path, family, stacked):
    source = tiny.save(family, tmp_path / "source", stacked=stacked)
    output = decoded(quantize(source, tmp_path / "int8", INT8), tmp_path / "bf16")
    before, after = tiny.tensors(source), tiny.tensors(output)
    assert before.keys() == after.keys() and "quantization_config" not in tiny.config(output)
    assert all(torch.allclose(after[name], before[name], atol=0.002) for name in before)
    assert tiny.relative_error(tiny.logits(tiny.load(output)), tiny.logits(tiny.load(source))) < 0.05


def test_unquantized_experts_that_were_left_split_are_reported_and_stacked(tmp_path):
    source = tiny.save("granitemoe", tmp_path / "source")
    packed = mqtui.open_checkpoint(quantize(source, tmp_path / "int8", INT8 | {"select": "moe.routed"}))
    plain = {name: own for name, own in tiny.tensors(source).items() if "put_linear" not in name}
    split = {
        f"{name}.weight": torch.ones(own.shape).bfloat16()
        for name, own in packed.modules.items()
        if own.scheme
    }
    folder = tiny.rewrite(source, tmp_path / "split", plain | split)
    assert verify(mqtui.open_checkpoint(folder)).verdicts["transformers"].status == "loads wrong"
    tiny.load(decoded(folder, tmp_path / "bf16"))


def test_a_head_that_quantizing_untied_is_loaded_after_decoding(tmp_path):
    source = tiny.save("llama", tmp_path / "source", tie_word_embeddings=True)
    output = decoded(quantize(source, tmp_path / "int8", INT8), tmp_path / "bf16")
    assert tiny.tensors(output)["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert tiny.relative_error(tiny.logits(tiny.load(output)), tiny.logits(tiny.load(source))) < 0.05


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_vl_moe"])
def test_experts_are_stacked_as_each_family_has_them(tmp_path, family):
    experts = {"num_experts": 4, "enable_moe_block": True, "moe_intermediate_size": 64}
    source = zoo.save(family, tmp_path / "source", overrides=experts)
    packed = quantize(source, tmp_path / "int8", INT8 | {"select": "moe.routed"})
    output = decoded(packed, tmp_path / "bf16")
    assert tiny.relative_error(tiny.logits(tiny.load(output)), tiny.logits(tiny.load(source))) < 0.05


def test_transformers_stacks_the_experts_of_exactly_the_families_that_are_left_split():
    for family in INTERLEAVED:
        rules = [rule for name in (family, f"{family}_text") for rule in conversion_rules(name) or ()]
        patterns = [pattern for rule in rules for pattern in rule.source_patterns]
        reads_split = any(re.search(r"experts\W+(d\W+)?gate_proj", pattern) for pattern in patterns)
        assert reads_split == (stacking_of(family) is None), family


@pytest.mark.parametrize("tied", [True, False])
def test_quantizing_an_fp32_model_halves_its_embedding_unless_that_is_excluded(tmp_path, tied):
    saved = tiny.save("llama", tmp_path / "saved", torch.float32, tie_word_embeddings=tied)
    source, int8 = tiny.rewrite(saved, tmp_path / "source", dtype=None), INT8 | {"select": "linear"}
    output = quantize(source, tmp_path / "int8", int8)
    halved = {name for name, tensor in tiny.tensors(output).items() if tensor.dtype == torch.bfloat16}
    assert halved == {"model.embed_tokens.weight", *["lm_head.weight"] * (not tied)}
    model = tiny.load(output)
    assert model.dtype == torch.float32
    assert tiny.relative_error(tiny.logits(model), tiny.logits(tiny.load(source))) < 0.02
    kept = make_plan(source, int8, exclude=["embedding"])
    assert kept.tensors["model.embed_tokens.weight"].dtype == "F32"
