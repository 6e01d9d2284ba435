"""The app's side of the one job path."""

import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from support.commands import group, write_preset
from support.jobs import prelude

import mqtui
from mqtui.locations import data_folder
from mqtui.plan import destination

RELEASED = Path(__file__).parents[1] / "released/355ef14"


@pytest.mark.parametrize(
    ("output", "code"),
    [
        ("source/inside", "output-is-source"),
        ("thesis", "output-holds-other-files"),
        ("thesis/draft.txt", "output-unusable"),
        ("o" * 300, "output-too-long"),
        ("earlier", "output-not-empty"),
        ("busy", "output-taken"),
        ("new", "disk-too-small"),
    ],
    ids=lambda value: value[:24],
)
async def test_the_command_the_app_and_the_api_refuse_alike(
    start, cli, tmp_path, monkeypatch, no_device_search, output, code
):
    shutil.copytree(RELEASED / "source", tmp_path / "source")
    shutil.copytree(RELEASED / "output", tmp_path / "earlier", copy_function=shutil.copyfile)
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/draft.txt").touch()
    if code == "disk-too-small":
        monkeypatch.setattr(destination, "free_bytes", lambda path: 1000)
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model="source", output=output)

    with FileLock(destination.lock_path(tmp_path / "busy")):
        with pytest.raises(mqtui.InputError) as refusal:
            mqtui.run(mqtui.resolve(mqtui.open_checkpoint("source"), mqtui.load_preset(preset)))
        outcome = cli("run", preset, "--json")
        async with start(preset) as user:
            await user.press("ctrl+r enter")
            await user.sees("✗", "›")
            assert not user.app.queue.jobs and "--" not in user.text
            shown = user.app.screen.problems[0]

    assert refusal.value.code == outcome.json["problems"][0]["code"] == shown.code == code
    assert outcome.code == 2 and "See --output" in outcome.err and "--" not in str(refusal.value)


async def test_the_released_history_is_shown(start, llama):
    shutil.copytree(RELEASED / "jobs", data_folder() / "jobs")
    async with start(llama) as user:
        await user.press("7 z down")
        await user.sees("small-running", "interrupted", "The disk is full.", "small-done", "28.4 kB")


@pytest.mark.slow
async def test_doctor_is_in_the_palette_and_its_report_can_be_copied(start, tmp_path):
    """One format is enough here. The engine's own test tries them all."""
    one_format = (
        "import mqtui.formats.registry as r; r.written_formats = lambda *_: {'int8': r.FORMATS['int8']}"
    )
    async with start() as user:
        await user.press("ctrl+p d o c t o r")
        await user.sees("Check this machine")
        with prelude(tmp_path / "prelude", "mqtui.jobs.worker", one_format):
            await user.press("enter")
            await user.sees_whole("all checks passed", "Copy")
        await user.press("y")
        assert "cpu cpu" in user.app.clipboard and "torch==" in user.app.clipboard
        assert [(job.request.title, job.state) for job in user.app.queue.jobs] == [("Doctor", "done")]
