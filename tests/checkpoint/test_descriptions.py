"""Every key of a quantization description is understood, or the source is refused by name."""

import json
from functools import partial

import pytest
from support import foreign, tiny
from support.commands import group, messages, plan, quantize

import mqtui

DECODE = group("*", format="bf16")
INT4 = partial(foreign.compressed, bits=4, symmetric=True)
OWN = foreign.compressed_config()


def with_weights(**arguments):
    (first,) = OWN["config_groups"].values()
    return OWN | {"config_groups": {"group_0": first | {"weights": first["weights"] | arguments}}}


def with_transform(*locations):
    steps = [{"targets": ["re:.*down_proj$"], "location": location} for location in locations]
    return OWN | {"transform_config": {"config_groups": {"R4": {"type": "hadamard", "apply": steps}}}}


CACHE_ALONE = {"targets": ["LlamaAttention"], "input_activations": {"num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("encode", "description", "named"),
    [
        (INT4, OWN | {"rescale": 2}, "rescale = 2"),
        (INT4, OWN | {"format": "marlin-24"}, "marlin-24"),
        (INT4, OWN | {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
        (INT4, OWN | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored sparse"),
        (INT4, with_weights(sub_block_structure=[1, 8]), "group_0.weights.sub_block_structure"),
        (INT4, with_weights(type="codebook"), "codebook"),
        (INT4, with_weights(type="float", num_bits=6), "group_0.weights"),
        (INT4, with_transform("input", "weight_input"), "R4"),
        (foreign.gptq, foreign.GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (foreign.gptq, foreign.GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (foreign.gptq, foreign.GPTQ | {"rotation": "hadamard"}, "rotation"),
        (foreign.gptq, foreign.GPTQ | {"quant_method": "hqq"}, "hqq"),
        (foreign.awq, foreign.AWQ | {"version": "GEMV"}, "GEMV"),
        (foreign.fp8_blocks, foreign.FP8 | {"fmt": "e5m2"}, "e5m2"),
        (foreign.nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_what_is_not_understood_is_named_by_plan_and_by_verify(llama, tmp_path, encode, description, named):
    source, _ = foreign.save(llama, tmp_path, encode, description)
    assert named in messages(plan(source, DECODE), "error")
    verification = mqtui.verify(mqtui.open_checkpoint(source))
    assert named in messages(verification, "error") + messages(verification, "warning")


def test_a_group_of_activations_alone_is_not_dropped_in_silence(llama, tmp_path):
    description = OWN | {"config_groups": OWN["config_groups"] | {"cache": CACHE_ALONE}}
    source, _ = foreign.save(llama, tmp_path, INT4, description)
    assert "cache quantizes activations alone" in messages(plan(source, group("mlp", "W8A16")), "error")
    plan(source, DECODE).require_sound()


def test_keys_that_are_switched_off_or_only_record_the_run_are_accepted(llama, tmp_path):
    extras = {"is_marlin_format": False, "adapter": None, "damp_percent": 0.1, "pack_dtype": "int32"}
    assert not plan(
        foreign.save(llama, tmp_path, foreign.gptq, foreign.GPTQ | extras)[0], DECODE
    ).checkpoint.declared.problems


def test_a_transform_that_is_fused_into_the_weights_is_carried(llama, tmp_path):
    description = with_transform("weight_input", "weight_output")
    planned = plan(foreign.save(llama, tmp_path, INT4, description)[0], group("mlp", "W8A16"))
    planned.require_sound()
    assert planned.quantization_config["transform_config"] == description["transform_config"]


def test_dense_sparsity_is_dropped_with_a_note(llama, tmp_path):
    description = OWN | {"sparsity_config": {"format": "dense", "targets": ["Linear"]}}
    planned = plan(foreign.save(llama, tmp_path, INT4, description)[0], group("mlp", "W8A16"))
    assert "sparsity_config is dropped" in messages(planned, "note")
    assert "sparsity_config" not in planned.quantization_config


def test_a_description_is_found_and_removed_however_deep_it_lies(llama, tmp_path):
    source, _ = foreign.save(llama, tmp_path / "source", foreign.awq, None)
    nested = {"text_config": {"quantization_config": foreign.AWQ}}
    source = tiny.rewrite(source, source, thinker_config=nested, talker_config=nested)
    assert mqtui.open_checkpoint(source).declared.method == "awq"
    assert "quantization_config" not in json.dumps(tiny.config(quantize(source, tmp_path / "out", DECODE)))


def test_descriptions_that_disagree_are_refused(llama, tmp_path):
    source, _ = foreign.save(llama, tmp_path, foreign.gptq, foreign.GPTQ)
    other = {"quantization_config": foreign.GPTQ | {"checkpoint_format": "gptq_v2"}}
    assert "llm_config.quantization_config" in messages(
        plan(tiny.rewrite(source, source, llm_config=other), DECODE), "error"
    )


@pytest.mark.parametrize("change", [{"quantization_status": "frozen"}, {"format": "dense"}], ids=str)
def test_verify_holds_the_status_against_the_tensors(llama, tmp_path, change):
    verification = mqtui.verify(mqtui.open_checkpoint(foreign.save(llama, tmp_path, INT4, OWN | change)[0]))
    assert not verification.ok
    assert "status-contradicts-tensors" in {problem.code for problem in verification.problems}
