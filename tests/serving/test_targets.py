import os
import shlex
import subprocess
import sys

import pytest
from support import twins
from support.commands import group, messages, plan

from mqtui.errors import InputError
from mqtui.runtimes.gpus import CARDS, GIB, find_gpu, installed_gpus


def problems(outcome):
    return {problem["code"]: problem for problem in outcome.json["problems"]}


@pytest.mark.parametrize(
    ("typed", "name", "capability"),
    [
        ("4090", "RTX 4090", 8.9),
        ("NVIDIA GeForce RTX 3090 Ti", "RTX 3090 Ti", 8.6),
        ("rtx_4060ti-16gb", "RTX 4060 Ti 16GB", 8.9),
        ("A100-SXM4-80GB", "A100 80GB", 8.0),
        ("a100 80G", "A100 80GB", 8.0),
        ("A100", "A100 40GB", 8.0),
        ("NVIDIA H100 80GB HBM3", "H100", 9.0),
        ("a10g", "A10G", 8.6),
        ("Tesla T4", "T4", 7.5),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000", 12.0),
        ("NVIDIA GH200 480GB", "GH200", 9.0),
        ("GH200 144G HBM3e", "GH200 144GB", 9.0),
        ("4090 48GB", "RTX 4090 48GB", 8.9),
        (" 24 GiB ", "24 GB GPU", None),
    ],
)
def test_a_card_is_found_however_it_is_spelt(typed, name, capability):
    gpu = find_gpu(typed)
    assert (gpu.name, gpu.capability) == (name, capability)


def test_a_card_is_shown_with_the_memory_that_it_is_sold_with():
    sold = {
        "3090": 24,
        "4060": 8,
        "T4": 16,
        "L40S": 48,
        "H100": 80,
        "H200": 141,
        "GH200 480GB": 96,
        "7.5GB": 7.5,
    }
    assert {name: find_gpu(name).size_text for name in sold} == {
        name: f"{gb} GB" for name, gb in sold.items()
    }


def test_every_card_is_found_by_its_own_name():
    assert all(find_gpu(card.name) == card for card in CARDS if card.generation)
    assert find_gpu("24GB").memory_bytes == 24 * GIB


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("4091", "Did you mean RTX 4090"),
        ("RTX 6000", "RTX 6000 Ada"),
        ("24", "write 24GB"),
        ("MI300X", "by its memory"),
        ("0GB", "by its memory"),
        ("-8GB", "by its memory"),
        ("V100", "T4 is the oldest"),
    ],
)
def test_an_unusable_card_gets_the_nearest_that_works(typed, advice):
    with pytest.raises(InputError, match=advice):
        find_gpu(typed)


def test_auto_takes_the_smallest_visible_card(cli, dense_twin, tmp_path, monkeypatch):
    listing = ["0, GPU-a, NVIDIA H100 PCIe, 81559 MiB, 9.0", "1, GPU-b, NVIDIA L4, 23034 MiB, 8.9"]
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in listing))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def ask(visible, *flags):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        installed_gpus.cache_clear()
        outcome = cli("inspect", dense_twin(2), "--gpu", "auto", *flags, "--json")
        installed_gpus.cache_clear()
        return outcome

    assert ask("0,1").json["serve"]["gpu"] == "L4"
    assert ask("0").json["serve"]["gpu"] == "H100 PCIe"
    assert "too-few-gpus" in problems(ask("0", "--gpus", 2))
    assert "no-gpu-found" in problems(ask(""))


def test_llama_8b_takes_what_its_arithmetic_says(cli, dense_twin):
    flags = ["--gpu", "2x4090", "--context", "32k", "--sequences", 3, "--json"]
    serve = cli("inspect", dense_twin(), *flags).json["serve"]
    assert serve["weights_bytes"] == 8_029_995_008  # half of two bytes a weight; the twin has no norms
    assert serve["kv_bytes"] == 3 * 32768 * 32 * 2 * 4 * 128 * 2
    parts = (serve[f"{part}_bytes"] for part in ("weights", "kv", "reserve", "free"))
    assert serve["fits"] and sum(parts) == serve["memory_bytes"]
    longest = serve["max_context"]
    for context, fits in ((longest, True), (longest + 1, False)):
        assert cli("inspect", dense_twin(), *flags, "--context", context).json["serve"]["fits"] is fits


