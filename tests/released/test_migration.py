"""The history and the library of each release, copied into the database."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from released.matching import holds
from support.commands import digests

from mqtui.atomic import write_cache
from mqtui.errors import JobError
from mqtui.events import Stage
from mqtui.jobs.event_log import log_path, open_locked
from mqtui.jobs.history import load_jobs
from mqtui.jobs.library import load_entries
from mqtui.jobs.queue import JobQueue
from mqtui.jobs.record import JobRecord, json_line
from mqtui.jobs.results import delete_result
from mqtui.jobs.store import Store
from mqtui.locations import aliased_path, cache_folder, data_folder

FIRST, SECOND = Path(__file__).parent / "355ef14/jobs", Path(__file__).parent / "1146c85/data"
DONE = "fb645384de154bed8548b3c226721c76"


def install(source, name=""):
    return shutil.copytree(source, data_folder() / name, copy_function=shutil.copyfile, dirs_exist_ok=True)


def edit(path, /, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(content))
    return content


def stored(model):
    return json.loads(json_line(model))


def test_history_1_opens_whole():
    folder = install(FIRST, "jobs")
    jobs = load_jobs()
    assert [job.state for job in jobs] == ["interrupted", "failed", "done"]
    assert [job.can_resume for job in jobs] == [True, True, False]
    for job in jobs:
        assert [group.scheme for group in job.request.recipe.preset.groups] == ["W4A16", "W8A8"]
        released = json.loads((FIRST / f"{job.id}.json").read_text())
        del released["owner"], released["version"]
        assert holds(stored(Store().read(job.id)), released | {"state": job.state})
    assert digests(folder) == digests(FIRST)
    assert load_jobs() == jobs
    (entry,) = load_entries()
    assert (str(entry.path), entry.model, entry.exists) == ("/models/small-done", "/models/source", False)
    assert (entry.outcome.size_bytes, entry.created_at) == (28400, 1798000000)
    assert entry.options == {"device": "auto", "trust_remote_code": False}


def test_history_3_and_library_1_open_whole(cli):
    folder = install(SECOND)
    listed = json.loads((SECOND.parent / "interface.json").read_text())["listed"]
    listed["results"][0]["exists"] = False  # its folder was on the machine that made the sample
    assert holds(cli("list", "--json").json, listed)
    for path in (SECOND / "history").iterdir():
        released = json.loads(path.read_text())
        del released["pid"], released["version"]
        assert holds(stored(Store().read(path.stem)), released)
    (entry,), (path,) = load_entries(), (SECOND / "library").iterdir()
    assert holds(stored(entry) | {"version": 1}, json.loads(path.read_text()))
    assert aliased_path("local:a610df18df5977f1/source") == Path("/models/source")
    assert digests(SECOND).items() <= digests(folder).items()


def test_an_entry_keeps_what_was_read_from_its_manifest():
    (path,) = (install(SECOND) / "library").iterdir()
    written = edit(path, stamp="1:2:3", fingerprint="abc", original="def", path="/models/caf\udce9")
    (entry,) = load_entries()
    kept = stored(entry) | {"version": 1}
    assert kept.pop("outcome").items() >= written.pop("outcome").items()
    assert kept.items() >= written.items()


async def test_a_comparisons_result_is_kept():
    history = install(SECOND) / "history"
    edit(history / f"{DONE}.json", request={"kind": "compare", "candidates": ["a"]}, outcome=None)
    (history / "results").mkdir()
    (history / "results" / f"{DONE}.json").write_text('{"kind": "finished", "result": {"kl": 0.5}}')
    queue = JobQueue()
    assert queue.has_result(queue.jobs[1])
    assert await queue.follow(queue.jobs[1]) == {"kl": 0.5}


def test_the_later_copy_of_a_job_or_an_entry_wins():
    install(FIRST, "jobs")
    failed = "0" * 31 + "2"
    retried = shutil.copy(
        install(SECOND) / "history" / f"{DONE}.json", data_folder() / f"history/{failed}.json"
    )
    edit(retried, id=failed, attempt=2)
    assert [(job.state, job.attempt) for job in load_jobs() if job.id == failed] == [("done", 2)]
    assert [entry.recipe.label for entry in load_entries()] == ["small"]


def test_what_is_forgotten_or_deleted_does_not_come_back():
    install(FIRST, "jobs")
    install(SECOND)
    queue = JobQueue()
    assert len(queue.jobs) == 5
    for job in list(queue.jobs):
        queue.forget(job)
    delete_result(*load_entries())
    assert (load_jobs(), load_entries()) == ([], [])


def test_a_job_of_history_2_is_left_to_its_app_while_that_lives():
    path, me = max(install(FIRST, "jobs").iterdir()), psutil.Process()
    edit(path, version=2, owner={"pid": me.pid, "started_at": me.create_time()})
    assert [job.state for job in load_jobs()] == ["failed", "done"]
    edit(path, owner={"pid": me.pid, "started_at": 1.0})
    assert [job.request.title for job in JobQueue().interrupted] == ["small-running"]


def test_a_job_of_history_3_is_left_to_its_process_and_keeps_its_log_if_that_dies():
    running = JobRecord(**edit(install(SECOND) / "history" / f"{DONE}.json", state="running", log=[]))
    with open_locked(log_path(data_folder(), running)) as log:
        log.write(json_line(Stage(message="Verifying")).encode())
        assert [job.state for job in load_jobs()] == ["failed"]
    assert [(job.state, job.log) for job in load_jobs()][1:] == [
        ("interrupted", [Stage(message="Verifying")])
    ]


def test_damaged_files_and_unknown_versions_are_passed_over():
    install(FIRST, "jobs")
    install(SECOND)
    edit(data_folder() / "history" / f"{DONE}.json", version=99)
    damaged = [b"", b"{", b"\xff", b"[]", b'{"version": 1}', b'{"version": 1, "path": 5}', b"[" * 10**5]
    for folder in ("jobs", "history", "library"):
        for number, content in enumerate(damaged):
            (data_folder() / folder / f"{number}.json").write_bytes(content)
    assert (len(load_jobs()), len(load_entries())) == (4, 1)


MIGRATING = """
import os, signal, sys
from mqtui.jobs import migration
from mqtui.jobs.database import Database

