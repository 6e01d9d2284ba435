import pytest

from mqtui.engine import tasks
from mqtui.engine.direct.encoder import Encoder


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """Cut tiny modules into several tasks and batches, as real ones are."""
    monkeypatch.setattr(tasks, "TASK_BYTES", 12_000)
    monkeypatch.setattr(tasks, "BATCH_BYTES", 200_000)


@pytest.fixture
def through_torch(monkeypatch):
    """Call it to send every module the way of those that must be decoded or padded."""
    return lambda: monkeypatch.setattr(Encoder, "of", lambda entry: None)