def test_an_fp32_model_is_served_in_16_bits(cli, dense_twin):
    wide, narrow = (
        cli("inspect", dense_twin(2, dtype=dtype), "--gpus", 1, "--json").json for dtype in ("F32", "BF16")
    )
    assert wide["serve"]["weights_bytes"] == narrow["serve"]["weights_bytes"]
    assert wide["serve"]["fits"] is None


def test_published_models_take_what_vllm_reported(cli, qwen, tmp_path):
    """The figures are vLLM 0.35.0's own, from benchmarks/serving.py."""
    for folder, weights_bytes, kv_bytes in [
        (qwen, 11_291_915_984, 786_432_000),
        (twins.served_deepseek(tmp_path), 7_284_226_268, 1_822_072_320),
    ]:
        serve = cli("inspect", folder, "--gpu", "H100", "--gpus", 2, "--context", "32k", "--json").json[
            "serve"
        ]
        assert serve["weights_bytes"] == pytest.approx(weights_bytes, rel=0.01)
        assert serve["kv_bytes"] == kv_bytes and serve["checked"]


def test_a_window_is_known_without_layer_types(cli, dense_twin):
    def kv_bytes(**keys):
        return cli("inspect", dense_twin(6, **keys), "--context", "64k", "--json").json["serve"]["kv_bytes"]

    layer = kv_bytes() // 6
    window = layer * 81 // 1024  # blocks for 1,023 tokens and two batches, and one more
    assert kv_bytes(sliding_window=1024) == 6 * window
    assert kv_bytes(sliding_window=1024, use_sliding_window=False) == 6 * layer
    assert kv_bytes(sliding_window=1024, model_type="gemma3_text") == 5 * window + layer


@pytest.mark.parametrize("command", [("plan", "w4a16", "--model"), ("run", "w4a16", "--model"), ("inspect",)])
@pytest.mark.parametrize(
    ("flags", "code", "advice"),
    [
        (("--gpu", "4091"), "unknown-gpu", "RTX 4090"),
        (("--context", "256k"), "context-beyond-model", "Use 131072 or less"),
        (("--gpus", 3), "ranks-do-not-divide", "Use 2 or 4 GPUs"),
        (("--gpus", "two"), "preset-invalid", "--gpus 'two'"),
        (("--gpu", "2x4090", "--gpus", 4), "preset-invalid", "number once"),
    ],
)
def test_a_bad_target_is_an_error_with_a_way_out(cli, dense_twin, command, flags, code, advice):
    refused = cli(*command, dense_twin(2), *flags, "--json")
    assert refused.code == 2 and advice in problems(refused)[code]["message"]


@pytest.mark.parametrize(("kind", "limit"), [("linear", 4 * 131072), ("yarn", 131072)])
def test_only_some_rope_scaling_lengthens_the_context(cli, dense_twin, kind, limit):
    model = dense_twin(2, rope=f'{{"type": "{kind}", "factor": 4.0}}')
    assert cli("inspect", model, "--gpu", "H200", "--json").json["serve"]["max_context"] == limit


def test_groups_that_ranks_cut_are_an_error_with_the_sizes_that_work(dense_twin):
    def planned(scheme, **keys):
        return plan(
            dense_twin(2, width=11008), group("linear", scheme, **keys), serve={"gpus": 4}, runtimes=[]
        )

    cut = planned("W4A16", group_size=128)
    assert "width of 2752" in messages(cut, "error") and "16 or 32 or 64," in messages(cut, "error")
    assert cut.verdicts["vllm"].status == "refuses" and cut.verdicts["transformers"].status == "loads"
    assert "blocks of 128" in messages(planned("FP8_BLOCK"), "error")
    chosen = planned("W4A16")
    assert chosen.groups[0].group_size == 64 and not messages(chosen, "error")


