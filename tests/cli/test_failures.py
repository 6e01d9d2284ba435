"""Whatever goes wrong, the exit code is true, there is no traceback, and `--json` prints one object."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import group, write_preset

from mqtui.cli import inspect
from mqtui.errors import JobError, Problem

MQTUI = [sys.executable, "-m", "mqtui"]


@pytest.fixture
def failing(cli, monkeypatch):
    """Run a command whose work ends in the given exception."""

    def run(error):
        def execute(arguments):
            raise error

        monkeypatch.setattr(inspect, "execute", execute)
        return cli("inspect", "anything", "--json")

    return run


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["verify", "x", "--thorough", "--json"], "--thorough"),
        (["verify", "--js"], "SOURCE"),
        (["--json", "verify", "x"], "--json"),
        (["verfy", "x", "--json"], "verfy"),
        (["fit", "x", "--bits", "many", "--json"], "many"),
        (["--json"], "COMMAND"),
    ],
)
def test_a_usage_error_is_json_too(cli, words, named):
    outcome = cli(*words)
    (problem,) = outcome.json["problems"]
    assert (outcome.code, problem["code"]) == (2, "usage") and named in problem["message"]


@pytest.mark.parametrize(
    ("error", "exit_code", "code"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "out-of-memory"),
        (PermissionError(13, "Permission denied", "/somewhere"), 2, "path-unusable"),
        (OSError(5, "Input/output error"), 1, "io-failed"),
        (KeyError(f"hf_{'x' * 30}"), 1, "internal-error"),
    ],
)
def test_any_exception_becomes_a_problem(failing, error, exit_code, code):
    outcome = failing(error)
    assert (outcome.code, outcome.json["status"]) == (exit_code, "failed")
    assert outcome.json["problems"][0]["code"] == code and outcome.json["problems"][0]["remedy"]
    assert ("Traceback" in outcome.err) == (
        code == "internal-error"
    ) and "hf_x" not in outcome.out + outcome.err


def test_a_failure_keeps_what_was_measured_in_valid_json(failing):
    earlier = Problem("warning", "Odd.", code="odd").json()
    measured = {"status": "done", "kl": 2.5, "perplexity": float("inf"), "problems": [earlier]}
    printed = failing(JobError("Too far.", "Use more bits.", code="far", where="out", result=measured)).json
    assert (printed["status"], printed["kl"], printed["perplexity"]) == ("failed", 2.5, None)
    places = [(problem["code"], problem["place"]) for problem in printed["problems"]]
    assert places == [("far", "out"), ("odd", None)]


def test_only_the_commands_own_flags_are_named(failing):
    outcome = failing(JobError("No.", "Try another.", code="no", options=("force", "revision", "module")))
    assert outcome.err == "error: No. Try another. See --revision and --module.\n"
    assert outcome.json["problems"][0]["options"] == ["force", "revision", "module"]


def test_a_line_break_in_a_name_starts_no_line(cli, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "a\nerror: forged")
    for outcome in (cli("inspect", source), cli("inspect", source / "absent")):
        lines = (outcome.out + outcome.err).splitlines()
        assert "forged" in "".join(lines) and not any(
            line.strip().startswith("error: forged") for line in lines
        )


def test_a_name_too_long_for_any_file_is_bad_input(cli, llama):
    name = "./" + "n" * 300
    saving = ("quantize", "--input", llama, "--select", "mlp=W8A8", "--dry-run", "--save", name)
    for words in (("plan", name), ("inspect", name), ("smoke", llama, "--text", name), saving):
        assert cli(*words).code == 2


@pytest.fixture
def damaged(llama, tmp_path):
    shard = shutil.copytree(llama, tmp_path / "damaged") / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    return shard.parent


def shell(*words, redirection="", **options):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *MQTUI, *map(str, words)]
    return subprocess.run(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options)


def test_the_exit_code_is_true_when_nobody_reads(llama, damaged):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        for source, code in ((llama, 0), (damaged, 1)):
            done = shell("verify", source, stdout=pipe)
            assert (done.returncode, done.stderr) == (code, b"")
    assert shell("verify", damaged, "--json", redirection="<&- >&- 2>&-").returncode == 1
    assert shell("verify", llama, redirection=">&-").returncode == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_lost_result_is_a_failure_and_a_lost_message_is_not(llama, tmp_path):
    for words in (("verify", llama, "--json"), ("--version",)):
        done = shell(*words, redirection=">/dev/full")
        assert done.returncode == 1 and done.stderr.startswith(b"error: Standard output")
    saving = (
        "quantize",
        "--input",
        llama,
        "--select",
        "mlp=W8A8",
        "--dry-run",
        "--save",
        tmp_path / "p.toml",
    )
    assert shell(*saving, redirection="2>/dev/full").returncode == 0


def test_a_narrow_encoding_and_an_unusable_home_still_give_the_plan(llama, tmp_path):
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=str(llama))
    environment = {key: value for key, value in os.environ.items() if not key.startswith("XDG_")}
    done = shell("plan", preset, env=environment | {"PYTHONIOENCODING": "ascii", "HOME": str(preset)})
    assert (done.returncode, done.stderr) == (0, b"") and b"down_proj" in done.stdout


def on_windows(script):
    """With every library out of reach, so that the answer must come before any of them is imported."""
    pretence = "import sys; sys.platform = 'win32'; sys.argv = ['mqtui', 'plan', '--json']\n"
    command = [sys.executable, "-S", "-c", pretence + script]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_windows_is_told_what_is_supported():
    done = on_windows("from mqtui.cli.main import main")
    assert done.returncode == 2 and done.stderr.startswith("error: mqtui runs on Linux, macOS and WSL 2")
    assert json.loads(done.stdout)["problems"][0]["code"] == "unsupported-system"
    assert "InputError: mqtui runs on Linux" in on_windows("import mqtui; mqtui.load_preset").stderr
