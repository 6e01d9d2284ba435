import json

import httpx2
import pytest
from huggingface_hub import constants

from mqtui.engine.hardware import doctor
from mqtui.formats.registry import written_formats
from mqtui_kernels.cpu.backend import CpuBackend

TOKEN = "hf_" + "s3cret" * 6


@pytest.mark.slow
def test_every_format_is_tried_on_every_back_end_and_a_wrong_one_is_singled_out(monkeypatch):
    def decode(self, quantized, codec, *arguments, real=CpuBackend.decode):
        return real(self, quantized, codec, *arguments) * (2 if codec.block_rows > 1 else 1)

    monkeypatch.setattr(CpuBackend, "decode", decode)
    report = doctor.examine().model_dump()
    rows = {(row["backend"], row["format"]): row for row in report["kernels"] if row["device"] == "cpu"}
    assert rows.keys() == {
        (name, format) for name in ("cpu", "reference") for format in written_formats(None)
    }
    assert not rows.pop(("cpu", "fp8"))["agrees"] and not report["ok"]
    assert all(row["agrees"] and row["gb_per_s"] > 0 and row["copy_gb_per_s"] > 0 for row in rows.values())
    assert report["problems"][0]["code"] == "kernel-mismatch" and report["problems"][0]["remedy"]


@pytest.mark.parametrize(
    ("status", "state"), [(200, "logged in"), (401, "token refused"), (0, "unreachable")]
)
def test_the_login_is_tried_and_neither_token_nor_home_is_reported(monkeypatch, user_folders, status, state):
    def answer(request):
        assert request.headers["authorization"] == f"Bearer {TOKEN}"
        if not status:
            raise httpx2.ConnectError(f"no route for {TOKEN}")
        return httpx2.Response(status, json={"name": "someone"})

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HOME", str(user_folders))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(doctor, "get_session", lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    monkeypatch.setattr(doctor, "written_formats", lambda _: {})
    report = doctor.examine().model_dump()
    assert report["hub"] == state and report["ok"]
    assert not any(secret in json.dumps(report) for secret in (TOKEN, "someone", str(user_folders)))
