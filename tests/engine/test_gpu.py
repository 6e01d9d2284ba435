import faulthandler
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import tiny
from support.commands import digests, group, write_preset

SIMULATED = Path(__file__).parents[1] / "simulated_gpu"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.hip), reason="simulates CUDA, on Linux")
def test_on_simulated_gpus(tmp_path):
    """The simulation changes torch for good, so its tests get a process, from which real GPUs are hidden."""
    faulthandler.cancel_dump_traceback_later()  # the time limit applies to each of those tests instead
    environment = os.environ | {"TRITON_INTERPRET": "1", "CT_ENFORCE_EAGER": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", SIMULATED, f"--basetemp={tmp_path / 'inner'}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "W4A16_ASYM"), ("llama", "NVFP4A16"), ("gpt_oss", "W8A8")]
)
def test_a_job_on_the_gpu_writes_what_the_cpu_does(tmp_path, cli, family, scheme):
    source = tiny.save(family, tmp_path / "source")
    preset = write_preset(tmp_path / "p.toml", group("linear", scheme, method="rtn"), model=str(source))
    on_gpu = cli("run", preset, "--output", tmp_path / "gpu", "--device", "all", "--json").json
    assert on_gpu["backend"] == "triton" and on_gpu["smoke"]["kl"] < 0.05
    assert cli("run", preset, "--output", tmp_path / "cpu", "--device", "cpu", "--no-smoke").code == 0
    assert digests(tmp_path / "gpu")["model.safetensors"] == digests(tmp_path / "cpu")["model.safetensors"]
