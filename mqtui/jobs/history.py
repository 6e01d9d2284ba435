"""The store's records as jobs, whose requests are of the kinds that this release knows."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from pydantic import Field, ValidationError

from mqtui.events import Progress
from mqtui.jobs.event_log import log_path, read_log
from mqtui.jobs.migration import migrate
from mqtui.jobs.record import JobRecord
from mqtui.jobs.store import Store, queue_order
from mqtui.jobs.wire import AnyRequest


class Job(JobRecord):
    request: AnyRequest
    progress: dict[str, Progress] = Field(default={}, exclude=True)

    @property
    def unfinished(self) -> list[Progress]:
        bars = self.progress.values() if self.state == "running" else ()
        return [bar for bar in bars if bar.done < bar.total]

    @property
    def brief(self) -> str:
        """The job's state or progress, in a few words."""
        if self.state == "running" and self.must_stop:
            return "stopping"
        if bars := self.unfinished:
            bar = bars[-1]  # the figures come first, since a narrow row loses its end
            step = f" of step {bar.step}/{bar.steps}" if bar.step else ""
            return f"{bar.done / bar.total:.0%}{step} · {bar.label}"
        return self.summary or (self.outcome.brief if self.outcome else self.state)

    @property
    def can_retry(self) -> bool:
        return self.state in ("failed", "cancelled", "interrupted")

    @property
    def can_resume(self) -> bool:
        """Whether a retry carries on from finished work."""
        return self.request.resumable and self.can_retry


def read_jobs(store: Store, ids: Iterable[str]) -> Iterator[Job]:
    for record in store.records(ids):
        with suppress(ValidationError):  # a kind of job that only a later release knows
            yield Job.model_validate(vars(store.settled(record)))


def in_order(jobs: list[Job]) -> list[Job]:
    """Running jobs, then waiting ones in the order of the queue, then the rest, newest first."""
    ended = sorted((job for job in jobs if not job.is_active), key=lambda job: -job.submitted_at)
    return sorted((job for job in jobs if job.is_active), key=queue_order) + ended


def load_jobs() -> list[Job]:
    """The whole history, with what the live jobs have reported so far."""
    migrate(store := Store())
    jobs = in_order(list(read_jobs(store, store.revisions())))
    for job in jobs:
        if job.is_active:
            log = read_log(log_path(store.folder, job))
            job.log, job.progress = job.log + log.messages, log.progress
    return jobs
