"""`verify --with`, against this interpreter's transformers and against stand-in installations."""

import importlib
import sys
import venv
from unittest.mock import patch

import pytest
import transformers
from support import tiny
from support.commands import group, quantize

import mqtui
from mqtui.runtimes.loader_probe import Headers, LoaderProbe
from mqtui.runtimes.probe.__main__ import describe


@pytest.fixture(scope="module")
def probe():
    with LoaderProbe(sys.executable, "transformers") as started:
        yield started


@pytest.fixture
def bare(tmp_path):
    """An environment with no packages."""
    venv.create(tmp_path / "bare")
    return tmp_path / "bare"


@pytest.mark.parametrize(
    ("name", "select", "scheme", "status"),
    [
        ("llama", "linear", "W4A16", "loads"),
        ("qwen3_moe", "linear", "W4A16", "loads"),
        ("qwen3_moe", "moe", "W8A8", "refuses"),
        ("granitemoe", "moe", "W4A16", "loads wrong"),
        ("whisper", "linear", "W8A16", "refuses"),
    ],
)
def test_headers_alone_show_what_transformers_does(probe, family, tmp_path, name, select, scheme, status):
    output = mqtui.open_checkpoint(quantize(family(name).name, tmp_path / "out", group(select, scheme)))
    answer = probe.ask(Headers.stored(output))
    assert answer.status == status, answer.reason
    assert mqtui.verify(output, values=False).verdicts["transformers"].status == status


def test_a_missing_tensor_fails_the_verification(cli, llama, tmp_path):
    weights = {name: tensor for name, tensor in tiny.tensors(llama).items() if name != "model.norm.weight"}
    outcome = cli("verify", tiny.rewrite(llama, tmp_path, weights), "--with", sys.executable, "--json")
    verdict = outcome.json["runtimes"]["transformers"]
    assert (outcome.code, verdict["verdict"], verdict["basis"]) == (1, "loads wrong", "installed")
    assert "model.norm.weight" in verdict["reason"] and verdict["version"] == transformers.__version__


def test_a_version_that_the_probe_cannot_drive_is_unknown(cli, llama, bare):
    (packages,) = bare.glob("lib/*/site-packages")
    (packages / "vllm.py").touch()
    (packages / "vllm-9.9.dist-info").mkdir()
    (packages / "vllm-9.9.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    outcome = cli("verify", llama, "--with", bare, "--json")
    verdict = outcome.json["runtimes"]["vllm"]
    assert (outcome.code, verdict["verdict"], verdict["version"]) == (0, "unknown", "9.9")
    assert [problem["code"] for problem in outcome.json["problems"]] == ["runtime-unknown"]


@pytest.mark.parametrize("folder", ["env", "runtime", "throughput"])
@pytest.mark.parametrize(
    ("entered", "status", "where"),
    [("runtime.models", "refuses", "runtime/models.py:2"), ("helper.ops", "unknown", "helper/ops.py:1")],
)
def test_a_fault_is_placed_whatever_the_environment_is_called(
    tmp_path, monkeypatch, folder, entered, status, where
):
    for path, text in (
        ("runtime/models.py", "from helper import ops\ndef load(): ops.load()\n"),
        ("helper/ops.py", "def load(): raise ValueError('bad shape')\n"),
    ):
        (tmp_path / folder / path).parent.mkdir(parents=True)
        (tmp_path / folder / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / folder)
    with patch.dict(sys.modules), pytest.raises(ValueError) as caught:
        importlib.import_module(entered).load()
    assert describe(caught.value, "runtime") == {
        "status": status,
        "error": "ValueError: bad shape",
        "where": where,
    }


def test_an_interpreter_without_a_runtime_is_bad_input(cli, llama, bare):
    outcome = cli("verify", llama, "--with", bare / "bin" / "python", "--json")
    assert (outcome.code, outcome.json["problems"][0]["code"]) == (2, "no-runtime")


@pytest.mark.parametrize("program", ["no-such-python", "false", "", __file__])
def test_what_is_no_python_is_bad_input(cli, llama, program):
    outcome = cli("verify", llama, "--with", program, "--json")
    assert (outcome.code, outcome.json["problems"][0]["code"]) == (2, "not-python")
