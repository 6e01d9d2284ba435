"""From a model to a laptop: the flags, the presets, llama.cpp's memory, and the commands that are printed."""

import json
import os
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest
import torch
import transformers
from support import llama_cpp, tiny, twins
from support.llama_cpp import needs_llama_cpp

import mqtui
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import GIB, MIB
from mqtui.runtimes.ollama import modelfile
from mqtui.runtimes.serving.llama_cpp import compute_bytes

LONG = {"max_position_embeddings": 32768}
GEMMA_12B = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "sliding_window": 1024}
GEMMA_12B |= {"num_attention_heads": 16, "num_key_value_heads": 8}


def twin_of(folder, model_class, **settings):
    """A sparse checkpoint with the shapes that transformers gives the model."""
    config = model_class.config_class(architectures=[model_class.__name__], **settings)
    with torch.device("meta"):
        shapes = {name: ("BF16", list(own.shape)) for name, own in model_class(config).named_parameters()}
    return twins.write_twin(folder, config.to_dict(), {"model-00001-of-00001.safetensors": shapes})


TWINS = {
    "llama-8b": lambda folder: twins.write_decoder(folder, twins.LLAMA_8B | LONG),
    "qwen3-30b-a3b": lambda folder: twins.write_decoder(
        folder, twins.QWEN3_30B_A3B | LONG | {"norm_topk_prob": True}
    ),
    "gemma3-12b": lambda folder: twin_of(folder, transformers.Gemma3ForCausalLM, **GEMMA_12B),
    "qwen3.5-9b": lambda folder: twin_of(folder, transformers.Qwen3_5ForCausalLM),
}


def twin(name, folder):
    tiny.save_tokenizer(TWINS[name](folder))
    return folder


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    return twin("llama-8b", tmp_path_factory.mktemp("twins") / "llama-8b")


@needs_llama_cpp
@pytest.mark.parametrize("name", TWINS)
def test_the_memory_is_what_llama_cpp_reports(name, tmp_path):
    target = Serve(gpu="64GB RAM", context=16000, sequences=2)
    preset = mqtui.load_preset("gguf-q4").model_copy(update={"serve": target})
    plan = mqtui.resolve(mqtui.open_checkpoint(twin(name, tmp_path / name)), preset)
    plan.require_sound()
    (shard,) = plan.shards
    (file := tmp_path / shard.file).write_bytes(shard.header)
    os.truncate(file, shard.size_bytes)
    flags = ["-m", file, "--ctx-size", "32000", "--parallel", "2", "-t", "1", "--fit-print", "on", "-v"]
    done = subprocess.run(
        [Path(llama_cpp.FOLDER, "llama-fit-params"), *flags], capture_output=True, text=True
    )
    weights_mib, cache_mib = map(int, re.search(r"Host (\d+) (\d+)", done.stdout).groups())
    compute_mib = float(re.search(r"compute buffer size = +([\d.]+)", done.stderr)[1])
    assert plan.serving.weights_bytes / MIB == pytest.approx(weights_mib, abs=2)
    assert plan.serving.kv_bytes / MIB == pytest.approx(cache_mib, abs=1)
    assert 0 <= compute_bytes(plan.serving.model, 16000) / MIB - compute_mib < 100


def test_the_presets_are_near_the_sizes_that_people_know(cli, llama_8b):
    """The sizes, in GB, are those usually listed for llama-quantize's files of Llama 3 8B."""
    known = {"q8": 8.54, "q6": 6.60, "q5": 5.73, "q4": 4.92, "iq4": 4.45, "q3": 4.02, "q2": 3.18}
    options = cli("inspect", llama_8b, "--memory", "8GB", "--context", "8k", "--json").json["options"]
    sizes = {own["preset"].removeprefix("gguf-"): own["size_bytes"] / 1e9 for own in options}
    assert sizes == pytest.approx(known, rel=0.02)
    assert [own["preset"] for own in options if own["fits"]] == ["gguf-q3", "gguf-q2"]


