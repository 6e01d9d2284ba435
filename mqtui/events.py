"""What a job reports while it runs. The command line and the terminal app consume the same events."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel

from mqtui.errors import Problem, Severity

Side = Literal["original", "quantized"]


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
    step: int | None = None
    steps: int | None = None
    """Which of the job's steps this bar measures, and how many there are."""

    @property
    def title(self) -> str:
        return f"Step {self.step} of {self.steps}: {self.label}" if self.step else self.label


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
    """One generated token of a smoke test or a chat; `text` is the whole answer so far."""

    kind: Literal["token"] = "token"
    side: Side
    prompt: str
    token_id: int
    text: str


class Ready(BaseModel, frozen=True):
    """A chat has loaded its models, or has dealt with a message, and waits for the next."""

    kind: Literal["ready"] = "ready"
    sides: tuple[Side, ...]


class Message(BaseModel, frozen=True):
    """What a front end tells a running chat."""

    kind: Literal["say", "stop", "clear", "end"]
    text: str = ""


Event = Stage | Progress | Note | Token | Ready
Emit = Callable[[Event], None]


def discard(event: Event) -> None:
    """The listener of a caller that wants no events."""
