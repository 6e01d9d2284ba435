from mqtui.cli import console
from mqtui.events import Progress


def test_the_time_left_is_from_the_whole_run_however_long_a_step_takes(monkeypatch, capsys):
    """A block of a large model takes minutes, and the machine may be busy with something else for a while."""
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("rich.console.monotonic", lambda: now[0])
    with console.progress_display() as emit:
        for done, now[0] in enumerate((0, 100, 200, 300, 700)):
            emit(Progress(label="Rounding", done=done, total=10, unit="blocks"))
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "Rounding: 3/10 blocks, 0:11:40 left",
        "Rounding: 4/10 blocks, 0:20:00 left",
    ]
