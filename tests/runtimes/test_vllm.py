"""A sample of the matrix, in vLLM's own loader. benchmarks/matrix.py has the whole cross product."""

import random
from dataclasses import replace
from itertools import product

import psutil
import pytest
from support import foreign, tiny, trials
from support.commands import group, quantize

import mqtui
from mqtui.checkpoint.headers import TensorInfo
from mqtui.runtimes.loader_probe import Headers
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.verification.installed import USUAL_GPUS, planned_headers

COMMON = ["llama", "qwen3", "mixtral", "qwen3_next", "deepseek_v3", "granitemoe", "llava"]
RENAMED = ["falcon_h1", "nemotron_h", "whisper", "bert", "gemma4_text", "minicpm3"]

pytestmark = pytest.mark.slow


def on_one_gpu_each(rows, columns):
    """Every pair, with the GPUs taking turns along both the rows and the columns."""
    pairs = product(enumerate(rows), enumerate(columns))
    return [(row, column, USUAL_GPUS[(i + j) % len(USUAL_GPUS)]) for (i, row), (j, column) in pairs]


def planned(checkpoint, select, scheme, **settings):
    return trials.plan(checkpoint, [group(select, scheme, **settings)])


def test_the_table_is_of_the_pinned_version(vllm):
    assert vllm(9.0).version == EVIDENCE.version()


@pytest.mark.parametrize(
    ("name", "scheme", "gpu"), on_one_gpu_each(COMMON + RENAMED, ["W4A16", "FP8_DYNAMIC"])
)
def test_what_is_written_loads(vllm, family, tmp_path, name, scheme, gpu):
    output = mqtui.open_checkpoint(quantize(family(name).name, tmp_path / "out", group("linear", scheme)))
    assert mqtui.verify(output, values=False).verdicts["vllm"].status == "loads"
    answer = vllm(gpu).ask(Headers.stored(output))
    assert answer.status == "loads", answer.reason


@pytest.mark.parametrize(
    ("select", "scheme", "gpu"),
    on_one_gpu_each(
        ["attention", "moe.routed", "lm_head", "model.embed_tokens"], trials.NAMED_SCHEMES.values()
    ),
)
def test_each_kind_of_module_fares_as_said_in_each_scheme(vllm, family, select, scheme, gpu):
    plan = planned(family("qwen3_moe"), select, scheme)
    found, said = vllm(gpu).ask(planned_headers(plan)).status, plan.verdicts["vllm"].gpus[gpu]
    if (select, scheme, gpu) == ("moe.routed", "MXFP4A16", 10.0):  # its activations get quantized there
        assert (found, said) == ("loads", "unknown")
    else:
        assert found == said


@pytest.mark.parametrize("seed", range(12))
def test_no_mixed_recipe_is_falsely_said_to_load(vllm, family, seed):
    draw, gpu = random.Random(seed), USUAL_GPUS[seed % len(USUAL_GPUS)]
    name = draw.choice(["llama", "qwen3", "qwen3_moe", "mixtral", "qwen2_moe"])
    plans = trials.random_plans(family(name, **draw.choice([{}, *trials.AWKWARD_SIZES])), draw, 24)
    said_to_load = [plan for plan in plans if plan.verdicts["vllm"].gpus[gpu] == "loads"]
    assert said_to_load
    for plan in said_to_load[:3]:
        answer = vllm(gpu).ask(planned_headers(plan))
        assert answer.status == "loads", (plan.preset.groups, answer.reason)


