"""What the history keeps of a job, whatever its kind."""

import json
import platform
import time
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mqtui.errors import Problem
from mqtui.events import Note, Stage
from mqtui.jobs.outcome import Outcome

State = Literal["queued", "running", "done", "failed", "cancelled", "interrupted"]
Moment = Annotated[float, Field(ge=0, lt=2**35)]
"""Seconds since 1970, within what a calendar can print."""


class Record(BaseModel):
    version: Literal[3] = 3
    """Versions 1 and 2 lie in another folder, and are migrated. A release skips what is newer."""
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^[0-9a-f]{32}$")
    request: Any
    state: State = "queued"
    attempt: int = 1
    submitted_at: Moment = Field(default_factory=time.time)
    turn: float = Field(default_factory=time.time)
    """Of the jobs that wait, the lowest goes next."""
    host: str = Field(default_factory=platform.node)
    """Machines that share a home share the history, but each has its own turns."""
    pid: int | None = None
    """The process that answers for it."""
    folder: Path | None = None
    """Where the request's relative paths start."""
    is_queued_by_app: bool = False
    is_awaited: bool = False
    """A screen waits for the whole result."""
    must_stop: bool = False
    log: list[Stage | Note] = []
    cause: str | None = None
    problems: tuple[Problem, ...] = ()
    """The cause, with its codes. The first release kept only the words."""
    summary: str | None = None
    outcome: Outcome | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_on_this_host(self) -> bool:
        return self.host == platform.node()


def current_folder() -> Path | None:
    try:
        return Path.cwd()
    except OSError:  # it has been deleted
        return None


def json_line(message: BaseModel) -> str:
    """Read it with `json.loads`. Pydantic's own JSON refuses a file name that is not UTF-8."""
    return json.dumps(message.model_dump(), default=str) + "\n"
