"""Jobs run one at a time, oldest first: each may want all the memory there is."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from mqtui.events import Event, Note, Progress, Stage
from mqtui.jobs.history import Job, Outcome, Owner, State, delete_job, load_jobs, save_job
from mqtui.jobs.messages import Ending, Failed, QuantizeRequest
from mqtui.jobs.process import run_worker, without_secrets


class JobQueue:
    def __init__(self, on_change: Callable[[Job], None] = lambda job: None) -> None:
        """`on_change` hears of each new state. Progress comes too often for that: read it from the job."""
        self.jobs = load_jobs()
        """Newest first."""
        self._on_change = on_change
        self._wake = asyncio.Event()
        self._worker: asyncio.Task[Ending] | None = None

    @property
    def active(self) -> list[Job]:
        return [job for job in self.jobs if job.is_active]

    def finished(self, model: str) -> list[Job]:
        return [job for job in self.jobs if job.outcome and job.request.recipe.model == model]

    def submit(self, request: QuantizeRequest) -> Job:
        job = Job(request=request)
        self._enqueue(job)
        return job

    def resume(self, job: Job) -> None:
        """The engine finds the finished work beside the output, and carries on from it."""
        if job.can_resume:
            self.jobs.remove(job)
            job.owner, job.submitted_at, job.cause, job.progress = Owner.me(), time.time(), None, {}
            self._enqueue(job)

    def cancel(self, job: Job) -> None:
        if job.state == "queued":
            self._set(job, "cancelled")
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
            self._worker.cancel()
            await asyncio.wait([self._worker])

    def _enqueue(self, job: Job) -> None:
        self.jobs.insert(0, job)
        self._set(job, "queued")
        self._wake.set()

    async def _run(self, job: Job) -> None:
        job.log.append(Stage(message="Starting a worker"))
        self._worker = worker = asyncio.create_task(run_worker(job.request, partial(_record, job)))
        self._set(job, "running")
        await asyncio.wait([worker])
        if worker.cancelled():
            self._set(job, "cancelled")
        elif isinstance(ending := worker.result(), Failed):
            job.cause = ending.message
            self._set(job, "failed")
        else:
            job.outcome = Outcome.of(ending.result)
            if ending.result["status"] == "already done":
                job.log.append(Note(message="The output was already up to date."))
            self._set(job, "done")

    def _set(self, job: Job, state: State) -> None:
        job.state = state
        save_job(job)
        self._on_change(job)


def _record(job: Job, event: Event) -> None:
    if isinstance(event, Progress):
        job.progress[event.label] = event
    elif isinstance(event, Stage | Note):
        job.log.append(event.model_copy(update={"message": without_secrets(event.message)}))
