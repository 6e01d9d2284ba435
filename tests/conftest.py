import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Set before any library is imported, and inherited by subprocesses: no test sees the user's files or the Hub.
_HOME = tempfile.TemporaryDirectory(prefix="mqtui-tests-")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": _HOME.name, "HF_HUB_CACHE": f"{_HOME.name}/hub"}
os.environ |= {f"XDG_{kind}_HOME": f"{_HOME.name}/{kind}" for kind in ("CONFIG", "DATA", "STATE")}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads
os.environ.pop("HF_TOKEN", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every subprocess would compile mqtui again
gc.set_threshold(100_000)  # as the command does
atexit.register(gc.unfreeze)  # Triton reports objects that are never collected as leaks


def pytest_collection_modifyitems(items):
    """An idle xdist worker takes tests from the end of another's list, so the slow ones go to its start."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("MQTUI_SLOW_TESTS"):
        pytest.skip("set MQTUI_SLOW_TESTS=1 to run it")


@pytest.fixture(autouse=True)
def quick_garbage_collection(monkeypatch):
    """Let the collector scan only the objects that this test makes.

    Jobs and the app ask for full collections, each of which would spend half a second on the objects of
    torch, transformers and pytest.
    """
    gc.collect()
    gc.freeze()
    monkeypatch.setattr(gc, "unfreeze", lambda: None)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and a job syncs some dozens of times."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def roomy_disk(monkeypatch):
    """Plans for the twins of large models must not depend on the space that this machine has."""
    usage = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=10**13))


@pytest.fixture(autouse=True)
def no_time_to_calibrate(request, monkeypatch):
    """The method `auto` rounds plainly, except in the tests that are marked as being about it."""
    if not request.node.get_closest_marker("auto"):
        monkeypatch.setattr("mqtui.plan.auto.MOST_CALIBRATION_S", 0)


@pytest.fixture(autouse=True)
def user_folders(monkeypatch):
    home = Path(tempfile.mkdtemp(dir=_HOME.name, prefix="home"))
    for kind in ("CACHE", "CONFIG", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
    yield home
    if (history := home / "data/mqtui/history").exists():
        from support.jobs import stop_jobs

        stop_jobs(history)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny random Llama with a tokenizer. Shared, so copy it before changing it."""
    from support import tiny

    return tiny.save("llama", tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""
    from support.commands import Outcome

    from mqtui.cli.main import main

    def run(*words):
        capsys.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run
