"""A job's events while it lives, a line each in a file that any process can follow.

Whoever answers for the job holds a lock on that file. The system lets go of it when the process ends, however
that happens, so the lock tells a live job from a dead one where a process id could mislead.
"""

import fcntl
import json
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from mqtui.events import Event, Note
from mqtui.jobs.redaction import without_secrets

_EVENTS: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


def hold(path: Path) -> FileIO:
    """Open for writing. The lock lasts until every process that was handed this file has closed it."""
    stream = FileIO(path, "a")
    fcntl.flock(stream, fcntl.LOCK_EX)
    return stream


def is_held(path: Path) -> bool:
    try:
        with FileIO(path) as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Feed:
    """The reading end. It stays open, so it also gets what was written just before the file was removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stream: FileIO | None = None
        self._unfinished = b""
        with suppress(OSError):
            self._stream = FileIO(path)

    def news(self) -> Iterator[Event]:
        with suppress(OSError):
            self._unfinished += self._stream.readall() if self._stream else b""
        *lines, self._unfinished = self._unfinished.split(b"\n")
        for line in lines:
            try:
                yield _EVENTS.validate_python(json.loads(line))
            except ValueError:  # what Python itself had to say, if the keeper could not start
                yield Note(message=without_secrets(line.decode(errors="replace")))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
