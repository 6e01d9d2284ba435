"""A whole process against the stand-in Hub, with the real Xet client: only that shows whether it ends."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from support.hub import REPO, StandInHub

PATIENCE_S = 120  # far below the client's own timeouts and retries, far above a slow start


@contextmanager
def job(hub, tmp_path):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "cache"}
    settings |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings |= {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    words = ["run", "w8a8", "--model", REPO, "--output", "out", "--no-smoke", "--backend", "reference"]
    with subprocess.Popen(
        [sys.executable, "-m", "mqtui", *words],
        cwd=tmp_path,
        env=os.environ | settings,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("xet", "stalls"),
    [
        (False, lambda path, ranged: ranged),
        (False, lambda path, ranged: path.endswith("tokenizer.json")),
        (False, lambda path, ranged: path.endswith(".safetensors") and not ranged),
        (True, lambda path, ranged: path.startswith("/xet/")),
    ],
    ids=["header", "side file", "shard", "xet"],
)
def test_ctrl_c_ends_a_stalled_transfer(llama, tmp_path, xet, stalls):
    with StandInHub(llama) as hub:
        hub.xet = xet
        hub.fault = lambda method, path, ranged: "stall" if method == "GET" and stalls(path, ranged) else None
        with job(hub, tmp_path) as process:
            assert hub.stalled.wait(PATIENCE_S)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=PATIENCE_S / 4)[1]
    assert process.returncode == 130 and "Traceback" not in said


@pytest.mark.skipif(sys.platform != "linux", reason="signals a thread by its id")
def test_ctrl_c_is_heard_when_another_thread_takes_the_signal(llama, tmp_path):
    with StandInHub(llama) as hub:
        hub.fault = lambda method, path, ranged: (
            "stall" if method == "GET" and path.endswith(".safetensors") and not ranged else None
        )
        with job(hub, tmp_path) as process:
            assert hub.stalled.wait(PATIENCE_S)
            time.sleep(1)  # for the main thread to fall asleep
            os.kill(max(thread.id for thread in psutil.Process(process.pid).threads()), signal.SIGINT)
            said = process.communicate(timeout=PATIENCE_S / 4)[1]
    assert process.returncode == 130 and "Traceback" not in said


def test_a_failure_inside_xet_is_advice(llama, tmp_path):
    with StandInHub(llama) as hub:
        hub.xet = True
        with job(hub, tmp_path) as process:
            said = process.communicate(timeout=PATIENCE_S)[1]
    assert any(path.startswith("/xet/") for _, path, _ in hub.requests)
    assert process.returncode == 1 and "HF_HUB_DISABLE_XET" in said and "Traceback" not in said
