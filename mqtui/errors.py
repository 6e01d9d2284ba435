"""Expected failures, and findings that are reported rather than raised."""

import errno
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

Severity = Literal["error", "warning", "note"]

UNCLASSIFIED = "other"
_PATH_FAULTS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)


@dataclass(frozen=True)
class Problem:
    """A finding. Its text names neither a flag nor a key of the app, so every front end can show it."""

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
        return {key: getattr(self, key) or None for key in keys} | {"options": list(self.options)}


WINDOWS = Problem(
    "error",
    "mqtui runs on Linux, macOS and WSL 2, but not on Windows itself.",
    "Run `wsl --install`, and install mqtui inside that system.",
    code="unsupported-system",
)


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
        result: Mapping[str, Any] | None = None,
    ) -> None:
        problem = Problem("error", cause, remedy, code=code, module=module, where=where, options=options)
        super().__init__(problem.message)
        self.problems: tuple[Problem, ...] = (problem,)
        self.result: dict[str, Any] = dict(result or {})
        """What was measured before the failure, under the keys that a success would have had."""

    @classmethod
    def of(cls, problems: Iterable[Problem], result: Mapping[str, Any] | None = None) -> Self:
        """One failure for several problems, a line each."""
        problems = tuple(problems)
        error = cls("\n".join(problem.message for problem in problems), result=result)
        error.problems = problems
        return error

    @property
    def code(self) -> str:
        return self.problems[0].code

    def json(self) -> dict[str, Any]:
        """What was measured, with the problems that ended the work ahead of any found earlier."""
        own = [problem.json() for problem in self.problems]
        earlier = [problem for problem in self.result.get("problems", ()) if problem not in own]
        return self.result | {"status": "failed", "problems": own + earlier}


class InputError(MqtuiError):
    """A preset, checkpoint, path or option cannot be used as given."""

    exit_code = 2


class JobError(MqtuiError):
    """A job started and could not finish."""


def from_os_error(error: OSError) -> MqtuiError:
    """Explain an OSError that no more specific handler has caught."""
    where = None if error.filename is None else str(error.filename)
    cause = f"{where or 'A file or folder'} cannot be used: {error.strerror or error}."
    if error.errno in _PATH_FAULTS:
        return InputError(cause, "Check the path and its permissions.", code="path-unusable", where=where)
    return JobError(cause, "Check the disk and its free space.", code="io-failed", where=where)


def pointing_to(controls: Mapping[str, str], message: str, options: Iterable[str]) -> str:
    """The message, followed by the front end's own names for the options that it has a control for."""
    names = list(dict.fromkeys(controls[option] for option in options if option in controls))
    if not names:
        return message
    return f"{message} See {' and '.join(filter(None, (', '.join(names[:-1]), names[-1])))}."


def errors_in(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.severity == "error"]


def require_no_errors(problems: Iterable[Problem]) -> None:
    if errors := errors_in(problems):
        raise InputError.of(errors)


def worst_first(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    order = ("error", "warning", "note")
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: order.index(problem.severity)))
