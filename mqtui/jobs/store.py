"""The one history and queue of a user, on disk.

ID.json                 a job's record, replaced whole, under the store's lock
live/ID-ATTEMPT.events  the feed of a job that waits or runs
results/ID.json         the whole ending, for a screen that waits for it or can show it again
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from filelock import FileLock

from mqtui.atomic import write_atomically
from mqtui.errors import MqtuiError
from mqtui.events import Note, Stage
from mqtui.jobs import library
from mqtui.jobs.feed import Feed, hold, is_held
from mqtui.jobs.record import Record, json_line
from mqtui.locations import data_folder

_LOCK_PATIENCE_S = 10
"""It is held for one small write, so only a suspended process makes anyone wait."""


class Store:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or data_folder() / "history").absolute()
        self._live = self.folder / "live"
        self._lock = FileLock(self._live / "lock", timeout=_LOCK_PATIENCE_S)

    def path(self, id: str) -> Path:
        return self.folder / f"{id}.json"

    def feed_path(self, record: Record) -> Path:
        return self._live / f"{record.id}-{record.attempt}.events"

    def ending_path(self, record: Record) -> Path:
        return self.folder / "results" / f"{record.id}.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Around every change that depends on what was read."""
        self._live.mkdir(parents=True, exist_ok=True)
        with self._lock:
            yield

    def read(self, id: str) -> Record | None:
        """None for a file that is gone, damaged or of a later release. Such a file is left alone."""
        try:
            record = Record.model_validate(json.loads(self.path(id).read_bytes()))
        except (OSError, ValueError, RecursionError):
            return None
        return record if record.id == id and isinstance(record.request, dict) else None

    def save(self, record: Record) -> None:
        write_atomically(self.path(record.id), json_line(record))

    def begin(self, record: Record) -> FileIO:
        """Returns its feed. The job is alive for as long as that is open."""
        with self.locked():
            feed = hold(self.feed_path(record))
            self.save(record)
        return feed

    def end(self, record: Record) -> None:
        """Save its last state, with the log that its feed holds."""
        with self.locked(), closing(Feed(self.feed_path(record))) as feed:
            record.log += (event for event in feed.news() if isinstance(event, Stage | Note))
            self.save(record)
            feed.path.unlink(missing_ok=True)

    def delete(self, record: Record) -> None:
        for path in (self.ending_path(record), self.path(record.id)):
            path.unlink(missing_ok=True)

    def live_ids(self) -> set[str]:
        return {feed.name.partition("-")[0] for feed in self._live.glob("*.events") if is_held(feed)}

    def active(self) -> list[Record]:
        """This machine's jobs that are alive: those that run, then the others in their turn."""
        records = map(self.read, self.live_ids())
        alive = [record for record in records if record and record.is_active and record.is_on_this_host]
        return sorted(alive, key=in_turn)

    def settled(self, record: Record) -> Record:
        """The record, marked as interrupted if whoever answered for it has died."""
        if not record.is_active or is_held(self.feed_path(record)):
            return record
        try:
            with self.locked():
                record = self.read(record.id) or record  # it may just have ended, or started again
                if record.is_active and not is_held(self.feed_path(record)):
                    record.state = "cancelled" if record.must_stop else "interrupted"
                    self.end(record)
                    if output := record.request.get("output"):
                        with suppress(MqtuiError):  # it may have died between finishing and saying so
                            library.adopt(Path(output))
        except OSError:
            record.state = "interrupted"
        return record


def in_turn(record: Record) -> tuple[bool, float, str]:
    return record.state != "running", record.turn, record.id