@pytest.mark.parametrize(
    ("gpu", "settings", "code"),
    [
        ("3090", {"scheme": "FP8_DYNAMIC"}, "runs-weight-only"),
        ("4090", {"scheme": "FP8_DYNAMIC"}, None),
        ("4090", {"scheme": "NVFP4"}, "runs-weight-only"),
        ("5090", {"scheme": "NVFP4"}, None),
        ("A100", {"scheme": "W4A16", "group_size": 256}, "slow-kernel"),
        ("24GB", {"scheme": "NVFP4"}, None),
        ("T4", {"scheme": "MXFP4A16"}, "runtime-refuses"),
    ],
)
def test_the_verdict_is_for_that_card(dense_twin, gpu, settings, code):
    planned = plan(dense_twin(2), {"select": "linear"} | settings, serve={"gpu": gpu, "context": 4096})
    assert [problem.code for problem in planned.problems if problem.severity != "note"] == [code] * bool(code)


def test_what_does_not_fit_says_what_would(cli, dense_twin):
    flags = ["plan", "w8a8", "--model", dense_twin(), "--gpu", "4080", "--context", "64k"]
    outcome = cli(*flags, "--json")
    remedy, longest = problems(outcome)["does-not-fit"]["remedy"], outcome.json["serve"]["max_context"]
    assert f"a context of {longest:,}" in remedy and "2 GPUs" in remedy and "RTX 4000 Ada" in remedy
    for change in (["--gpus", 2], ["--gpu", "RTX 4000 Ada"], ["--context", longest]):
        assert cli(*flags, *change, "--json").json["serve"]["fits"]
    assert "vllm serve" not in cli(*flags).out


@pytest.mark.parametrize(
    "keys",
    [{"layer_types": ("novel_attention",) * 2}, {"is_encoder_decoder": True}, {"num_attention_heads": 8192}],
)
def test_an_unknown_cache_is_said_to_be_unknown(cli, dense_twin, keys):
    outcome = cli("inspect", dense_twin(2, **keys), "--gpu", "4090", "--json")
    assert [outcome.json["serve"][key] for key in ("fits", "kv_bytes", "max_context")] == [None] * 3
    assert outcome.code == 0 and "serving-memory-unknown" in problems(outcome)


def test_a_run_ends_with_a_command_that_a_shell_reads_rightly(cli, llama, tmp_path):
    output = tmp_path / "it's $(here) [b]"
    words = ["run", "int4", "--model", llama, "--output", output, "--no-smoke"]
    last = cli(*words, "--gpu", "L4", "--gpus", 2, "--context", 64).out.splitlines()[-1]
    assert shlex.split(last) == [
        "vllm",
        "serve",
        str(output),
        "--tensor-parallel-size",
        "2",
        "--max-model-len",
        "64",
    ]
    again = cli(*words, "--gpu", "H100", "--json").json
    assert again["status"] == "already done" and again["serve"]["gpu"] == "H100"


def test_flags_change_only_their_own_keys_of_the_target(cli, dense_twin):
    settings = ["--set", "serve.gpu=L4", "--set", "serve.context=4k", "--gpus", 2]
    serve = cli("plan", "w4a16", "--model", dense_twin(2), *settings, "--json").json["serve"]
    assert (serve["gpu"], serve["gpus"], serve["context"]) == ("L4", 2, 4096)


def test_the_answer_needs_no_torch(qwen):
    script = f"""
import sys
from mqtui.cli.main import main
main(["plan", "w4a16", "--model", {str(qwen)!r}, "--gpu", "5090", "--context", "32k"])
print("torch" in sys.modules)"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "Fits RTX 5090" in said and said.endswith("False\n")
