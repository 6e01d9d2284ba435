"""The printed commands and the reserve, against vLLM's own parser, config and start-up checks."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import mtp, tiny, zoo
from support.commands import group, quantize
from support.predictions import ours

import mqtui
from mqtui.plan.usage import stored_usage
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes import loader_probe
from mqtui.runtimes.gpus import GIB, MIB
from mqtui.runtimes.serving.command import serve_command
from mqtui.runtimes.serving.reserve import overhead_bytes, reserve_bytes
from mqtui.runtimes.verdicts import judge_stored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ask(vllm_python, tmp_path_factory):
    """One vLLM on a mocked Blackwell. Each question gives the card's name and memory."""
    folder = tmp_path_factory.mktemp("vllm")
    shutil.copytree(Path(loader_probe.__file__).with_name("probe"), folder / "probe")
    shutil.copy(Path(tiny.__file__).with_name("vllm_command.py"), folder)
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [vllm_python, folder / "vllm_command.py", "10.0"], env=environment, **pipes
    ) as process:

        def ask(function, **request):
            print(json.dumps(request | {"function": function}), file=process.stdin, flush=True)
            if "error" in (reply := json.loads(process.stdout.readline())):
                raise RuntimeError(reply["error"])
            return reply

        yield ask


def start(ask, folder, flags="", **target):
    serving, _ = judge_stored(mqtui.open_checkpoint(folder), Serve(**target))
    command = serve_command(str(folder), serving) + flags
    return serving, ask(
        "start", command=command, name=serving.gpu.name, memory_bytes=serving.gpu.memory_bytes
    )


@pytest.mark.parametrize("gpu", ["4090", "A100 80GB", "A800", "H100", "H200", "B200"])
def test_the_default_batch_is_vllms_own(ask, family, gpu):
    serving, started = start(ask, family("llama").name, gpu=gpu)
    assert (started["tokens"], started["sequences"]) == serving.default_batch
    assert started["fits_context_itself"]


@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe"])
def test_the_command_with_speculative_decoding_starts(ask, family, tmp_path, name):
    checkpoint = mqtui.open_checkpoint(mtp.add_head(Path(family(name).name), tmp_path))
    serving, command, _ = stored_usage(checkpoint, Preset(serve=Serve(gpu="B200"))).speculative
    started = ask("start", command=command, name=serving.gpu.name, memory_bytes=serving.gpu.memory_bytes)
    assert started["draft_tokens"] == serving.draft_tokens == 1
    assert (started["tokens"], started["sequences"]) == serving.default_batch


def test_gemma_4_keeps_a_batch_that_holds_a_video(ask, tmp_path):
    settings = {"use_bidirectional_attention": "vision", "max_position_embeddings": 65536}
    folder = zoo.save("gemma4", tmp_path, overrides=settings)
    tower = tiny.config(folder)["vision_config"] | {"default_output_length": 280}  # as published configs have
    (folder / "config.json").write_text(json.dumps(tiny.config(folder) | {"vision_config": tower}))
    roomy, _ = start(ask, folder, gpu="H100", context=65536)
    crowd = roomy.room_bytes // roomy.kv_bytes
    serving, started = start(ask, folder, gpu="H100", context=65536, sequences=crowd)
    assert serving.fits and started["tokens"] == serving.least_batch.tokens < serving.default_batch.tokens
    with pytest.raises(RuntimeError, match="Chunked MM input disabled"):
        start(ask, folder, " --max-num-batched-tokens 2048", gpu="H100", context=65536)


@pytest.mark.parametrize(
    ("name", "runner"),
    [("bert", "pooling"), *((name, "generate") for name in ("whisper", "llava", "qwen3_next", "bloom"))],
)
def test_the_command_starts_each_kind_of_model(ask, family, name, runner):
    assert start(ask, family(name).name, gpu="5090")[1].get("runner") == runner


@pytest.mark.parametrize(
    ("gpu", "capability", "by_default", "by_command"),
    [
        (
            "B200",
            (10, 0),
            "CutlassExpertsMxfp4 FlashInferMxFp4LinearKernel",
            "DeepGemmFP4Experts MarlinMxFp4LinearKernel",
        ),
        ("H100", (9, 0), "HummingMxFp4LinearKernel MarlinExperts", "MarlinExperts MarlinMxFp4LinearKernel"),
    ],
)
def test_mxfp4a16_keeps_the_widest_activations(
    ask, family, tmp_path, gpu, capability, by_default, by_command
):
    output = quantize(family("mixtral").name, tmp_path / "out", group("linear", "MXFP4A16"))
    command = stored_usage(mqtui.open_checkpoint(output), Preset(serve=Serve(gpu=gpu))).command
    bare, printed = (
        ask("start", command=own, name=gpu, memory_bytes=80 * GIB, builds=True, capability=capability)[
            "kernels"
        ]
        for own in (f"vllm serve {output}", command)
    )
    assert (bare, printed) == (by_default.split(), by_command.split())


def test_queries_are_rounded_as_vllm_rounds_them_for_an_fp8_cache(ask, llama, tmp_path):
    output = quantize(llama, tmp_path / "out", kv_cache="fp8")
    built = ask("start", command=f"vllm serve {output}", name="B200", memory_bytes=180 * GIB, builds=True)
    given, expected = built["queries"]
    _, round_ = ours(output).model.layers[0].self_attn.config.query_rounding
    assert round_(torch.tensor([given])).tolist() == [expected] != [given]


def test_vllm_does_not_round_a_fused_fp8_set_again(ask, family, tmp_path):
    fp8 = group("attention", format="fp8", activation_bits=16, strategy="tensor")
    output = quantize(family("llama").name, tmp_path / "out", fp8)
    assert ask("requantization_error", folder=str(output))["changed"] == 0


@pytest.mark.parametrize("peak_bytes", [300 * MIB, 3 * GIB])
def test_the_reserve_follows_vllms_formula(ask, family, peak_bytes):
    gpu = judge_stored(family("llama"), Serve(gpu="4090"))[0].gpu
    free_bytes = gpu.memory_bytes - overhead_bytes(gpu, 1)
    memory = dict.fromkeys(("init_free_memory", "requested_memory"), gpu.memory_bytes)
    theirs = ask(
        "kv_cache_bytes", **memory, free_memory=free_bytes, committed_bytes=0, transient_peak_bytes=peak_bytes
    )
    assert theirs["bytes"] == gpu.memory_bytes - reserve_bytes(gpu, 1, peak_bytes)
