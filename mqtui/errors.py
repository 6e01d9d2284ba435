"""Expected failures, and findings that are reported rather than raised."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

Severity = Literal["error", "warning", "note"]

UNCLASSIFIED = "other"


@dataclass(frozen=True)
class Problem:
    """Worded for no front end: it names neither a flag nor a key of the app."""

    severity: Severity
    cause: str
    remedy: str = ""
    """One or more whole sentences, like the cause. A mere note may have none."""
    _: KW_ONLY
    code: str = UNCLASSIFIED
    """Stable, for scripts: lower-case words joined by hyphens."""
    module: str | None = None
    """The first module concerned, for a front end to jump to."""
    where: str | None = None
    """The file, folder, group or setting concerned."""
    options: tuple[str, ...] = ()
    """The request's fields that the remedy speaks of, so that a front end can point to its own control."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()

    @property
    def place(self) -> str | None:
        return self.where or self.module

    def json(self) -> dict[str, Any]:
        keys = ("code", "severity", "message", "remedy", "place", "module")
        return {key: getattr(self, key) or None for key in keys}


class MqtuiError(Exception):
    """A failure whose message names the cause and the remedy, so it needs no traceback."""

    exit_code = 1

    def __init__(
        self,
        cause: str = "",
        remedy: str = "",
        *,
        code: str = UNCLASSIFIED,
        module: str | None = None,
        where: str | None = None,
        options: tuple[str, ...] = (),
    ) -> None:
        problem = Problem("error", cause, remedy, code=code, module=module, where=where, options=options)
        super().__init__(problem.message)
        self.problems: tuple[Problem, ...] = (problem,)

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        """One failure for several problems, a line each."""
        problems = tuple(problems)
        error = cls("\n".join(problem.message for problem in problems))
        error.problems = problems
        return error

    @property
    def code(self) -> str:
        return self.problems[0].code


class InputError(MqtuiError):
    """A preset, checkpoint, path or option cannot be used as given."""

    exit_code = 2


class JobError(MqtuiError):
    """A job started and could not finish."""


def errors_in(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.severity == "error"]


def require_no_errors(problems: Iterable[Problem]) -> None:
    if errors := errors_in(problems):
        raise InputError.of(errors)


def worst_first(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    order = ("error", "warning", "note")
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: order.index(problem.severity)))
