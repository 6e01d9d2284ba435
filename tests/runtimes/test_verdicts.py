import re
from functools import cache

import pytest
from support import tiny, trials
from support.commands import group, messages, plan, quantize
from support.families import FAMILIES

import mqtui
from mqtui.formats.schemes import SHORTHANDS, make_scheme
from mqtui.runtimes.verdicts import computes_signed_scales

ALL = [group("linear", "W8A16", group_size=32)]
ATTENTION = [group("attention", "W8A16", group_size=32)]
LOADED = [(family, ALL) for family in FAMILIES if family != "gpt2"]
LOADED += [(family, ATTENTION) for family in ("qwen3_moe", "granitemoe", "llama4_text")]
LOADED += [
    ("qwen3_moe", [group("moe", name)])
    for name in ("W8A8", "W4A16_ASYM", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4A16", "MXFP4A16")
]
LOADED += [
    ("qwen3_moe", [group("attention", "FP8_DYNAMIC")]),
    ("qwen3_moe", [group("moe", "W8A16"), group("moe", "W4A16", layers="1")]),
    ("qwen3_moe", [*ALL, group("*.gate", "W8A16")]),
    ("gemma3", [group("vision", "W8A16", group_size=32)]),
    ("llava", [group("lm_head", "W8A16")]),
    ("gpt_neox", [group("lm_head", "W8A16")]),
    ("llama", [group("model.embed_tokens", "W8A16")]),
]


@pytest.fixture(scope="module")
def control():
    """What transformers makes of an unquantized source, which many cases share."""
    return cache(trials.try_in_transformers)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def save(family):
        wider = {"moe_intermediate_size": 256} if family == "qwen3_moe" else {}  # more than one FP8 block
        return root / family if (root / family).exists() else tiny.save(family, root / family, **wider)

    return save


@pytest.mark.parametrize(
    ("family", "groups"),
    LOADED,
    ids=lambda each: (
        each if isinstance(each, str) else "+".join(f"{one['select']}={one['scheme']}" for one in each)
    ),
)
def test_the_transformers_verdict_is_what_transformers_does(saved, control, tmp_path, family, groups):
    source = saved(family)
    output = quantize(source, tmp_path / "out", *groups)
    answer, expected = control(source)
    assert answer.status == "loads", answer.reason
    works = trials.try_in_transformers(output, expected, max_error=0.3)[0].status == "loads"
    assert plan(source, *groups).verdicts["transformers"].status in (
        ["loads"] if works else ["refuses", "loads wrong"]
    )


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("groups", "exclude", "members"),
    [
        ([group("attention", "W8A8"), group("*.k_proj", "W4A16")], [], ("q_proj", "k_proj", "v_proj")),
        ([group("mlp", "W4A16")], ["*.1.mlp.up_proj"], ("layers.1.mlp.gate_proj", "layers.1.mlp.up_proj")),
    ],
)
def test_a_split_fused_set_stops_the_servers_only(llama, runtime, groups, exclude, members):
    errors = messages(plan(llama, *groups, exclude=exclude, runtimes=[runtime]), "error")
    assert (
        f"{runtime} refuses" in errors and "fused set" in errors and all(name in errors for name in members)
    )
    elsewhere = plan(llama, *groups, exclude=exclude, runtimes=["transformers"])
    assert elsewhere.verdicts[runtime].status == "refuses"
    assert not [problem for problem in elsewhere.problems if problem.code.startswith("runtime-")]


def test_the_sglang_verdict_on_dense_layers_is_what_its_parser_did(family):
    """These are the named schemes for which SGLang 1.0.1 raised under benchmarks/sglang_configs.py."""
    raised = {"W2A16", "W3A16", "W5A16", "W6A16", "W7A16", "W4A8"}
    for scheme in trials.NAMED_SCHEMES.values():
        verdict = trials.plan(family("llama"), [group("attention", scheme)]).verdicts["sglang"]
        assert (verdict.version, verdict.status) == ("1.0.1", "refuses" if scheme in raised else "loads")


