"""What a job reports while it runs. The command line and the terminal app consume the same events."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel

from mqtui.errors import Problem, Severity


class Stage(BaseModel, frozen=True):
    """The job has moved on to something else."""

    kind: Literal["stage"] = "stage"
    message: str


class Progress(BaseModel, frozen=True):
    """One bar, identified by its label. Front ends work out the rate and the time left."""

    kind: Literal["progress"] = "progress"
    label: str
    done: int
    total: int
    unit: str = "bytes"


class Note(BaseModel, frozen=True):
    kind: Literal["note"] = "note"
    message: str
    severity: Severity = "note"
    options: tuple[str, ...] = ()
    """As in a `Problem`."""

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(message=problem.message, severity=problem.severity, options=problem.options)


class Token(BaseModel, frozen=True):
    """One generated token of a smoke test; `text` is the whole answer so far."""

    kind: Literal["token"] = "token"
    side: Literal["original", "quantized"]
    prompt: str
    token_id: int
    text: str


Event = Stage | Progress | Note | Token
Emit = Callable[[Event], None]


def discard(event: Event) -> None:
    """The listener of a caller that wants no events."""
