import os
import tempfile

import pytest

# Set before any library is imported, and inherited by subprocesses: no test sees the user's files or the Hub.
_HOME = tempfile.TemporaryDirectory(prefix="mqtui-tests-")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": _HOME.name, "HF_HUB_CACHE": f"{_HOME.name}/hub"}
os.environ |= {f"XDG_{kind}_HOME": f"{_HOME.name}/{kind}" for kind in ("CONFIG", "DATA", "STATE")}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads
os.environ.pop("HF_TOKEN", None)


@pytest.fixture(autouse=True)
def user_folders(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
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