@pytest.mark.parametrize(
    ("name", "settings", "status"),
    [
        ("llama", {"scheme": "W4A16"}, "loads"),
        ("llama", {"scheme": "W8A8"}, "loads"),
        ("llama", {"scheme": "W4A8"}, "loads"),
        ("llama", {"scheme": "W4A16", "group_size": 16}, "loads"),
        ("llama", {"scheme": "FP8_DYNAMIC"}, "loads"),
        ("llama", {"scheme": "FP8_BLOCK"}, "refuses"),  # k_proj has 64 rows
        ("llama", {"scheme": "NVFP4"}, "loads"),
        ("llama", {"scheme": "NVFP4A16"}, "loads"),
        ("qwen3_moe", {"scheme": "FP8_DYNAMIC", "activation_bits": 16}, "refuses"),
        ("qwen3_moe", {"scheme": "W8A8", "strategy": "tensor"}, "refuses"),
        ("granitemoe", {"scheme": "FP8_DYNAMIC"}, "loads"),
    ],
)
def test_a_whole_model_in_one_scheme_fares_as_said(vllm, family, name, settings, status):
    plan = planned(family(name, num_key_value_heads=1), "linear", **settings)
    assert vllm(9.0).ask(planned_headers(plan)).status == plan.verdicts["vllm"].status == status


@pytest.mark.parametrize(
    ("name", "select", "settings", "status", "place"),
    [
        ("gpt_oss", "moe", {"scheme": "W4A16"}, "loads wrong", "w13_weight_packed"),
        ("bloom", "attention", {"scheme": "W4A16"}, "refuses", "models/bloom.py"),
        ("mistral", "model.embed_tokens", {"scheme": "W8A16"}, "refuses", "embed_tokens.weight_packed"),
        ("qwen3_moe", "moe", {"scheme": "W4A16", "strategy": "channel"}, "refuses", "moe_wna16.py"),
        ("t5", "linear", {"scheme": "W8A8"}, "refuses", "modeling_t5.T5Stack"),
    ],
)
def test_known_failures_are_foreseen(vllm, family, name, select, settings, status, place):
    plan = planned(family(name), select, **settings)
    answer = vllm(9.0).ask(planned_headers(plan))
    assert answer.status == status and plan.verdicts["vllm"].gpus[9.0] in ("refuses", "loads wrong")
    assert place in answer.reason


@pytest.mark.parametrize(
    ("other", "status"),
    [
        (group("*.kv_a_proj_with_mqa", "W8A8"), "loads"),
        ({"select": "*.kv_a_proj_with_mqa", "format": "keep"}, "loads"),
        ({"select": "*.q_a_proj", "format": "keep"}, "loads"),
        (group("attention", "W8A8", layers="1"), "refuses"),
        ({"select": "attention", "format": "keep", "layers": "1"}, "refuses"),
    ],
)
def test_layers_that_vllm_builds_without_a_name_load_only_in_one_scheme(vllm, family, other, status):
    plan = trials.plan(family("minicpm3"), [group("linear", "W4A16"), other])
    assert vllm(9.0).ask(planned_headers(plan)).status == plan.verdicts["vllm"].gpus[9.0] == status


def test_a_partial_fp8_block_loads_only_where_there_are_fp8_instructions(vllm, family):
    checkpoint = family("llama", hidden_size=192, num_attention_heads=6, head_dim=32)
    plan = trials.plan(checkpoint, [{"select": "*.down_proj", "scheme": "FP8_BLOCK"}])
    for gpu, status in ((8.0, "refuses"), (9.0, "loads")):
        assert vllm(gpu).ask(planned_headers(plan)).status == plan.verdicts["vllm"].gpus[gpu] == status


@pytest.mark.parametrize(
    ("name", "sizes", "select", "bits", "status"),
    [
        ("falcon_h1", trials.AWKWARD_SIZES[0], "*.in_proj", 5, "refuses"),
        ("falcon_h1", trials.AWKWARD_SIZES[0], "*.in_proj", 4, "loads"),
        ("llama", {"intermediate_size": 258}, "re:.*(gate|up)_proj", 4, "refuses"),
        ("llama", {"intermediate_size": 272}, "re:.*(gate|up)_proj", 2, "loads"),
        ("llama", {"vocab_size": 1001}, "lm_head", 4, "refuses"),
    ],
)
def test_zero_points_load_only_in_whole_words(vllm, family, name, sizes, select, bits, status):
    plan = planned(family(name, **sizes), select, f"W{bits}A16", symmetric=False)
    assert vllm(9.0).ask(planned_headers(plan)).status == plan.verdicts["vllm"].gpus[9.0] == status


