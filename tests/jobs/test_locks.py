"""Another process holds the database's lock, as a suspended mqtui does."""

import asyncio
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest
from support.commands import group, plan, quantize
from support.jobs import serving, until, workers, workers_held

from mqtui.events import Note, discard
from mqtui.jobs.database import Database, DatabaseError
from mqtui.jobs.history import Job, load_jobs
from mqtui.jobs.library import load_entries
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.queue import JobQueue
from mqtui.jobs.record import JobRecord
from mqtui.jobs.recorder import recording
from mqtui.jobs.results import rename_result
from mqtui.jobs.smoke import SmokeRequest
from mqtui.jobs.store import Store


@contextmanager
def locked(mode="EXCLUSIVE"):
    """An exclusive lock keeps everyone out. An immediate one lets readers in."""
    Database().require_writable()
    with closing(sqlite3.connect(Database().path, isolation_level=None)) as connection:
        connection.execute(f"BEGIN {mode}")
        yield


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("mqtui.jobs.database._BUSY_TIMEOUT_S", 0.01)


async def test_neither_a_running_command_nor_the_app_waits_for_the_lock():
    async with serving():
        with recording(JobRecord(request={"kind": "doctor"}), discard) as (recorder, emit):
            with locked():
                started_at = time.monotonic()
                emit(Note(message="Working"))
                await asyncio.sleep(1)
                assert time.monotonic() - started_at < 9  # one ordinary wait takes 10 s
            recorder.succeed("fine", None)
    assert [job.state for job in load_jobs()] == ["done"]


@pytest.mark.slow
async def test_a_queued_job_saves_its_end_however_long_the_lock_is_held(tmp_path):
    async with serving() as queue:
        with workers_held(tmp_path / "hold"):
            job = queue.submit(SmokeRequest(model=str(tmp_path / "absent")))
            await until(workers)
        with locked("IMMEDIATE"):
            await until(lambda: not workers())
            await asyncio.sleep(11)  # longer than any other process waits
        await until(lambda: not queue.active)
    assert job.state == "failed" and "does not exist" in job.cause


def test_the_app_opens_and_settles_a_dead_job_once_the_lock_is_released(impatient):
    Store().begin(Job(request=SmokeRequest(model="org/name"), state="running")).close()
    with locked("IMMEDIATE"):
        queue = JobQueue()
    queue.refresh()
    assert [job.state for job in queue.jobs] == ["interrupted"]
    assert Store().read(queue.jobs[0].id).state == "interrupted"


def test_a_result_that_cannot_enter_the_library_is_reported(cli, llama, tmp_path, impatient):
    events = []
    with locked("IMMEDIATE"):
        QuantizeRequest.of(plan(llama, group("mlp", "W8A8")), tmp_path / "out", smoke=False).run(
            events.append
        )
        adding = cli("list", "--add", tmp_path / "out", "--json")
    assert "not in the library" in events[-1].message
    assert (adding.code, adding.json["problems"][0]["code"]) == (1, "database-busy")


def test_a_rename_that_cannot_be_saved_keeps_the_entry(llama, tmp_path, impatient, monkeypatch):
    quantize(llama, tmp_path / "out", group("mlp", "W8A8"))
    (entry,), dropped = load_entries(), []
    monkeypatch.setattr("mqtui.jobs.results.drop_entry", dropped.append)
    with locked("IMMEDIATE"), pytest.raises(DatabaseError):
        rename_result(entry, "new")
    assert not dropped
