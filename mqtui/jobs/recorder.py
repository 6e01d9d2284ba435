"""The side of the process that answers for a job: it feeds the events, and records the end."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import FileIO

from mqtui.errors import JobError, MqtuiError, Problem
from mqtui.events import Emit, Event, Note, Progress, Stage
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.record import Record, State, json_line
from mqtui.jobs.redaction import without_secrets
from mqtui.jobs.store import Store
from mqtui.text import error_text

LOOK_INTERVAL_S = 0.2
_CRAWL_INTERVAL_S = 5.0
"""For a bar that moves by less than a thousandth, which keeps the feed of a day's job to a few megabytes."""


class Cancelled(JobError):
    exit_code = 130


def cancelled() -> JobError:
    return Cancelled("The job was cancelled.", "Ask for it again.", code="interrupted")


class Recorder:
    """A full or read-only home costs the record, never the job."""

    def __init__(self, store: Store, record: Record, feed: FileIO | None) -> None:
        self._store, self._record, self._feed = store, record, feed
        self._bars: dict[str, tuple[float, int]] = {}

    @property
    def must_stop(self) -> bool:
        record = self._store.read(self._record.id)
        return record is not None and record.must_stop

    def hear(self, event: Event) -> None:
        if isinstance(event, Progress) and not self._is_news(event):
            return
        if isinstance(event, Stage | Note):
            event = event.model_copy(update={"message": without_secrets(event.message)})
        if self._feed:
            with suppress(OSError, ValueError):  # a download may report after the end
                self._feed.write(json_line(event).encode())

    def _is_news(self, bar: Progress) -> bool:
        if bar.label in self._bars and bar.done < bar.total:
            fed_at, fed = self._bars[bar.label]
            crawls = 1000 * abs(bar.done - fed) < bar.total
            if time.monotonic() - fed_at < (_CRAWL_INTERVAL_S if crawls else LOOK_INTERVAL_S):
                return False
        self._bars[bar.label] = time.monotonic(), bar.done
        return True

    def succeed(self, summary: str, outcome: Outcome | None) -> None:
        self._record.summary, self._record.outcome = summary, outcome
        self.end("done")

    def fail(self, error: MqtuiError) -> None:
        self._record.cause = without_secrets(str(error))
        self._record.problems = tuple(map(_without_secrets, error.problems))
        self.end("failed")

    def end(self, state: State) -> None:
        self._record.state = state
        if self._feed:
            with suppress(OSError), self._feed:
                self._store.end(self._record)


def _without_secrets(problem: Problem) -> Problem:
    return replace(problem, cause=without_secrets(problem.cause), remedy=without_secrets(problem.remedy))


class _Stop(KeyboardInterrupt):
    """The engine leaves its work in order, as it does for Ctrl-C."""


@contextmanager
def recording(record: Record, emit: Emit) -> Iterator[tuple[Recorder, Emit]]:
    """For a job that runs here and now, without waiting for a turn. An app can follow it, and cancel it."""
    store, feed = Store(), None
    record.state, record.pid = "running", os.getpid()
    with suppress(OSError):
        feed = store.begin(record)
    recorder = Recorder(store, record, feed)
    caller, looked_at = threading.current_thread(), 0.0

    def hear(event: Event) -> None:
        nonlocal looked_at
        recorder.hear(event)
        emit(event)
        if threading.current_thread() is caller and time.monotonic() - looked_at > LOOK_INTERVAL_S:
            looked_at = time.monotonic()
            if recorder.must_stop:
                raise _Stop

    try:
        yield recorder, hear
    except _Stop:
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
