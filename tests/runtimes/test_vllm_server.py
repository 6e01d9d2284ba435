"""The printed command, run as it stands, serves what transformers computes."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import torch
import transformers
from support import tiny

from mqtui.runtimes import loader_probe

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Where does the lighthouse stand?"}]


@contextmanager
def served(command, python, folder):
    """A client of the server that the command starts on loopback, where `vllm` has a mocked Ampere GPU."""
    shutil.copytree(Path(loader_probe.__file__).with_name("probe"), folder / "probe")
    shutil.copy(Path(tiny.__file__).with_name("vllm_server.py"), folder)
    (folder / "vllm").write_text(f'#!/bin/sh\nexec {shlex.quote(python)} vllm_server.py 8.0 "$@"\n')
    (folder / "vllm").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    environment = os.environ | loader_probe.ENVIRONMENT
    environment |= {"PATH": f"{folder}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(
            f"{command} --host 127.0.0.1 --port {port}",
            shell=True,
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=120, trust_env=False) as client:
            while True:
                assert server.poll() is None, (folder / "log").read_text()[-4000:]
                with suppress(httpx2.ConnectError):
                    client.get("models")
                    break
                time.sleep(0.5)
            yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_printed_command_answers_as_transformers_does(vllm_python, exact_int4, cli, tmp_path):
    source, output = exact_int4
    command = cli("inspect", output, "--gpu", "3090").out.splitlines()[-1]
    request = {"messages": MESSAGES, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    request |= {"logprobs": True, "return_token_ids": True}
    with served(command, vllm_python, tmp_path) as client:
        (choice,) = client.post("chat/completions", json=request).raise_for_status().json()["choices"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    answer = choice["token_ids"]
    logits = tiny.logits(tiny.load(source).float(), torch.tensor([prompt + answer]))
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert len(answer) == 6
    assert found == pytest.approx(expected[range(6), answer].tolist(), abs=0.05)
    assert found == pytest.approx(expected.amax(-1).tolist(), abs=0.1)
    assert choice["message"]["content"] == tokenizer.decode(answer)
