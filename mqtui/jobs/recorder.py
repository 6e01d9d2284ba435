"""The owner's side of a job: it logs the events, and records how the job ended."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import FileIO

from pydantic import BaseModel

from mqtui.errors import JobError, MqtuiError, Problem
from mqtui.events import Emit, Event, Note, Progress, Stage
from mqtui.jobs.database import POLL_TIMEOUT_S, DatabaseError
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.record import JobRecord, State, json_line
from mqtui.jobs.redaction import without_secrets
from mqtui.jobs.store import Store
from mqtui.text import error_text

POLL_INTERVAL_S = 0.2
_SLOW_INTERVAL_S = 5.0
"""Progress of under a thousandth is logged this seldom, which keeps a day's log to a few megabytes."""


class Cancelled(JobError):
    exit_code = 130


def cancelled() -> JobError:
    return Cancelled("The job was cancelled.", "Ask for it again.", code="interrupted")


class Recorder:
    """If the home is full or read-only, the job runs without being recorded."""

    def __init__(self, store: Store, record: JobRecord, log: FileIO | None) -> None:
        self._store, self._record, self._log = store, record, log
        self._bars: dict[str, tuple[float, int]] = {}

    @property
    def must_stop(self) -> bool:
        """Whether an app has cancelled the job. A locked database must not hold the work up."""
        if self._log and not self._record.must_stop:
            with suppress(DatabaseError):
                saved = Store(self._store.folder, POLL_TIMEOUT_S).read(self._record.id)
                self._record.must_stop = bool(saved and saved.must_stop)
        return self._record.must_stop

    def on_event(self, event: Event) -> None:
        if isinstance(event, Progress) and not self._is_due(event):
            return
        if isinstance(event, Stage | Note):
            event = event.model_copy(update={"message": without_secrets(event.message)})
        if self._log:
            with suppress(OSError, ValueError):  # a download may report after the end
                self._log.write(json_line(event).encode())

    def _is_due(self, bar: Progress) -> bool:
        if bar.label in self._bars and bar.done < bar.total:
            logged_at, logged = self._bars[bar.label]
            is_slow = 1000 * abs(bar.done - logged) < bar.total
            if time.monotonic() - logged_at < (_SLOW_INTERVAL_S if is_slow else POLL_INTERVAL_S):
                return False
        self._bars[bar.label] = time.monotonic(), bar.done
        return True

    def succeed(self, summary: str, outcome: Outcome | None, result: BaseModel | None = None) -> None:
        self._record.summary, self._record.outcome = summary, outcome
        self.end("done", result)

    def fail(self, error: MqtuiError, result: BaseModel | None = None) -> None:
        self._record.cause = without_secrets(str(error))
        self._record.problems = tuple(map(_without_secrets, error.problems))
        self.end("failed", result)

    def end(self, state: State, result: BaseModel | None = None) -> None:
        self._record.state = state
        if self._log:
            with suppress(DatabaseError, OSError), self._log:
                self._store.end(self._record, result)


def _without_secrets(problem: Problem) -> Problem:
    return replace(problem, cause=without_secrets(problem.cause), remedy=without_secrets(problem.remedy))


class _StopRequested(KeyboardInterrupt):
    """The engine leaves its work in order, as it does for Ctrl-C."""


@contextmanager
def recording(record: JobRecord, emit: Emit) -> Iterator[tuple[Recorder, Emit]]:
    """Record a job that runs in this process without queueing. An app can follow it and cancel it."""
    store, log = Store(), None
    record.state = "running"
    try:
        log = store.begin(record)
    except DatabaseError as error:
        emit(Note(message=f"This job will not be recorded. {error}", severity="warning"))
    recorder = Recorder(store, record, log)
    caller, polled_at = threading.current_thread(), 0.0

    def on_event(event: Event) -> None:
        nonlocal polled_at
        recorder.on_event(event)
        emit(event)
        if threading.current_thread() is caller and time.monotonic() - polled_at > POLL_INTERVAL_S:
            polled_at = time.monotonic()
            if recorder.must_stop:
                raise _StopRequested

    try:
        yield recorder, on_event
    except _StopRequested:
        recorder.end("cancelled")
        raise cancelled() from None
    except MqtuiError as error:
        recorder.fail(error)
        raise
    except Exception as error:
        recorder.fail(JobError(f"{error_text(error)}.", "Try again.", code="internal-error"))
        raise
    except BaseException:
        recorder.end("interrupted")
        raise
