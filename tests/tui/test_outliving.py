"""Jobs belong to no app: real processes, ended by `kill -9`."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.commands import group, write_preset
from support.jobs import supervisors, until, workers

from mqtui.jobs.history import load_jobs
from mqtui.jobs.library import load_entries

MORTAL_RUN = Path(__file__).parents[1] / "support/mortal_run.py"
SMOKE_TEST_OFF = b"\x1b[B\x1b[B\x1b[D"  # down, down, left
# Looking for devices would cost each app a worker that imports torch.
APP = """
import asyncio, mqtui.cli.main, mqtui.jobs.devices, mqtui.tui.app
mqtui.tui.app.run_worker = lambda request: asyncio.sleep(0, mqtui.jobs.devices.Devices({"cpu": "it"}))
mqtui.cli.main.main()
"""


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._shown = descriptor, b""

    def shows(self, text):
        with suppress(BlockingIOError):
            self._shown += os.read(self._descriptor, 1 << 20)
        return text.encode() in self._shown

    async def start_job(self, keys=b""):
        for text, key in (("Modules", b"\x12"), ("Free disk", keys + b"\r")):
            await until(lambda text=text: self.shows(text))
            os.write(self._descriptor, key)


@contextmanager
def doomed_app(preset):
    """It ends as it would with its whole session: killed, and its terminal gone."""
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    settings = os.environ | {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [sys.executable, "-c", APP, preset]
    with subprocess.Popen(command, env=settings, start_new_session=True, **streams) as process:
        try:
            yield Terminal(ours)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            os.close(ours)
            os.close(theirs)


@pytest.mark.slow
async def test_two_killed_apps_and_a_killed_command_lose_nothing(start, llama, tmp_path):
    quick = {"model": str(llama), "smoke": {"max_new_tokens": 2}}
    first, second, third = (
        write_preset(tmp_path / f"{name}.toml", group("mlp", "W8A8"), output=name, **quick)
        for name in ("first", "second", "third")
    )
    with doomed_app(first) as one, doomed_app(second) as other:
        await one.start_job()
        (worker,) = await until(workers)
        worker.suspend()  # so that it is still at work when the next app looks
        await other.start_job(SMOKE_TEST_OFF)
        await until(lambda: one.shows("second") and other.shows("first"))

    # It dies with its output in place, before it can say so.
    death = [tmp_path / "marker", "SIGKILL", "mqtui.engine.io.workspace:Workspace.discard", "1", "0"]
    command = subprocess.run([sys.executable, MORTAL_RUN, *death, "run", third, "--no-smoke"])
    assert command.returncode == -signal.SIGKILL

    async with start() as user:
        await user.sees("first", "running", "second", "queued", "third", "interrupted")
        await user.press("down enter")
        await user.sees("Library", "Starting a worker")
        worker.resume()
        await user.until(lambda: user.app.queue.jobs[0].is_active and "Verifying" in user.text)
        await user.until(lambda: not user.app.queue.active)
        await user.press("1")
        await user.sees("3 results")

    states = {job.request.title: job.state for job in load_jobs()}
    assert states == {"first": "done", "second": "done", "third": "interrupted"}
    assert {entry.path.name for entry in load_entries() if entry.exists} == states.keys()
    await until(lambda: not supervisors())


WRITER = """
import sys
from mqtui.jobs.record import JobRecord
from mqtui.jobs.recorder import recording
while True:
    record = JobRecord(request={"kind": "doctor"})
    with recording(record, print) as (recorder, _):
        recorder.succeed("fine", None)
    print(record.id, flush=True)
"""


def test_writers_that_are_killed_at_any_moment_lose_no_record_and_hold_no_lock():
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE, text=True) for _ in "abc"
    ]
    finished = set()
    for writer in writers:
        with writer:
            finished |= {writer.stdout.readline().strip() for _ in range(20)}
            writer.kill()
            finished |= set(writer.stdout.read().split())
    jobs = load_jobs()
    assert len(finished) >= 60 and finished <= {job.id for job in jobs if job.state == "done"}
    assert len(jobs) <= len(finished) + 3 and not any(job.is_active for job in jobs)
