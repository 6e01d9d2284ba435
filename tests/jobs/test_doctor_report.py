import sys

import pytest

from mqtui.engine.hardware import doctor
from mqtui.engine.hardware.report import KernelReport
from mqtui.errors import Problem
from mqtui.jobs.redaction import without_secrets


@pytest.fixture
def failing_kernel(monkeypatch):
    """The CPU back end fails on int8, in words that quote a token. Nothing is compiled."""

    def try_format(format, backend, device):
        row = {"backend": backend, "device": str(device), "format": format.name}
        if (backend, format.name) != ("cpu", "int8"):
            return KernelReport(**row, agrees=True, gb_per_s=1.25, copy_gb_per_s=9.5), []
        problem = Problem("error", "It said made-up-token.", "Use other kernels.", code="kernel-mismatch")
        return KernelReport(**row), [problem]

    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    monkeypatch.setattr(doctor, "try_format", try_format)


def test_a_failed_check_exits_1_with_its_remedy_and_without_the_token(cli, failing_kernel):
    text, as_json = cli("doctor"), cli("doctor", "--json")
    assert text.code == as_json.code == 1 and "made-up-token" not in text.out + text.err + as_json.out
    rows = {tuple(line.split()[:2]): line.split()[2:] for line in text.out.splitlines()}
    assert rows["cpu", "cpu"][:3] == ["1.25", "FAILED", "1.25"] and rows["cpu", "cpu"][-1] == "9.5"
    assert "Use other kernels." in text.out and text.out.endswith("\nResult    1 check failed\n")
    assert {"backend", "device", "format", "agrees", "gb_per_s"} <= as_json.json["kernels"][0].keys()


def test_a_broken_install_is_a_finding(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, doctor.__name__, None)
    outcome = cli("doctor", "--json")
    assert (outcome.code, outcome.json["ok"], outcome.json["problems"][0]["code"]) == (
        1,
        False,
        "broken-install",
    )


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"token hf_{'Ab1' * 11} refused", "token [hidden] refused"),
        (f"hf_oauth_{'Ab1' * 11}.{'Cd2' * 9}-x", "[hidden]"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer [hidden]"),
        ("via http://me:p@ss@proxy:80/", "via http://[hidden]@proxy:80/"),
        ("'https://cdn/file?Expires=1&Signature=x'", "'https://cdn/file?[hidden]'"),
        ("hf_quant_config.json of org/name@main", "hf_quant_config.json of org/name@main"),
    ],
)
def test_secrets_are_hidden_and_names_are_not(text, kept):
    assert without_secrets(text) == kept
