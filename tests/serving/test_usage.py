"""The command and the snippet that a result ends with."""

import json
import re
import shlex

import pytest
from support import tiny, zoo
from support.commands import group, plan, quantize, write_preset

import mqtui
from mqtui.plan.usage import planned_usage, stored_usage
from mqtui.preset.files import load_preset
from mqtui.preset.model import Preset


def flags(planned):
    return planned_usage(planned, "out").command.partition("vllm serve out")[2].strip()


def test_without_a_context_vllm_finds_the_longest(dense_twin):
    def with_target(**serve):
        return flags(plan(dense_twin(), group("linear", "W4A16"), serve=serve or None))

    assert with_target() == with_target(gpu="3060") == "--max-model-len auto"
    assert with_target(gpu="3060", context="4k") == "--max-model-len 4096"
    assert 0 < int(with_target(gpu="3060", sequences=4).split()[1]) < 8192


def test_a_batch_is_lowered_only_where_the_cards_default_does_not_fit(cli, qwen, dense_twin):
    def command(*words):
        return cli("inspect", *words, "--json").json["serve"]["command"]

    assert "--max-num-seqs" in command(qwen, "--gpu", "5090", "--context", "32k")
    assert "--max-num" not in command(qwen, "--gpu", "B200", "--context", "32k")
    windows = (dense_twin(sliding_window=4096), "--context", "64k", "--gpu")
    assert command(*windows, "H100", "--sequences", 32).endswith("--max-num-batched-tokens 2048")
    assert "--max-num" not in command(*windows, "H100", "--sequences", 16)
    assert "--max-num" not in command(*windows, "A100 80GB", "--sequences", 32)
    assert "--max-num" not in command(dense_twin(), "--gpu", "H100", "--context", "128k")


@pytest.mark.parametrize(
    ("family", "scheme", "gpu", "setting"),
    [
        ("llama", "W8A8", "5090", "VLLM_DISABLED_KERNELS=CutlassInt8ScaledMMLinearKernel"),
        ("llama", "W8A8", "4090", None),
        (
            "llama",
            "MXFP4A16",
            None,
            "VLLM_DISABLED_KERNELS=FlashInferMxFp4LinearKernel,HummingMxFp4LinearKernel",
        ),
        ("llama", "MXFP4A16", "H100", "VLLM_DISABLED_KERNELS=HummingMxFp4LinearKernel"),
        ("llama", "MXFP4A16", "4090", None),
        ("llama", "MXFP4", "B200", None),
        ("qwen3_moe", "MXFP4A16", "B200", "deep_gemm"),
        ("qwen3_moe", "W4A16", None, None),
        ("llama4_text", "W4A16", None, "triton"),
    ],
)
def test_the_command_names_a_kernel_only_where_vllms_own_is_wrong(tmp_path, family, scheme, gpu, setting):
    planned = plan(tiny.save(family, tmp_path), group("linear", scheme), serve=gpu and {"gpu": gpu})
    words = shlex.split(planned_usage(planned, "out").command)
    assert setting in words if setting else words == ["vllm", "serve", "out", "--max-model-len", "auto"]


@pytest.mark.parametrize(
    ("family", "ending"),
    [("llama4_text", "--moe-backend triton"), ("distilbert", "out"), ("llava", "--max-model-len auto")],
)
def test_the_run_the_card_and_the_library_give_one_command(cli, tmp_path, family, ending):
    source, output = tiny.save(family, tmp_path / "source"), tmp_path / "out"
    preset = write_preset(tmp_path / "p.toml", group("linear", "W4A16", method="rtn"), runtimes=[])
    printed = cli("run", preset, "--model", source, "--output", output, "--no-smoke").out.splitlines()[-1]
    assert printed.endswith(ending)
    assert printed.replace(str(output), "THIS_MODEL") in (output / "README.md").read_text()
    assert stored_usage(mqtui.open_checkpoint(output), load_preset(output / "mqtui.toml")).command == printed


def test_it_says_what_the_model_grows_to_in_transformers(cli, llama, tmp_path):
    said = cli("run", "w8a16", "--model", llama, "--output", tmp_path / "out", "--no-smoke").out
    (kilobytes,) = re.findall(r"grows to about ([\d.]+) kB", said)
    held = sum(own.nbytes for own in tiny.load(tmp_path / "out").parameters())
    assert float(kilobytes) * 1000 == pytest.approx(held, rel=0.03)


def test_an_fp8_cache_on_ampere_is_untested_and_not_refused(cli, dense_twin):
    planned = cli("plan", "w8a16", "--model", dense_twin(2), "--set", "kv_cache=fp8", "--gpu", "3090")
    said = " ".join(planned.out.split())
    assert (
        planned.code == 0 and re.search("not (been )?tested on Ampere", said) and "did not load" not in said
    )
    assert planned.out.splitlines()[-1].startswith("vllm serve")


def test_a_large_image_of_paligemma_gets_a_batch_that_holds_it(llama, tmp_path):
    tower = {"image_size": 896, "patch_size": 14}
    source = tiny.rewrite(llama, tmp_path / "source", model_type="paligemma", vision_config=tower)
    assert flags(plan(source, group("linear", "W8A8"))).endswith("--max-num-batched-tokens 4096")


def test_the_command_is_for_the_runtime_that_the_preset_names(llama):
    usage = planned_usage(plan(llama, group("linear", "W8A8"), runtimes=["sglang"]), "out")
    assert usage.command == "python -m sglang.launch_server --model-path out"


def _chat(folder):
    (tiny.save("llama", folder) / "chat_template.jinja").write_text("{{ messages[0].content }}")


def _sentences(folder):
    (tiny.save("distilbert", folder) / "modules.json").write_text(json.dumps([]))


@pytest.mark.parametrize(
    ("make", "endpoint", "call"),
    [
        (_chat, "/v1/chat/completions", '"role": "user"'),
        (lambda folder: tiny.save("llama", folder), "/v1/completions", '"Once upon a time"'),
        (lambda folder: tiny.save("distilbert", folder), "/v1/embeddings", "feature-extraction"),
        (lambda folder: tiny.save("t5", folder), None, "AutoModelForSeq2SeqLM"),
        (_sentences, "/v1/embeddings", "SentenceTransformer"),
        (lambda folder: zoo.save("whisper", folder), "/v1/audio/transcriptions", "speech.wav"),
    ],
    ids=["chat", "base", "encoder", "t5", "sentences", "whisper"],
)
def test_each_kind_of_model_gets_its_own_endpoint_and_snippet(tmp_path, capsys, make, endpoint, call):
    make(source := tmp_path / "source")
    folder = quantize(source, tmp_path / 'a "model"', group("mlp", "W4A16"))
    usage = stored_usage(mqtui.open_checkpoint(folder), Preset())
    assert usage.endpoint == endpoint and call in usage.python
    program = compile(usage.python, "snippet", "exec")
    if call not in ("SentenceTransformer", "speech.wav"):  # these need another package, and a recording
        exec(program, {})
        assert capsys.readouterr().out
