"""A sample of benchmarks/serving.py: the predictions against vLLM's own loader and cache planner."""

import pytest
from support import tiny
from support.commands import group, plan, quantize
from support.serving_cases import CONTEXT, Case

import mqtui
from mqtui.preset.model import Serve
from mqtui.runtimes.loader_probe import Headers
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.cache import plan_cache
from mqtui.runtimes.verdicts import judge_stored
from mqtui.verification.installed import planned_headers

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "case",
    [
        Case("llama", "uneven", "int4", 2),
        Case("gemma4_text", "deep", "fp8", 2),
        Case("llama4", "even", "bf16", 1),
        Case("deepseek_v3", "even", "int4", 2),
        Case("qwen3_next", "deep", "fp8-cache", 2),
        Case("nemotron_h", "even", "fp8", 2),
    ],
    ids=str,
)
def test_memory_is_as_vllm_reckons_it(vllm, tmp_path, case):
    headers, serving, verdict = case.predict(case.source(tmp_path))
    answer = vllm(9.0).ask(headers, ranks=case.ranks, context=CONTEXT)
    assert answer.status == verdict.status == "loads"
    assert serving.weights_bytes == pytest.approx(answer.weight_bytes, rel=0.01)
    assert serving.kv_bytes == answer.kv_bytes


@pytest.mark.parametrize(
    ("name", "scheme", "gpu", "ranks"), [("gpt_neox", "W8A8", "H100", 2), ("gemma2", "W4A16", "T4", 1)]
)
def test_memory_follows_what_vllm_makes_of_the_config(vllm, tmp_path, name, scheme, gpu, ranks):
    """It believes a stray count of key-value heads, and runs Gemma in FP32 on Turing."""
    source = tiny.save(name, tmp_path, tie_word_embeddings=name == "gemma2")
    planned = plan(source, group("attention", scheme), serve={"gpu": gpu, "gpus": ranks, "context": 512})
    answer = vllm(planned.serving.gpu.capability).ask(planned_headers(planned), ranks=ranks, context=512)
    assert planned.serving.weights_bytes == pytest.approx(answer.weight_bytes, rel=0.01)
    assert planned.serving.kv_bytes == answer.kv_bytes


def test_latent_attention_disregards_a_declared_fp8_cache(vllm, family, tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    output = quantize(family("deepseek_v3").name, tmp_path / "out", group("mlp", "W8A8"))
    declared = tiny.config(output)["quantization_config"] | {"kv_cache_scheme": cache}
    stored = mqtui.open_checkpoint(tiny.rewrite(output, tmp_path / "declared", quantization_config=declared))
    serving, _ = judge_stored(stored, Serve(gpu="H100", context=512))
    assert serving.kv_bytes == vllm(9.0).ask(Headers.stored(stored), context=512).kv_bytes


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32"])
def test_a_latent_cache_in_fp8_is_as_vllm_reckons_it(vllm, family, name):
    answer = vllm(9.0).ask(Headers.stored(family(name)), context=CONTEXT, kv_cache="fp8")
    cache = plan_cache(architecture(family(name)).mixers, 1, value_bytes=1)
    assert cache.sequence_bytes(CONTEXT, 2048) == answer.kv_bytes


@pytest.mark.parametrize(
    "case",
    [
        Case("qwen3_moe", "uneven", "int4-g128", 2),
        Case("llama", "even", "fp8-block", 2),
        Case("nemotron_h", "even", "int4", 2),
        Case("llama", "even", "bf16", 3),
    ],
    ids=str,
)
def test_a_split_that_vllm_refuses_is_foreseen(vllm, tmp_path, case):
    headers, _, verdict = case.predict(case.source(tmp_path))
    assert vllm(9.0).ask(headers, ranks=case.ranks).status == verdict.status == "refuses"