@pytest.mark.parametrize(
    ("runtime", "name", "settings"),
    [
        ("sglang", "llama", {"scheme": "W4A8"}),
        ("sglang", "qwen3_moe", {"scheme": "FP8_DYNAMIC", "activation_bits": 16}),
        ("sglang", "qwen3_moe", {"scheme": "W8A8", "strategy": "tensor"}),
        ("tensorrt-llm", "llama", {"scheme": "W4A16"}),
        ("tensorrt-llm", "llama", {"scheme": "W8A8"}),
        ("tensorrt-llm", "qwen3_moe", {"scheme": "NVFP4A16"}),
    ],
)
def test_a_server_that_stops_a_job_accepts_the_schemes_that_it_suggests(family, runtime, name, settings):
    stopped = trials.plan(family(name), [group("linear", **settings)], runtimes=[runtime])
    assert runtime in messages(stopped, "error")
    remedy = stopped.verdicts[runtime].findings[0].remedy
    suggested = set(re.findall(r"\w+", remedy)) & set(trials.NAMED_SCHEMES.values())
    assert suggested
    for scheme in suggested:
        assert trials.plan(family(name), [group("linear", scheme)]).verdicts[runtime].status == "loads"


@pytest.mark.parametrize(("width", "status"), [(256, "loads"), (48, "unknown")])
def test_experts_of_a_width_that_was_never_tried_draw_a_warning(family, width, status):
    checkpoint = family("qwen3_moe", moe_intermediate_size=width)
    planned = trials.plan(checkpoint, [group("moe", "FP8_DYNAMIC")], runtimes=["vllm"])
    assert planned.verdicts["vllm"].status == status
    assert ("vllm untested" in messages(planned, "warning")) == (status == "unknown")
    assert not messages(planned, "error")


def test_experts_that_differ_within_a_layer_load_wrong(saved):
    planned = plan(saved("qwen3_moe"), group("moe", "W4A16"), exclude=["*.experts.3.*"])
    assert "vllm loads wrong" in messages(planned, "error")


def test_a_verdict_names_the_least_gpu_and_the_version(llama, cli):
    verdict = cli("plan", "fp8-dynamic", "--model", llama, "--json").json["runtimes"]["vllm"]
    assert (verdict["verdict"], verdict["basis"], verdict["version"]) == ("loads", "computed", "0.35.0")
    assert (verdict["least_gpu"], verdict["native_gpu"]) == ("Turing (7.5)", "Ada (8.9)")


@pytest.mark.parametrize(
    ("name", "groups", "keys", "version"),
    [
        ("llama", [group("linear", "W4A16")], {}, "0.11.0"),
        ("llama", [group("linear", "FP8_DYNAMIC")], {"kv_cache": "fp8"}, "0.16.0"),
        ("qwen3_moe", [group("moe", "W4A16")], {}, "0.16.0"),
        ("llama", [group("lm_head", "W8A16")], {}, "0.20.2"),
        ("llama", [group("model.embed_tokens", "W8A16")], {}, "0.25.1"),
        ("llama", [group("attention", "W8A8"), group("mlp", "W3A16")], {}, "0.25.1"),
        ("qwen3_moe", [group("moe", "W3A16")], {}, "0.30.0"),
        ("llama", [group("linear", "W4A8")], {}, "0.30.0"),
        ("llama", [group("linear", "MXFP8")], {}, "0.35.0"),
        ("qwen3_moe", [group("moe", "W4A8")], {}, None),
    ],
)
def test_the_minimum_version_is_that_of_the_newest_feature(family, name, groups, keys, version):
    assert trials.plan(family(name), groups, **keys).verdicts["vllm"].min_version == version


def test_a_plan_gives_each_runtimes_minimum_version(llama, cli):
    runtimes = cli("plan", "int3", "--model", llama, "--json").json["runtimes"]
    assert [runtimes[name]["min_version"] for name in ("vllm", "tensorrt-llm")] == ["0.25.1", None]
    assert "0.25.1" in cli("plan", "int3", "--model", llama).out


