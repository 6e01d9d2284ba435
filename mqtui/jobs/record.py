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


class JobRecord(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^[0-9a-f]{32}$")
    request: Any
    state: State = "queued"
    attempt: int = 1
    submitted_at: Moment = Field(default_factory=time.time)
    turn: float = Field(default_factory=time.time)
    """The waiting job with the lowest turn runs next."""
    host: str = Field(default_factory=platform.node)
    """Machines that share a home share the history, but each has its own queue."""
    folder: Path | None = None
    """Where the request's relative paths start."""
    is_queued_by_app: bool = False
    is_awaited: bool = False
    """A screen waits for the whole result."""
    must_stop: bool = False
    log: list[Stage | Note] = []
    cause: str | None = None
    problems: tuple[Problem, ...] = ()
    """The cause, with its codes. A job migrated from history version 1 has only `cause`."""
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
