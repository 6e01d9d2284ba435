import time

import pytest
from huggingface_hub import constants
from support.writable_hub import WRITE_TOKEN, WritableHub


@pytest.fixture
def hub(monkeypatch):
    with WritableHub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield server