def test_a_verdict_that_was_only_read_is_not_a_tick(llama, cli):
    verdicts = plan(llama, group("linear", "FP8_DYNAMIC")).verdicts
    assert {verdict.status for verdict in verdicts.values()} == {"loads"}
    assert [name for name, verdict in verdicts.items() if verdict.mark == "✓"] == ["transformers", "vllm"]
    assert (verdicts["sglang"].text, verdicts["sglang"].tone) == ("loads (from source)", "warning")
    assert "loads (from source)" in cli("inspect", llama).out


def test_an_fp8_cache_on_a_3090_is_untested_and_not_said_to_fail(llama):
    planned = plan(llama, group("linear", "W4A16"), kv_cache="fp8", serve={"gpu": "3090"}, runtimes=["vllm"])
    assert "vllm untested: an FP8 KV cache is not tested on Ampere" in messages(planned, "warning")
    assert not messages(planned, "error")


@pytest.mark.parametrize(
    ("runtimes", "scheme", "expected"),
    [
        (["vllm", "transformers"], "W4A16", True),
        (["vllm", "sglang"], "W4A16", False),
        (["vllm"], "W4A8", False),
    ],
)
def test_signed_scales_need_evidence_from_every_named_runtime(runtimes, scheme, expected):
    assert computes_signed_scales(runtimes, make_scheme(*SHORTHANDS[scheme])) == expected


def test_a_failure_on_one_recent_gpu_is_a_warning_that_names_it(saved):
    planned = plan(saved("qwen3_moe"), group("moe", "W4A16", strategy="channel"))
    assert [gpu for gpu, status in planned.verdicts["vllm"].gpus.items() if status != "loads"] == [9.0]
    assert "Hopper" in messages(planned, "warning") and not messages(planned, "error")


@pytest.mark.parametrize(
    ("family", "select", "scheme", "remedy"),
    [
        ("qwen3_moe", "moe", "W4A8", "Use W4A16 for them"),
        ("bloom", "attention", "W8A16", "Use W8A8 for them"),
        ("gpt_oss", "moe", "FP8_DYNAMIC", "Leave them unquantized"),
        ("t5", "linear", "W8A8", "does not implement T5"),
    ],
)
def test_a_refusal_stops_the_job_and_names_what_would_load(saved, family, select, scheme, remedy):
    assert remedy in messages(plan(saved(family), group(select, scheme)), "error")


def test_an_output_without_the_names_that_vllm_needs_is_refused(family, tmp_path):
    output = quantize(family("falcon_h1").name, tmp_path / "out", group("*.o_proj", "W8A8"))
    declared = tiny.config(output)["quantization_config"]
    declared["config_groups"]["group_0"]["targets"] = [r"re:.*self_attn\.o_proj$"]
    old = tiny.rewrite(output, tmp_path / "old", quantization_config=declared)
    verdicts = mqtui.verify(mqtui.open_checkpoint(old)).verdicts
    assert (verdicts["vllm"].status, verdicts["transformers"].status) == ("refuses", "loads")


def test_a_family_that_was_never_tried_is_unknown(llama, tmp_path):
    planned = plan(tiny.rewrite(llama, tmp_path, model_type="brand_new"), *ALL, runtimes=["transformers"])
    assert "transformers untested" in messages(planned, "warning")


def test_kimi_linear_is_refused_until_its_five_fused_projections_share_a_scheme(family):
    partly = trials.plan(family("kimi_linear"), [group("linear", "W8A8")], runtimes=["vllm"])
    wholly = trials.plan(family("kimi_linear"), [group(["linear", "*.b_proj", "*.f_a_proj"], "W8A8")])
    assert "f_a_proj" in messages(partly, "error") and wholly.verdicts["vllm"].status != "refuses"
    assert "in_proj_qkvgfab" in str(wholly.quantization_config["config_groups"])
