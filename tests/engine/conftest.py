import pytest

from mqtui.engine import tasks


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """Cut tiny modules into several tasks and batches, as real ones are."""
    monkeypatch.setattr(tasks, "TASK_BYTES", 12_000)
    monkeypatch.setattr(tasks, "BATCH_BYTES", 200_000)
