"""Jobs on disk, a file each, so that two apps can share the history without a lock."""

import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from mqtui.atomic import write_atomically
from mqtui.events import Note, Progress, Stage
from mqtui.jobs.messages import QuantizeRequest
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


class Outcome(BaseModel, frozen=True):
    """The figures of a finished quantization. The last three are its smoke test's."""

    size_bytes: int
    bits_per_weight: float
    elapsed_s: float
    kl: float | None = None
    top1_agreement: float | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.model_validate(result | result["output"] | (result["smoke"] or {}))


class Job(BaseModel):
    version: Literal[1] = 1
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^[0-9a-f]{32}$")
    request: QuantizeRequest
    state: State = "queued"
    submitted_at: float = Field(default_factory=time.time)
    owner: Owner = Field(default_factory=Owner.me)
    log: list[Stage | Note] = []
    cause: str | None = None
    outcome: Outcome | None = None
    progress: dict[str, Progress] = Field(default={}, exclude=True)

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def can_resume(self) -> bool:
        return self.state in ("failed", "cancelled", "interrupted")


def _folder() -> Path:
    return data_folder() / "jobs"


def save_job(job: Job) -> None:
    with suppress(OSError):  # a full or read-only home must not stop the job itself
        write_atomically(_folder() / f"{job.id}.json", job.model_dump_json())


def delete_job(job: Job) -> None:
    with suppress(OSError):
        (_folder() / f"{job.id}.json").unlink()


def load_jobs() -> list[Job]:
    """Newest first. Files that are damaged, of another version or another live app's are left alone."""
    jobs = []
    for path in _folder().glob("*.json"):
        with suppress(OSError, ValidationError):
            job = Job.model_validate_json(path.read_bytes())
            if job.is_active and not job.owner.is_alive:
                job.state = "interrupted"
            if not job.is_active:
                jobs.append(job)
    return sorted(jobs, key=lambda job: -job.submitted_at)
