"""The events of a live job, as a JSON Lines file that any process can follow.

Progress is reported too often for the database, where every commit waits for the disk and blocks readers.
The process that owns the job holds a lock on this file. The system releases the lock however that process
ends, so the lock tells a live job from a dead one, even on another machine.
"""

import fcntl
import json
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from mqtui.events import Event, Note, Progress, Stage
from mqtui.jobs.record import JobRecord
from mqtui.jobs.redaction import without_secrets

LOG_FOLDER = "history/live"
_EVENTS: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


def log_path(data_folder: Path, record: JobRecord) -> Path:
    return data_folder / LOG_FOLDER / f"{record.id}-{record.attempt}.events"


def open_locked(path: Path) -> FileIO:
    """Open for appending. The lock lasts until every process that inherited this file has closed it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stream = FileIO(path, "a")
    fcntl.flock(stream, fcntl.LOCK_EX)
    return stream


def is_locked(path: Path) -> bool:
    try:
        with FileIO(path) as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class LogReader:
    """It keeps the file open, so that it also gets what was written just before the file was removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.messages: list[Stage | Note] = []
        self.progress: dict[str, Progress] = {}
        self._stream: FileIO | None = None
        self._partial_line = b""
        with suppress(OSError):
            self._stream = FileIO(path)

    def read(self) -> list[Event]:
        """Return the events since the last call, and add them to `messages` and `progress`."""
        with suppress(OSError):
            self._partial_line += self._stream.readall() if self._stream else b""
        *lines, self._partial_line = self._partial_line.split(b"\n")
        events = list(map(_parse, lines))
        self.messages += (event for event in events if isinstance(event, Stage | Note))
        self.progress |= {event.label: event for event in events if isinstance(event, Progress)}
        return events

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def read_log(path: Path) -> LogReader:
    """Read all that the file holds now, and close it."""
    reader = LogReader(path)
    reader.read()
    reader.close()
    return reader


def _parse(line: bytes) -> Event:
    try:
        return _EVENTS.validate_python(json.loads(line))
    except ValueError:  # Python's own error output, if the supervisor could not start
        return Note(message=without_secrets(line.decode(errors="replace")))
