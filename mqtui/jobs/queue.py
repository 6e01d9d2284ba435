"""Jobs run one at a time, oldest first: each may want all the memory there is."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mqtui.errors import JobError, MqtuiError
from mqtui.events import Emit, Event, Note, Progress, Stage, discard
from mqtui.jobs.history import Job, Owner, State, delete_job, load_jobs, save_job
from mqtui.jobs.process import run_worker
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.request import Outcome, Result
from mqtui.jobs.wire import AnyRequest
from mqtui.text import counted


class Written(NamedTuple):
    """A checkpoint that a job has finished."""

    request: QuantizeRequest
    outcome: Outcome


class _Caller(NamedTuple):
    emit: Emit
    answer: asyncio.Future[Result]


class JobQueue:
    def __init__(self, on_change: Callable[[Job], None] = lambda job: None) -> None:
        """`on_change` hears of each new state. Progress comes too often for that: read it from the job."""
        self.jobs = load_jobs()
        """Newest first."""
        self._on_change = on_change
        self._wake = asyncio.Event()
        self._worker: asyncio.Task[Result] | None = None
        self._callers: dict[str, _Caller] = {}

    @property
    def active(self) -> list[Job]:
        return [job for job in self.jobs if job.is_active]

    @property
    def interrupted(self) -> list[Job]:
        return [job for job in self.jobs if job.state == "interrupted" and job.can_resume]

    @property
    def taken_outputs(self) -> set[Path]:
        return {job.request.output for job in self.active if isinstance(job.request, QuantizeRequest)}

    def written_from(self, model: str) -> list[Written]:
        return [
            Written(job.request, job.outcome)
            for job in self.jobs
            if job.outcome and isinstance(job.request, QuantizeRequest) and job.request.recipe.model == model
        ]

    def submit(self, request: AnyRequest) -> Job:
        job = Job(request=request)
        self._enqueue(job)
        return job

    async def run(self, request: AnyRequest, emit: Emit = discard) -> Result:
        """As `request.run`, once its turn has come. Cancelling this cancels the job."""
        if ahead := len(self.active):
            emit(Stage(message=f"Waiting for {counted(ahead, 'earlier job')}"))
        job = self.submit(request)
        caller = self._callers[job.id] = _Caller(emit, asyncio.get_running_loop().create_future())
        try:
            return await caller.answer
        finally:
            del self._callers[job.id]
            self.cancel(job)

    def is_awaited(self, job: Job) -> bool:
        return job.id in self._callers

    def resume(self, job: Job) -> None:
        """The engine finds the finished work beside the output, and carries on from it."""
        if job.can_resume:
            self.jobs.remove(job)
            job.owner, job.submitted_at = Owner.me(), time.time()
            job.cause, job.problems, job.progress = None, (), {}
            self._enqueue(job)

    def cancel(self, job: Job) -> None:
        if job.state == "queued":
            self._end(job, "cancelled", _cancelled())
        elif job.state == "running" and self._worker and not self._worker.cancelling():
            job.log.append(Stage(message="Stopping"))
            self._worker.cancel()

    def forget(self, job: Job) -> None:
        """Only the record goes; the output stays."""
        if not job.is_active:
            self.jobs.remove(job)
            delete_job(job)

    async def serve(self) -> None:
        """Run jobs until cancelled. `close` comes after that."""
        while True:
            self._wake.clear()
            while active := self.active:
                await self._run(active[-1])
            await self._wake.wait()

    async def close(self) -> None:
        """Wait until the worker is gone, and leave the active jobs for a later app to resume."""
        for job in self.active:
            job.state = "interrupted"
            save_job(job)
        if self._worker:
            if not self._worker.cancelling():
                self._worker.cancel()
            await asyncio.wait([self._worker])

    def _enqueue(self, job: Job) -> None:
        self.jobs.insert(0, job)
        self._set(job, "queued")
        self._wake.set()

    async def _run(self, job: Job) -> None:
        job.log.append(Stage(message="Starting a worker"))
        self._worker = worker = asyncio.create_task(run_worker(job.request, partial(self._hear, job)))
        self._set(job, "running")
        await asyncio.wait([worker])
        if worker.cancelled():
            self._end(job, "cancelled", _cancelled())
            return
        try:
            result = worker.result()
        except MqtuiError as error:
            job.cause, job.problems = str(error), error.problems
            self._end(job, "failed", error)
        else:
            job.summary, job.outcome = job.request.summary(result), job.request.outcome(result)
            self._end(job, "done", result)

    def _hear(self, job: Job, event: Event) -> None:
        if isinstance(event, Progress):
            job.progress[event.label] = event
        elif isinstance(event, Stage | Note):
            job.log.append(event)
        if caller := self._callers.get(job.id):
            caller.emit(event)

    def _end(self, job: Job, state: State, ending: Result | MqtuiError) -> None:
        self._set(job, state)
        if (caller := self._callers.get(job.id)) and not caller.answer.done():
            if isinstance(ending, MqtuiError):
                caller.answer.set_exception(ending)
            else:
                caller.answer.set_result(ending)

    def _set(self, job: Job, state: State) -> None:
        job.state = state
        save_job(job)
        self._on_change(job)


def _cancelled() -> JobError:
    return JobError("The job was cancelled.", "Ask for it again.", code="interrupted")
