import pytest
from support.commands import group, plan

from mqtui.engine.steps import QUANTIZING, numbering
from mqtui.events import Progress


@pytest.mark.parametrize(
    ("method", "smoke", "title"),
    [
        ("guided", True, "Step 4 of 6: Quantizing"),
        ("gptq", False, "Step 3 of 3: Quantizing"),
        ("mse", True, "Step 1 of 3: Quantizing"),
        ("mse", False, "Quantizing"),
    ],
)
def test_a_bar_says_which_of_the_jobs_steps_it_measures(llama, method, smoke, title):
    events = []
    emit = numbering(plan(llama, group("mlp", "W8A16", method=method)), smoke, events.append)
    for label in (QUANTIZING, "Downloading"):
        emit(Progress(label=label, done=1, total=2))
    assert [event.title for event in events] == [title, "Downloading"]
