"""The store's records as jobs of the kinds that this release knows, and those of earlier releases."""

import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import Field, ValidationError

from mqtui.events import Note, Progress, Stage
from mqtui.jobs import library
from mqtui.jobs.feed import Feed
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.record import Record
from mqtui.jobs.store import Store, in_turn
from mqtui.jobs.wire import AnyRequest
from mqtui.locations import data_folder


class Job(Record):
    request: AnyRequest
    progress: dict[str, Progress] = Field(default={}, exclude=True)

    @property
    def unfinished(self) -> list[Progress]:
        bars = self.progress.values() if self.state == "running" else ()
        return [bar for bar in bars if bar.done < bar.total]

    @property
    def brief(self) -> str:
        """Where it stands, in a few words."""
        if self.state == "running" and self.must_stop:
            return "stopping"
        if bars := self.unfinished:
            return f"{bars[-1].label} {bars[-1].done / bars[-1].total:.0%}"
        return self.summary or (self.outcome.brief if self.outcome else self.state)

    @property
    def can_retry(self) -> bool:
        return self.state in ("failed", "cancelled", "interrupted")

    @property
    def can_resume(self) -> bool:
        """Whether a retry carries on from finished work."""
        return self.request.resumable and self.can_retry


def read_job(store: Store, id: str) -> Job | None:
    if record := store.read(id):
        with suppress(ValidationError):  # a kind of a later release
            return Job.model_validate(vars(store.settled(record)))
    return None


def in_order(jobs: list[Job]) -> list[Job]:
    """What runs, what waits in its turn, and then the rest, newest first."""
    ended = sorted((job for job in jobs if not job.is_active), key=lambda job: -job.submitted_at)
    return sorted((job for job in jobs if job.is_active), key=in_turn) + ended


def load_jobs() -> list[Job]:
    store = Store()
    unsaved = migrate(store)
    found = (read_job(store, path.stem) for path in store.folder.glob("*.json"))
    return in_order([*filter(None, found), *unsaved])


def active_jobs() -> list[Job]:
    """On any machine, and without reading the whole history."""
    store = Store()
    return [job for id in store.live_ids() if (job := read_job(store, id)) and job.is_active]


def catch_up(job: Job) -> None:
    """Add what a live job has reported so far."""
    if job.is_active:
        with closing(Feed(Store().feed_path(job))) as feed:
            for event in feed.news():
                if isinstance(event, Progress):
                    job.progress[event.label] = event
                elif isinstance(event, Stage | Note):
                    job.log.append(event)


def earlier_path(id: str) -> Path:
    return data_folder() / "jobs" / f"{id}.json"


def migrate(store: Store) -> list[Job]:
    """Copy versions 1 and 2 into the store, and their outputs into the library. The files stay as they are,
    for the release that wrote them. Returns the jobs that could not be saved."""
    unsaved = []
    for path in (data_folder() / "jobs").glob("*.json"):
        if not store.path(path.stem).exists() and (job := _earlier_job(path)):
            try:
                with store.locked():
                    if not store.path(job.id).exists():
                        _shelve(job)
                        store.save(job)
            except OSError:
                unsaved.append(job)
    return unsaved


def _earlier_job(path: Path) -> Job | None:
    """None while its own app still runs it, and for a file that is damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        content = json.loads(path.read_bytes())
        job = Job.model_validate(content | {"version": 3, "is_queued_by_app": True})
        if job.id != path.stem or content["version"] not in (1, 2):
            return None
        if job.is_active:
            if _is_alive(content["owner"]):
                return None
            job.state = "interrupted"
        return job
    return None


def _is_alive(owner: dict[str, Any]) -> bool:
    try:
        return bool(abs(psutil.Process(owner["pid"]).create_time() - owner["started_at"]) < 2)
    except psutil.Error:
        return False


def _shelve(job: Job) -> None:
    if job.outcome and isinstance(job.request, QuantizeRequest):
        known = library.read_entry(job.request.output)
        if known is None or known.created_at < job.submitted_at:
            library.save_entry(library.entry_of(job.request.model_dump(), job.outcome, job.submitted_at))