copy, copied = migration._copy, []
def watched(*arguments):
    copy(*arguments)
    copied.append(arguments)
    if len(copied) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
migration._copy = watched
print("ready", flush=True)
sys.stdin.read()
migration.migrate(Database())
print(len(copied))
"""


def migrating(killed_after):
    command = [sys.executable, "-c", MIGRATING, str(killed_after)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_killed_migration_copies_nothing_and_two_at_once_copy_each_file_once():
    install(FIRST, "jobs")
    install(SECOND)
    killed = migrating(killed_after=4)
    killed.communicate()
    assert (killed.returncode, Store().revisions()) == (-signal.SIGKILL, {})

    with migrating(0) as one, migrating(0) as other:
        with Store().transaction(write=True):  # both find the files pending before either may write
            for process in (one, other):
                process.stdout.readline()
                process.stdin.close()
        assert sorted(int(process.stdout.read()) for process in (one, other)) == [0, 6]
    assert (len(load_jobs()), len(load_entries())) == (5, 1)


@pytest.mark.parametrize(
    "damage", [lambda data: b"not SQLite" * 99, lambda data: data[:4096] + b"\xff" * 4096]
)
def test_a_damaged_database_is_named_and_stops_no_job(cli, tmp_path, damage):
    install(SECOND)
    load_jobs()
    path = Store().path
    path.write_bytes(damaged := damage(path.read_bytes()))
    listing = cli("list", "--json")
    assert (listing.code, listing.json["problems"][0]["code"]) == (1, "database-damaged")
    with pytest.raises(JobError, match=f"{path}.*Move that file away"):
        JobQueue()
    job = cli("run", SECOND.parent / "small.toml", "--output", tmp_path / "out", "--no-smoke")
    assert job.code == 0
    assert "will not be recorded" in job.err
    assert path.read_bytes() == damaged
    path.unlink()
    assert len(cli("list", "--add", tmp_path / "out", "--json").json["results"]) == 2


def test_the_disk_is_freed_even_if_the_history_cannot_be_copied(cli):
    install(SECOND)
    Store().path.symlink_to(data_folder() / "no/such/folder")
    write_cache(cache_folder() / "fit" / ("a" * 64), b"1234")
    assert cli("list", "--json").json["problems"][0]["code"] == "database-unwritable"
    assert cli("clean", "--only", "cache", "--yes", "--json").json["freed_bytes"] == 20


def test_the_database_of_a_later_release_is_refused(cli):
    with Store().transaction(write=True) as connection:
        connection.execute("PRAGMA user_version = 2")
    assert cli("list", "--json").json["problems"][0]["code"] == "database-too-new"