@pytest.mark.parametrize(
    "flags",
    [
        "--container GGUF",
        "--runtimes llama.cpp",
        "--set container=gguf",
        "--container gguf --set group.method=mse",
    ],
)
def test_each_way_to_ask_for_gguf_gives_the_recommended_preset(cli, llama_8b, flags):
    planned = cli("plan", llama_8b, *flags.split(), "--json").json
    assert planned["runtimes"].keys() == {"llama.cpp"} and planned["preset"]["container"] == "gguf"
    assert {own["scheme"] for own in planned["modules"]} == {None, "Q4_K", "Q5_K", "Q6_K"}


@pytest.mark.parametrize("flags", ["linear --scheme q4_k", "linear=Q4_K", "linear --container gguf"])
def test_quantize_takes_ggml_types(cli, llama_8b, flags):
    planned = cli("quantize", "--input", llama_8b, "--dry-run", "--json", "--select", *flags.split())
    assert planned.code == 0 and {own["scheme"] for own in planned.json["modules"]} == {None, "Q4_K"}


def test_a_model_that_would_fit_as_it_is_is_still_converted(cli, llama_8b):
    planned = cli("plan", llama_8b, "--memory", "64GB", "--json").json
    assert {own["scheme"] for own in planned["modules"]} == {None, "Q8_0"}
    assert planned["serve"]["command"].endswith("Q8_0.gguf --ctx-size 8192 --parallel 1 --cache-ram 0")
    assert planned["serve"]["kv_bytes"] == GIB and planned["serve"]["reserve_bytes"] > 16 * GIB


def test_targets_that_vllm_lacks(cli, llama_8b):
    assert cli("plan", "gguf-q4", "--model", llama_8b, "--gpu", "3xP40").code == 0
    short = cli("plan", "gguf-q8", "--model", llama_8b, "--memory", "8GB")
    assert short.code == 1 and "fits with 16 GB RAM" in short.out and "llama-server" not in short.out
    assert "such as 16GB" in cli("inspect", llama_8b, "--memory", "16384").err
    assert (
        "vLLM needs a GPU" in cli("inspect", llama_8b, "--memory=8GB", "--container=compressed-tensors").out
    )
    assert "llama.cpp" not in cli("plan", llama_8b, "--json").json["runtimes"]


def test_a_modelfile_has_the_turns_of_the_chat_template():
    """As in Gemma 2, this template starts with BOS and refuses a system message."""
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}"
        '{% endif %}[{{ m.role }}"""]{% generation %}{{ m.content }}{% endgeneration %}<end>{% endfor %}[go]'
    )
    keys = {"tokens": ["<s>", "</s>"], "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    text = modelfile("a.gguf", keys | {"tokenizer.chat_template": template}, 512)
    assert text.startswith('FROM ./a.gguf\nPARAMETER num_ctx 512\nPARAMETER stop "<end>"\nTEMPLATE """')
    user, answer = '[user"""]', '<end>[assistant"""]'
    texts = list(map(json.loads, re.findall(r'\{\{ (".*?") \}\}', text)))
    assert texts == [user, "\n\n", user, "<end>[go]", answer, f"<end>{user}"] and text.count('"""') == 2
    assert "\nTEMPLATE" not in modelfile("a.gguf", keys | {"tokenizer.chat_template": "{{ 1 / 0 }}"}, 512)


@needs_llama_cpp
@pytest.mark.skipif("MQTUI_TRAINED_MODEL" not in os.environ, reason="needs MQTUI_TRAINED_MODEL")
def test_the_printed_command_serves_a_chat_that_ends(cli, tmp_path):
    flags = "--container", "gguf", "--method", "mse", "--no-smoke", "--output", tmp_path / "my model"
    program, *words = shlex.split(cli("run", os.environ["MQTUI_TRAINED_MODEL"], *flags).out.splitlines()[-1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(llama_cpp.FOLDER, program), *words, "--port", str(port), "--threads", "1"]
    question = {"role": "user", "content": "What is the capital of France? Answer in one word."}
    transport = httpx2.HTTPTransport(retries=8)
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=300) as client,
    ):
        try:
            while client.get("/health").status_code == 503:
                time.sleep(0.2)
            request = {"messages": [question], "temperature": 0, "max_tokens": 100}
            (choice,) = client.post("/v1/chat/completions", json=request).json()["choices"]
        finally:
            server.kill()
    assert choice["finish_reason"] == "stop" and "Paris" in choice["message"]["content"]
    assert "<|" not in choice["message"]["content"]
