"""A sample of benchmarks/matrix_logits.py: vLLM's logits against the decoded weights'."""

import pytest
import torch
from support import tiny, trials
from support.commands import group

import mqtui
from mqtui.engine.evaluation.decoded import decoded_logits, expected_logits

pytestmark = pytest.mark.slow

SCALES = "model.layers.0.self_attn.{}_proj.weight_scale"


def swap_tensors(weights):
    key, value = SCALES.format("k"), SCALES.format("v")
    weights[key], weights[value] = weights[value], weights[key]


def swap_groups(weights):
    weights[SCALES.format("o")][:, [0, 1]] = weights[SCALES.format("o")][:, [1, 0]]


def drop_signs(weights):
    weights[SCALES.format("o")].abs_()


def test_the_exact_model_is_quantized_without_loss(exact_int4):
    tokens = torch.tensor([trials.TOKENS])
    source, output = (decoded_logits(mqtui.open_checkpoint(folder), tokens) for folder in exact_int4)
    assert torch.equal(source, output)
    assert (tiny.tensors(exact_int4[1])[SCALES.format("o")] < 0).any()


@pytest.mark.parametrize("gpu", [8.0, 9.0])
@pytest.mark.parametrize("damage", [None, swap_tensors, swap_groups, drop_signs])
def test_only_the_scales_as_written_give_the_sources_logits(vllm, exact_int4, tmp_path, damage, gpu):
    source, output = exact_int4
    if damage:
        damage(weights := tiny.tensors(output))
        output = tiny.rewrite(output, tmp_path, weights)
    with expected_logits(mqtui.open_checkpoint(source), trials.TOKENS) as expected:
        answer = vllm(gpu).compute(mqtui.open_checkpoint(output), expected)
    assert answer.status == ("loads wrong" if damage else "loads"), answer.reason


@pytest.mark.parametrize(
    ("name", "recipe", "gpu"),
    [
        ("llama", "fp8", 8.0),
        ("qwen3", "four schemes", 9.0),
        ("gemma3", "int4 and W8A8", 8.0),
        ("qwen3_moe", "int4", 9.0),
        ("mixtral", "fp8", 9.0),
        ("solar_open", "int4 and W8A8", 8.0),  # rounding changes an early token's experts
        ("deepseek_v3", "four schemes", 8.0),
        ("qwen3_5_text", "int4", 8.0),
        ("llama4_text", "int4", 8.0),
        ("llama4_text", "int4", 9.0),
    ],
)
def test_what_is_said_to_be_computed_has_the_right_logits(vllm, family, tmp_path, name, recipe, gpu):
    output = trials.write(family(name, uneven=True), trials.USUAL_RECIPES[recipe], tmp_path)
    verdict = mqtui.verify(output, values=False).verdicts["vllm"]
    assert (verdict.status, verdict.basis) == ("loads", "computed")
    answer = trials.compute_in_vllm(vllm(gpu), output, gpu)
    assert answer.status == "loads", answer.reason


@pytest.mark.parametrize(("gpu", "status"), [(8.0, "loads wrong"), (9.0, "refuses")])
def test_llama_4s_experts_fail_without_the_flag_of_the_printed_command(vllm, family, tmp_path, gpu, status):
    output = trials.write(family("llama4_text", uneven=True), [group("moe.routed", "W4A16")], tmp_path)
    with expected_logits(output, trials.TOKENS) as expected:
        assert vllm(gpu).compute(output, expected).status == status


@pytest.mark.parametrize(
    ("settings", "gpu", "status"),
    [
        (group("attention", "W4A16_ASYM"), 8.0, "loads wrong"),
        (
            group("attention", format="int8", activation_bits=16, strategy="channel", symmetric=False),
            9.0,
            "loads wrong",
        ),
        (group("moe.routed", "FP8_DYNAMIC"), 8.0, "refuses"),
        (group("moe.routed", "NVFP4A16"), 8.0, "loads wrong"),
        (group("moe.routed", "FP8_DYNAMIC"), 9.0, "loads"),
        (group("moe.routed", "W3A16"), 9.0, "refuses"),
        (group("moe.routed", "W4A16_ASYM", strategy="channel"), 9.0, "refuses"),
        (group("moe.routed", "FP8", dynamic=True), 9.0, "refuses"),
    ],
)
def test_llama_4_fares_as_said(vllm, family, tmp_path, settings, gpu, status):
    output = trials.write(family("llama4_text", uneven=True), [settings], tmp_path)
    said = mqtui.verify(output, values=False).verdicts["vllm"].gpus[gpu]
    assert trials.compute_in_vllm(vllm(gpu), output, gpu).status == said == status


def test_verify_finds_a_fault_that_only_computing_shows(vllm_python, cli, family, tmp_path):
    output = trials.write(family("llama4_text", uneven=True), [group("linear", "W4A16_ASYM")], tmp_path)
    outcome = cli("verify", output.name, "--with", vllm_python, "--compute", "--capability", "8.0", "--json")
    verdict = outcome.json["runtimes"]["vllm"]
    assert (outcome.code, verdict["verdict"], verdict["basis"]) == (1, "loads wrong", "computed")
    assert verdict["logit_error"] > 0.1
