"""An app's view of the one queue. Jobs run one at a time, since each may want all the memory there is.

No job depends on this object or its process: it only starts keepers, changes records and reads feeds.
"""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mqtui.errors import JobError, MqtuiError, from_os_error
from mqtui.events import Emit, Note, Progress, Stage, discard
from mqtui.jobs.feed import Feed
from mqtui.jobs.history import Job, earlier_path, in_order, migrate, read_job
from mqtui.jobs.keeper import start_keeper
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.record import Record, current_folder
from mqtui.jobs.recorder import cancelled
from mqtui.jobs.request import Result
from mqtui.jobs.store import Store
from mqtui.jobs.wire import REPLIES, AnyRequest, Failed, Finished
from mqtui.text import counted

_FOLLOW_INTERVAL_S = 0.1
_CLOCK_GRAIN_S = 2.0
"""A file system may give two changes this close together the same time."""


class JobQueue:
    def __init__(self, on_change: Callable[[Job], None] = lambda job: None) -> None:
        """`on_change` hears of each new state or turn. Progress comes too often: read it from the job."""
        self._store = _writable_store()
        self.jobs: list[Job] = []
        """What runs, what waits in its turn, and then the rest, newest first."""
        self._known: dict[str, Job] = {}
        self._stamps: dict[str, tuple[int, int]] = {}
        self._folder_stamp, self._folder_changed_at = 0, 0.0
        self._feeds: dict[str, Feed] = {}
        self._heard: dict[str, list[Stage | Note]] = {}
        self._listeners: dict[str, list[Emit]] = {}
        self._is_detached = False
        self._on_change: Callable[[Job], None] = lambda job: None
        migrate(self._store)
        self.refresh()
        self._on_change = on_change

    @property
    def active(self) -> list[Job]:
        return [job for job in self.jobs if job.is_active]

    @property
    def interrupted(self) -> list[Job]:
        """Those that no later job for the same places has superseded."""
        resumable = (job for job in reversed(self.jobs) if job.request.resumable)
        latest = {(job.request.kind, job.request.places[-1:]): job for job in resumable}
        return [job for job in reversed(latest.values()) if job.state == "interrupted"]

    @property
    def taken_outputs(self) -> set[Path]:
        return {job.request.output for job in self.active if isinstance(job.request, QuantizeRequest)}

    # Asking

    def submit(self, request: AnyRequest) -> Job:
        job = Job(request=request, folder=current_folder(), is_queued_by_app=True)
        self._start(job)
        return job

    async def run(self, request: AnyRequest, emit: Emit = discard) -> Result:
        """As `request.run`, once its turn has come. Cancelling this cancels the job."""
        job = Job(request=request, folder=current_folder(), is_queued_by_app=True, is_awaited=True)
        self._start(job)
        try:
            return await self.follow(job, emit)
        finally:
            with suppress(OSError, MqtuiError):
                if job.is_active and not self._is_detached:
                    self.cancel(job)
                if not request.keeps_result:
                    self._store.ending_path(job).unlink()

    async def follow(self, job: Job, emit: Emit = discard) -> Result:
        """The job's events so far and to come, and its result if kept. Cancelling this leaves it running."""
        ahead = [other for other in self.active if other.is_on_this_host]
        if job.state == "queued" and job in ahead[1:]:
            emit(Stage(message=f"Waiting for {counted(ahead.index(job), 'earlier job')}"))
        for event in (*self._heard.get(job.id, ()), *job.progress.values()):
            emit(event)
        listeners = self._listeners.setdefault(job.id, [])
        listeners.append(emit)
        try:
            while job.is_active:
                await asyncio.sleep(_FOLLOW_INTERVAL_S)
        finally:
            listeners.remove(emit)
        return self._result(job)

    def is_awaited(self, job: Job) -> bool:
        return bool(self._listeners.get(job.id))

    def has_result(self, job: Job) -> bool:
        return job.state == "done" and job.request.keeps_result and self._store.ending_path(job).exists()

    def retry(self, job: Job) -> None:
        """A resumable job finds its finished work beside the output, and carries on from it."""
        with self._changing(job) as record:
            if record and not record.is_active and record.state != "done":
                fresh = Job(
                    id=job.id,
                    request=job.request,
                    attempt=record.attempt + 1,
                    folder=record.folder,
                    log=record.log,
                    is_queued_by_app=True,
                )
                vars(job).update(vars(fresh))
                self._start(job)

    def cancel(self, job: Job) -> None:
        with self._changing(job) as record:
            if record and record.state == "queued":
                record.state = "cancelled"
                self._store.end(record)
            elif record and record.state == "running":
                record.must_stop = True
                self._store.save(record)

    def move(self, job: Job, step: int) -> None:
        """Change places with the waiting job before (-1) or after (1) it."""
        with self._changing(job):
            waiting = [record for record in self._store.active() if record.state == "queued"]
            for at, record in enumerate(waiting):
                if record.id == job.id and 0 <= at + step < len(waiting):
                    other = waiting[at + step]
                    record.turn, other.turn = other.turn, record.turn
                    self._store.save(record)
                    self._store.save(other)

    def forget(self, job: Job) -> None:
        """Only the record goes; the output stays, and so does its place in the library."""
        with self._changing(job) as record:
            if not (record or job).is_active:
                earlier_path(job.id).unlink(missing_ok=True)
                self._store.delete(job)
                self._known.pop(job.id, None)

    # Watching

    async def serve(self) -> None:
        """Keep `jobs` up to date, until cancelled."""
        while True:
            await asyncio.sleep(_FOLLOW_INTERVAL_S if self.active else 4 * _FOLLOW_INTERVAL_S)
            self.refresh()

    def refresh(self) -> None:
        ids = self._changed_on_disk() | {job.id for job in self.active}
        changed = [job for id in ids if (job := self._update(id))]
        if changed or len(self.jobs) != len(self._known):
            self.jobs = in_order(list(self._known.values()))
        for job in changed:
            self._on_change(job)

    def detach(self) -> None:
        """The app is about to end. Its jobs go on, even those that a screen waits for."""
        self._is_detached = True
        for feed in self._feeds.values():
            feed.close()
        self._feeds.clear()

    def _changed_on_disk(self) -> set[str]:
        """Every save renames a file into the folder, so the folder's time tells whether to look."""
        try:
            if (stamp := self._store.folder.stat().st_mtime_ns) != self._folder_stamp:
                self._folder_stamp, self._folder_changed_at = stamp, time.monotonic()
            elif time.monotonic() - self._folder_changed_at > _CLOCK_GRAIN_S + 1:
                return set()
            files = [entry for entry in os.scandir(self._store.folder) if entry.name.endswith(".json")]
            stamps = {file.name[:-5]: (file.inode(), file.stat().st_mtime_ns) for file in files}
        except OSError:  # a record went while it was being looked at
            return set()
        differing, self._stamps = stamps.items() ^ self._stamps.items(), stamps
        return {id for id, _ in differing}

    def _update(self, id: str) -> Job | None:
        """The job, if its state or turn has changed. Callers hold on to it, so it stays one object."""
        saved, job = read_job(self._store, id), self._known.get(id)
        if saved is None:
            if job:
                job.state = "interrupted" if job.is_active else job.state
                self._read_feed(self._known.pop(id))
            return job
        before = job and (job.state, job.turn)
        job = self._known.setdefault(id, saved)
        same_run = job.attempt == saved.attempt
        vars(job).update(vars(saved) | {"progress": job.progress if same_run else {}})
        self._read_feed(job)
        return job if before != (job.state, job.turn) else None

    def _read_feed(self, job: Job) -> None:
        feed, path = self._feeds.get(job.id), self._store.feed_path(job)
        if job.is_active and (feed is None or feed.path != path):
            feed = self._feeds[job.id] = Feed(path)
            self._heard[job.id] = []
        if feed is None:
            return
        for event in feed.news():
            if isinstance(event, Progress):
                job.progress[event.label] = event
            elif isinstance(event, Stage | Note):
                self._heard[job.id].append(event)
            for listener in self._listeners.get(job.id, ()):
                listener(event)
        if job.is_active:
            job.log = job.log + self._heard[job.id]
        else:
            self._feeds.pop(job.id).close()
            del self._heard[job.id]

    # Changing

    @contextmanager
    def _changing(self, job: Job) -> Iterator[Record | None]:
        """The record as it is now, since another app may have changed it."""
        try:
            with self._store.locked():
                yield self._store.read(job.id)
        except OSError as error:
            raise from_os_error(error) from None
        self._folder_changed_at = time.monotonic()
        self.refresh()

    def _start(self, job: Job) -> None:
        self._known[job.id] = job
        try:
            with self._store.begin(job) as feed:
                self._read_feed(job)
                start_keeper(self._store, job, feed)
        except (OSError, subprocess.CalledProcessError) as error:
            remedy = f"Make room on the disk of {self._store.folder}, or close other programs."
            failure = JobError(f"The job could not be queued: {error}.", remedy, code="not-queued")
            job.state, job.cause, job.problems = "failed", str(failure), failure.problems
            with suppress(OSError):
                self._store.end(job)
        self.jobs = in_order(list(self._known.values()))
        self._on_change(job)

    def _result(self, job: Job) -> Result:
        ending = None
        if job.state in ("done", "failed"):
            with suppress(OSError, ValueError):
                ending = REPLIES.validate_python(json.loads(self._store.ending_path(job).read_bytes()))
        if isinstance(ending, Finished):
            return ending.result
        raise ending.error() if isinstance(ending, Failed) else _without_result(job)


def _without_result(job: Job) -> MqtuiError:
    if job.problems:
        return JobError.of(job.problems)
    if job.state == "cancelled":
        return cancelled()
    if job.state == "done":
        return JobError("The job's result was not kept.", "Ask for it again.", code="result-gone")
    return JobError("The job was stopped from outside.", "Ask for it again.", code="interrupted")


def _writable_store() -> Store:
    """A home that cannot be written costs the history, but jobs still run."""
    store = Store()
    try:
        with store.locked():
            return store
    except TimeoutError:
        return store
    except OSError:
        return Store(Path(tempfile.mkdtemp(prefix="mqtui-history-")))
