"""Jobs on disk, a file each, so that two apps can share the history without a lock."""

import json
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import psutil
from pydantic import BaseModel, Field

from mqtui.atomic import write_atomically
from mqtui.errors import Problem
from mqtui.events import Note, Progress, Stage
from mqtui.jobs.request import Outcome
from mqtui.jobs.wire import AnyRequest, json_line
from mqtui.locations import data_folder

State = Literal["queued", "running", "done", "failed", "cancelled", "interrupted"]


class Owner(BaseModel, frozen=True):
    """The app that runs a job. Process ids are reused, so its start time is part of its identity."""

    pid: int = Field(gt=0)
    started_at: float

    @classmethod
    def me(cls) -> Self:
        process = psutil.Process()
        return cls(pid=process.pid, started_at=process.create_time())

    @property
    def is_alive(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started_at) < 2 and process.status() != "zombie"
        except psutil.Error:
            return False


class Job(BaseModel):
    version: Literal[1, 2] = 2
    """Version 1 knew only quantizations and the first presets. A release skips what is newer."""
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^[0-9a-f]{32}$")
    request: AnyRequest
    state: State = "queued"
    submitted_at: float = Field(default_factory=time.time)
    owner: Owner = Field(default_factory=Owner.me)
    log: list[Stage | Note] = []
    cause: str | None = None
    problems: tuple[Problem, ...] = ()
    """The cause, with its codes. The first release kept only the words."""
    summary: str | None = None
    outcome: Outcome | None = None
    progress: dict[str, Progress] = Field(default={}, exclude=True)

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def can_resume(self) -> bool:
        return self.request.resumable and self.state in ("failed", "cancelled", "interrupted")


def _folder() -> Path:
    return data_folder() / "jobs"


def _record_paths() -> list[Path]:
    try:
        return list(_folder().glob("*.json"))
    except OSError:
        return []


def save_job(job: Job) -> None:
    with suppress(OSError):  # a full or read-only home must not stop the job itself
        write_atomically(_folder() / f"{job.id}.json", json_line(job))


def delete_job(job: Job) -> None:
    with suppress(OSError):
        (_folder() / f"{job.id}.json").unlink()


def load_jobs() -> list[Job]:
    """Newest first. Files that are damaged, of another version or another live app's are left alone."""
    jobs = []
    for path in _record_paths():
        with suppress(OSError, ValueError, RecursionError):
            job = Job.model_validate(json.loads(path.read_bytes()))
            if job.is_active and not job.owner.is_alive:
                job.state = "interrupted"
            if not job.is_active:
                jobs.append(job)
    return sorted(jobs, key=lambda job: -job.submitted_at)
