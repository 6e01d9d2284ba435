"""What every kind of job has in common. The command line, the app and the API all make these objects."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from pydantic import BaseModel

from mqtui.errors import InputError, MqtuiError, Problem, errors_in, from_os_error, worst_first
from mqtui.events import Emit, Message, Note, discard
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.record import JobRecord, current_folder
from mqtui.jobs.recorder import recording

Result = TypeVar("Result", bound=BaseModel)
"""Its fields are what `--json` prints."""


def is_leader() -> bool:
    """Under torchrun, rank 0 checks and reports for all."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


class Request(BaseModel, Generic[Result], frozen=True):
    """Its fields are the options that a problem can name. Only `_perform` may import the engine."""

    resumable: ClassVar[bool] = False
    """Whether a job that stopped leaves work to carry on from."""
    keeps_result: ClassVar[bool] = False
    """Whether the history keeps a queued job's whole result, for a screen to show again."""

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
        """A few words for the history."""

    def outcome(self, result: Result) -> Outcome | None:
        """The library's figures, for a kind of job that writes a checkpoint to its `output`."""
        return None

    def tell(self, message: Message) -> None:
        """Pass a message to the running job, from any thread. Only a chat heeds it."""

    def parse_result(self, fields: dict[str, Any]) -> Result:
        """A result that has come from a worker, or from the history."""
        result_type: type[Result] = get_type_hints(self._perform)["return"]
        return result_type.model_validate(fields)

    def preflight(self) -> tuple[Problem, ...]:
        """The problems that can be found without torch and without the weights. An error stops `run`."""
        try:
            with _system_errors_explained():
                return worst_first(self._check())
        except MqtuiError as error:
            return error.problems

    def run(self, emit: Emit = discard) -> Result:
        """Run the job now, in this process. Once it passes its checks, it appears in the history."""
        warnings = self._passed_checks()
        if not is_leader():
            return self._finished(warnings, emit)
        record = JobRecord(request=self.model_dump(), folder=current_folder())
        with recording(record, emit) as (recorder, on_event):
            result = self._finished(warnings, on_event)
            recorder.succeed(self.summary(result), self.outcome(result))
        return result

    def run_unrecorded(self, emit: Emit = discard) -> Result:
        """Run the job in a worker, whose supervisor records it."""
        return self._finished(self._passed_checks(), emit)

    def _passed_checks(self) -> tuple[Problem, ...]:
        with _system_errors_explained():
            problems = worst_first(self._check())
        if errors := errors_in(problems):
            raise InputError.of(errors, {"problems": [problem.json() for problem in problems]})
        return problems

    def _finished(self, warnings: Iterable[Problem], emit: Emit) -> Result:
        """The engine may find again what the checks have found. That is not said twice."""
        notes = list(map(Note.of, warnings))
        with _system_errors_explained():
            for note in notes:
                emit(note)
            return self._perform(lambda event: None if event in notes else emit(event))

    def _check(self) -> Iterable[Problem]:
        """Find problems before the work. It raises instead where a fault leaves nothing more to check."""
        return ()

    @abstractmethod
    def _perform(self, emit: Emit) -> Result: ...


@contextmanager
def _system_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(error) from None
