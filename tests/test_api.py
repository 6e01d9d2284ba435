import subprocess
import sys
from importlib.metadata import version

import pytest

import mqtui


def test_fit_is_the_function_whichever_is_imported_first():
    script = "import mqtui.fit.options, mqtui; print(mqtui.fit.__module__, mqtui.__version__)"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert said.stdout.split() == ["mqtui.api", version("mqtui")]


def test_a_fit_runs_within_its_budget_and_reports_progress(llama, tmp_path):
    fitted, events = mqtui.fit(llama, size="400KB", weights_only=True), []
    result = mqtui.run(fitted, tmp_path / "out", smoke=False, progress=events.append)
    assert 300_000 < result["output"]["size_bytes"] <= 400_000
    last = [event for event in events if event.kind == "progress"][-1]
    assert last.done == last.total > 0
    assert mqtui.fit(llama, bits=7, weights_only=True).bits_per_weight <= 7


@pytest.mark.parametrize("given", [{}, {"size": 1, "bits": 4}, {"bits": -1}, {"bits": 6, "effort": "heroic"}])
def test_a_fit_explains_bad_arguments(given, llama):
    with pytest.raises(mqtui.InputError):
        mqtui.fit(llama, **given)
