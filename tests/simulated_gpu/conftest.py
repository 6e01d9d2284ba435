"""Tests on two simulated GPUs. They need a process of their own, which `engine/test_gpu.py` starts:

TRITON_INTERPRET=1 CT_ENFORCE_EAGER=1 CUDA_VISIBLE_DEVICES= ./dev pytest tests/simulated_gpu
"""

import gc
import os

import pytest

if not os.environ.get("TRITON_INTERPRET"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The interpreter takes a millisecond for a few dozen weights."""
    from support import tiny

    folder = tmp_path_factory.mktemp("models") / "small"
    return tiny.save("llama", folder, hidden_size=64, intermediate_size=64, num_hidden_layers=1)


@pytest.fixture(scope="session")
def _installed(small, llama):
    from support import simulated_cuda

    simulated_cuda.install()
    return simulated_cuda


@pytest.fixture(autouse=True)
def cards(_installed):
    gc.collect()
    _installed.cards[:] = [_installed.Card(), _installed.Card()]
    return _installed.cards


@pytest.fixture
def run(tmp_path, cli, llama, monkeypatch):
    """Run groups as a job, by default on the second card, with a short smoke test."""
    from support.commands import write_preset

    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 8)

    def run(*groups, flags=(), model=llama, output="out", device="cuda:1", **keys):
        keys = {"model": str(model), "runtimes": [], "smoke": {"max_new_tokens": 3}} | keys
        preset = write_preset(tmp_path / "preset.toml", *groups, **keys)
        return cli("run", preset, "--output", tmp_path / output, "--device", device, "--json", *flags)

    return run