@pytest.mark.parametrize("name", foreign.REPACKABLE)
def test_what_passes_through_loads(vllm, tmp_path, name):
    dense = tiny.save("llama", tmp_path / "dense", num_key_value_heads=4)
    source, _ = foreign.save(dense, tmp_path / "source", *foreign.REPACKABLE[name])
    answer = vllm(9.0).ask(
        Headers.stored(mqtui.open_checkpoint(quantize(source, tmp_path / "out", version=2)))
    )
    assert answer.status == "loads", answer.reason


def test_a_broken_target_is_caught(vllm, family):
    plan = planned(family("llama"), "linear", "W4A16")
    targets = plan.quantization_config["config_groups"]["group_0"]["targets"]
    targets[:] = [target.replace("down_proj", "dawn_proj") for target in targets]
    assert vllm(9.0).ask(planned_headers(plan)).status == "refuses"


def test_a_missing_part_of_a_fused_layer_is_caught(vllm, family):
    headers = planned_headers(planned(family("qwen3"), "linear", "W4A16"))
    tensors = {name: tensor for name, tensor in headers.tensors.items() if "1.self_attn.k_proj" not in name}
    answer = vllm(9.0).ask(replace(headers, tensors=tensors))
    assert (
        answer.status == "loads wrong"
        and "model.layers.1.self_attn.qkv_proj.weight_packed" in answer.never_loaded
    )


def test_ranks_share_the_weights_and_the_cache(vllm, family):
    headers = Headers.stored(family("qwen3"))
    one, two = (vllm(9.0).ask(headers, ranks=ranks, context=512) for ranks in (1, 2))
    assert one.weight_bytes == sum(tensor.size_bytes for tensor in headers.tensors.values())
    assert two.weight_bytes == pytest.approx(one.weight_bytes / 2, rel=0.01)
    layers, heads, head_size = 2, 2, 64
    assert one.kv_bytes == 2 * two.kv_bytes == 512 * layers * 2 * heads * head_size * 2


def test_a_large_model_takes_no_memory(vllm, family):
    small = family("mistral")
    wider = {256: 16384, 128: 8192}
    tensors = {
        name: TensorInfo(name, "", "BF16", tuple(wider[size] for size in tensor.shape), 0, 0)
        for name, tensor in small.tensors.items()
    }
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 16384)
    config = small.config | sizes | {"num_attention_heads": 256, "num_key_value_heads": 128}

    def resident_bytes():
        return sum(child.memory_info().rss for child in psutil.Process().children())

    probe = vllm(9.0)
    probe.ask(Headers.stored(small))
    before = resident_bytes()
    answer = probe.ask(Headers(config, tensors, []))
    assert answer.status == "loads" and answer.weight_bytes > 7e9
    assert resident_bytes() - before < 2e8


def test_verify_asks_the_installed_vllm(vllm_python, cli, family, tmp_path):
    """The table knows nothing of this name, so only vLLM itself can say that it loads."""
    output = quantize(family("qwen3").name, tmp_path / "out", group("linear", "W4A16"))
    base = tiny.rewrite(output, tmp_path / "base", architectures=["TransformersForCausalLM"])
    assert cli("verify", base, "--json").json["runtimes"]["vllm"]["verdict"] == "unknown"
    outcome = cli("verify", base, "--with", vllm_python, "--capability", "9.0", "--json")
    verdict = outcome.json["runtimes"]["vllm"]
    assert (outcome.code, verdict["verdict"], verdict["basis"]) == (0, "loads", "installed")
