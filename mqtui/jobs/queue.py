"""An app's view of the one queue. Jobs run one at a time, since each may want all the memory there is.

No job depends on this object or its process. It only starts supervisors, changes records and reads logs.
"""

import asyncio
import json
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from mqtui.errors import JobError, MqtuiError
from mqtui.events import Emit, Stage, discard
from mqtui.jobs.database import POLL_TIMEOUT_S, DatabaseError
from mqtui.jobs.event_log import LogReader, log_path
from mqtui.jobs.history import Job, in_order, read_jobs
from mqtui.jobs.migration import migrate
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.record import current_folder
from mqtui.jobs.recorder import cancelled
from mqtui.jobs.request import Request, Result
from mqtui.jobs.store import Store
from mqtui.jobs.supervisor import start_supervisor
from mqtui.jobs.wire import REPLIES, AnyRequest, Failed, Finished
from mqtui.text import counted

_FOLLOW_INTERVAL_S = 0.1


class JobQueue:
    def __init__(self, on_change: Callable[[Job], None] = lambda job: None) -> None:
        """`on_change` is called when a job's state or turn changes. Read its progress from the job."""
        self._store = _writable_store()
        self.jobs: list[Job] = []
        """Running, waiting and then ended jobs. Each stays the same object, since screens hold on to it."""
        self._known: dict[str, Job] = {}
        self._revisions: dict[str, int] = {}
        self._logs: dict[str, LogReader] = {}
        self._listeners: dict[str, list[Emit]] = defaultdict(list)
        self._is_detached = False
        self._on_change: Callable[[Job], None] = lambda job: None
        self.refresh()
        self._on_change = on_change

    @property
    def active(self) -> list[Job]:
        return [job for job in self.jobs if job.is_active]

    @property
    def interrupted(self) -> list[Job]:
        """The interrupted jobs that no later job for the same output has superseded."""
        resumable = (job for job in reversed(self.jobs) if job.request.resumable)
        latest = {(job.request.kind, job.request.places[-1:]): job for job in resumable}
        return [job for job in reversed(latest.values()) if job.state == "interrupted"]

    @property
    def taken_outputs(self) -> set[Path]:
        return {job.request.output for job in self.active if isinstance(job.request, QuantizeRequest)}

    # Asking

    def submit(self, request: AnyRequest, is_awaited: bool = False) -> Job:
        job = Job(request=request, folder=current_folder(), is_queued_by_app=True, is_awaited=is_awaited)
        self._start(job)
        self._announce([job])
        return job

    async def run(self, request: Request[Result], emit: Emit = discard) -> Result:
        """As `request.run`, once its turn has come. Cancelling this cancels the job."""
        job = self.submit(cast(AnyRequest, request), is_awaited=True)
        try:
            return request.parse_result(await self.follow(job, emit))
        finally:
            with suppress(DatabaseError):
                if job.is_active and not self._is_detached:
                    self.cancel(job)
                if not request.keeps_result:
                    self._store.delete_result(job.id)

    async def follow(self, job: Job, emit: Emit = discard) -> dict[str, Any]:
        """The job's events so far and to come, and its result if kept. Cancelling this leaves it running."""
        ahead = [other for other in self.active if other.is_on_this_host]
        if job.state == "queued" and job in ahead[1:]:
            emit(Stage(message=f"Waiting for {counted(ahead.index(job), 'earlier job')}"))
        if log := self._logs.get(job.id):
            for event in (*log.messages, *log.progress.values()):
                emit(event)
        listeners = self._listeners[job.id]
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
        with suppress(DatabaseError):
            return job.state == "done" and job.request.keeps_result and self._store.has_result(job.id)
        return False

    # Changing. Each reads the record again within its transaction, since another app may have changed it.

    def retry(self, job: Job) -> None:
        """A resumable job finds its finished work beside the output, and carries on from it."""
        with self._store.transaction(write=True):
            record = self._store.read(job.id)
            if record and not record.is_active and record.state != "done":
                kept = record.model_dump(include={"id", "request", "folder", "log"})
                vars(job).update(vars(Job(**kept, attempt=record.attempt + 1, is_queued_by_app=True)))
                self._start(job)
        self._announce([job])

    def cancel(self, job: Job) -> None:
        with self._store.transaction(write=True):
            record = self._store.read(job.id)
            if record and record.state == "queued":
                record.state = "cancelled"
                self._store.end(record)
            elif record and record.state == "running":
                record.must_stop = True
                self._store.save(record)
        self.refresh()

    def move(self, job: Job, step: int) -> None:
        """Change places with the waiting job before (-1) or after (1) it."""
        with self._store.transaction(write=True):
            waiting = [record for record in self._store.queue() if record.state == "queued"]
            for at, record in enumerate(waiting):
                if record.id == job.id and 0 <= at + step < len(waiting):
                    other = waiting[at + step]
                    record.turn, other.turn = other.turn, record.turn
                    self._store.save(record)
                    self._store.save(other)
        self.refresh()

    def forget(self, job: Job) -> None:
        """Delete only the record. The output stays, and so does its entry in the library."""
        with self._store.transaction(write=True):
            if not (self._store.read(job.id) or job).is_active:
                self._store.delete(job.id)
                self._known.pop(job.id, None)
        self.refresh()

    def _start(self, job: Job) -> None:
        self._known[job.id] = job
        try:
            with self._store.begin(job) as log:
                self._read_log(job)
                start_supervisor(self._store, job, log)
        except (DatabaseError, OSError, subprocess.CalledProcessError) as error:
            cause = f"The job could not be queued: {error}."
            failure = JobError(cause, "Close other programs, and try again.", code="not-queued")
            failure = error if isinstance(error, DatabaseError) else failure
            job.state, job.cause, job.problems = "failed", str(failure), failure.problems
            with suppress(DatabaseError):
                self._store.end(job)

    # Watching

    async def serve(self) -> None:
        """Keep `jobs` up to date, until cancelled."""
        while True:
            await asyncio.sleep(_FOLLOW_INTERVAL_S if self.active else 4 * _FOLLOW_INTERVAL_S)
            self.refresh(POLL_TIMEOUT_S)

    def refresh(self, timeout_s: float | None = None) -> None:
        store = Store(self._store.folder, timeout_s)
        try:
            revisions = store.revisions()
            ids = {id for id, _ in revisions.items() ^ self._revisions.items()}
            ids |= {job.id for job in self.active}  # a job that dies leaves its revision as it is
            saved = {job.id: job for job in read_jobs(store, ids)}
        except DatabaseError:  # the next change that the user asks for reports it
            return
        self._revisions = revisions
        changed = [job for id in ids if (job := self._update(id, saved.get(id)))]
        if changed or len(self.jobs) != len(self._known):
            self._announce(changed)

    def detach(self) -> None:
        """The app is about to end. Its jobs go on, even those that a screen waits for."""
        self._is_detached = True
        while self._logs:
            self._logs.popitem()[1].close()

    def _announce(self, changed: list[Job]) -> None:
        self.jobs = in_order(list(self._known.values()))
        for job in changed:
            self._on_change(job)

    def _update(self, id: str, saved: Job | None) -> Job | None:
        """Bring the job up to date, and return it if its state or turn has changed."""
        job = self._known.get(id)
        if saved is None:
            if job:
                job.state = "interrupted" if job.is_active else job.state
                self._read_log(self._known.pop(id))
            return job
        before = job and (job.state, job.turn)
        job = self._known.setdefault(id, saved)
        vars(job).update(vars(saved))
        self._read_log(job)
        return job if before != (job.state, job.turn) else None

    def _read_log(self, job: Job) -> None:
        log, path = self._logs.get(job.id), log_path(self._store.folder, job)
        if job.is_active and (log is None or log.path != path):
            log = self._logs[job.id] = LogReader(path)
        if log is None:
            return
        for event in log.read():
            for listener in self._listeners[job.id]:
                listener(event)
        if job.is_active:
            job.log, job.progress = job.log + log.messages, log.progress
        else:
            self._logs.pop(job.id).close()

    def _result(self, job: Job) -> dict[str, Any]:
        reply = None
        if job.state in ("done", "failed"):
            with suppress(ValueError):
                reply = REPLIES.validate_python(json.loads(self._store.result(job.id)))
        if isinstance(reply, Finished):
            return reply.result
        raise reply.error() if isinstance(reply, Failed) else _without_result(job)


def _without_result(job: Job) -> MqtuiError:
    if job.problems:
        return JobError.of(job.problems)
    if job.state == "cancelled":
        return cancelled()
    if job.state == "done":
        return JobError("The job's result was not kept.", "Ask for it again.", code="result-gone")
    return JobError("The job was stopped from outside.", "Ask for it again.", code="interrupted")


def _writable_store() -> Store:
    """Where the home cannot be written, the queue lives in a temporary folder, so that jobs still run."""
    store = Store()
    try:
        migrate(store)
        store.require_writable()
    except DatabaseError as error:
        if error.code == "database-unwritable":
            return Store(Path(tempfile.mkdtemp(prefix="mqtui-history-")))
        if error.code != "database-busy":  # the app can browse and plan until the lock is released
            raise
    return store
