"""Expected failures, and findings that are reported rather than raised."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


class MqtuiError(Exception):
    """A failure whose message names the cause and the remedy, so it needs no traceback."""

    exit_code = 1


class InputError(MqtuiError):
    """A preset, checkpoint, path or flag cannot be used as given."""

    exit_code = 2


class JobError(MqtuiError):
    """A job started and could not finish."""


@dataclass(frozen=True)
class Problem:
    severity: Severity
    message: str
    module: str | None = None
    """The first module concerned, for a front end to jump to."""


def errors_in(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.severity == "error"]


def worst_first(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    order = ("error", "warning", "note")
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: order.index(problem.severity)))
