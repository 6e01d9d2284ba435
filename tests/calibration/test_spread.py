"""Calibration over the ranks of torchrun."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.predictions import distance, ours, stock
from support.tiny import save_narrow, tensors

from mqtui import load_preset, open_checkpoint, resolve
from mqtui.engine.job import run_job
from mqtui.engine.job_models import JobOptions

MORTAL = Path(__file__).parents[1] / "support" / "mortal_run.py"
PRESET = """
version = 1
runtimes = []
kv_cache = "fp8"

[[group]]
select = ["attention"]
layers = "0"
scheme = "FP8"
method = "gptq"
transform = "awq"

[[group]]
select = ["moe.routed"]
scheme = "W4A16"
group_size = 32
method = "gptq"

[[group]]
select = ["attention"]
layers = "1"
scheme = "W8A16"
group_size = 32
method = "guided"

[calibration]
samples = 3
sequence_length = 5
"""


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1"}
    return subprocess.run(
        [*launcher, *arguments], capture_output=True, text=True, env=environment, timeout=400, check=False
    )


@pytest.mark.slow
def test_two_ranks_calibrate_as_one_does_though_one_is_killed(tmp_path):
    """With so few tokens, some experts get theirs on one rank only."""
    source, preset = save_narrow("granitemoe", tmp_path / "source"), tmp_path / "preset.toml"
    preset.write_text(PRESET)
    words = ["run", preset, "--model", source, "--output", tmp_path / "two", "--no-smoke", "--json"]
    death = [tmp_path / "killed", "SIGKILL", "mqtui.engine.calibration.state:PassState.save", "2", "1"]
    outcome = torchrun(MORTAL, *death, *words, "--device", "cpu", "--backend", "reference")
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout.splitlines()[-1])["ranks"] == 2 and (tmp_path / "killed").exists()
    assert outcome.stderr.count("Calibrating on 15 tokens, over 2 ranks") == 2
    assert "starts again" not in outcome.stderr

    options = JobOptions(output=tmp_path / "one", device="cpu", backend="reference", smoke=False)
    run_job(resolve(open_checkpoint(source), load_preset(preset)), options)
    one, two = tensors(tmp_path / "one"), tensors(tmp_path / "two")
    for name in one:
        if name.endswith(("k_scale", "v_scale", "input_scale", "layernorm.weight")):
            torch.testing.assert_close(two[name], one[name], rtol=1e-4, atol=0)
    experts = [name for name in one if "layers.0." in name and name.endswith("weight_packed")]
    assert torch.cat([(one[name] == two[name]).flatten() for name in experts]).float().mean() > 0.95
    damages = [distance(ours(tmp_path / name), stock(source)) for name in ("one", "two")]
    assert damages[1] == pytest.approx(damages[0], rel=0.1)
