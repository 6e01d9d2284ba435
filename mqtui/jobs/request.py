"""What every kind of job has in common. The command line, the app and the API all make these objects."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from pydantic import BaseModel

from mqtui.errors import InputError, MqtuiError, Problem, errors_in, from_os_error, worst_first
from mqtui.events import Emit, Note, discard
from mqtui.text import size_text

Result = dict[str, Any]
"""What `--json` prints."""


class Outcome(BaseModel, frozen=True):
    """The figures of a checkpoint that a job wrote. The last three are its smoke test's."""

    size_bytes: int
    bits_per_weight: float
    elapsed_s: float
    kl: float | None = None
    top1_agreement: float | None = None
    tokens: int | None = None

    @property
    def brief(self) -> str:
        return size_text(self.size_bytes) + ("" if self.kl is None else f" · KL {self.kl:.3f}")


class Request(BaseModel, frozen=True):
    """Its fields are the options that a problem can name. Only `_perform` may import the engine."""

    resumable: ClassVar[bool] = False
    """Whether a job that stopped leaves work to carry on from."""

    @property
    @abstractmethod
    def title(self) -> str:
        """Its name in a list of jobs."""

    @property
    def places(self) -> tuple[str, ...]:
        """The checkpoints that it reads and writes, in that order."""
        return ()

    @abstractmethod
    def summary(self, result: Result) -> str:
        """A few words for the history, which keeps no whole result."""

    def outcome(self, result: Result) -> Outcome | None:
        return None

    def preflight(self) -> tuple[Problem, ...]:
        """All that can be known without torch and without the weights. An error here stops `run`."""
        try:
            with _system_errors_explained():
                return worst_first(self._check())
        except MqtuiError as error:
            return error.problems

    def run(self, emit: Emit = discard) -> Result:
        """In this process. The app's queue has a worker call it."""
        with _system_errors_explained():
            problems = worst_first(self._check())
            if errors := errors_in(problems):
                raise InputError.of(errors, {"problems": [problem.json() for problem in problems]})
            for problem in problems:
                emit(Note.of(problem))
            return self._perform(emit)

    def _check(self) -> Iterable[Problem]:
        """It may also raise, where a fault leaves nothing more to check."""
        return ()

    @abstractmethod
    def _perform(self, emit: Emit) -> Result: ...


@contextmanager
def _system_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(error) from None
