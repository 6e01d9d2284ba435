"""The queue and the job history: each job's record and, where a screen needs it, its whole result."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from pydantic import BaseModel

from mqtui.errors import MqtuiError
from mqtui.jobs import library
from mqtui.jobs.database import Database, DatabaseError
from mqtui.jobs.event_log import LOG_FOLDER, is_locked, log_path, open_locked, read_log
from mqtui.jobs.record import JobRecord, json_line


class Store(Database):
    def revisions(self) -> dict[str, int]:
        """For each job's id, a number that changes whenever the job is saved."""
        return dict(self.select("SELECT id, revision FROM jobs"))

    def records(self, ids: Iterable[str]) -> Iterator[JobRecord]:
        """Jobs that are unknown or unreadable are left out."""
        with self.transaction():
            rows = [row for id in ids for row in self.select("SELECT record FROM jobs WHERE id = ?", id)]
        for (text,) in rows:
            with suppress(ValueError):
                if isinstance((record := JobRecord.model_validate(json.loads(text))).request, dict):
                    yield record

    def read(self, id: str) -> JobRecord | None:
        return next(self.records([id]), None)

    def save(self, record: JobRecord) -> None:
        self.change("REPLACE INTO jobs (id, record) VALUES (?, ?)", record.id, json_line(record))

    def begin(self, record: JobRecord) -> FileIO:
        """Save a new attempt, and return its event log. The job is alive for as long as that is open."""
        with self.transaction(write=True):
            log = open_locked(log_path(self.folder, record))
            self.save(record)
            self.delete_result(record.id)
        return log

    def end(self, record: JobRecord, result: BaseModel | None = None) -> None:
        """Save the job's final state, with the messages of its event log."""
        path = log_path(self.folder, record)
        with self.transaction(write=True):
            record.log += read_log(path).messages
            self.save(record)
            if result:
                self.change("REPLACE INTO results VALUES (?, ?)", record.id, json_line(result))
        with suppress(OSError):
            path.unlink()

    def has_result(self, id: str) -> bool:
        return bool(self.select("SELECT 1 FROM results WHERE job_id = ?", id))

    def result(self, id: str) -> str:
        """The JSON that `end` was given, or nothing."""
        rows = self.select("SELECT result FROM results WHERE job_id = ?", id)
        return str(rows[0][0]) if rows else ""

    def delete_result(self, id: str) -> None:
        self.change("DELETE FROM results WHERE job_id = ?", id)

    def delete(self, id: str) -> None:
        with self.transaction(write=True):
            self.change("DELETE FROM jobs WHERE id = ?", id)
            self.delete_result(id)

    def live(self) -> list[JobRecord]:
        """The jobs that run or wait, on any machine, in the order of the queue."""
        logs = filter(is_locked, (self.folder / LOG_FOLDER).glob("*.events"))
        ids = {log.name.partition("-")[0] for log in logs}
        records = self.records(ids) if ids else ()
        return sorted((record for record in records if record.is_active), key=queue_order)

    def queue(self) -> list[JobRecord]:
        """The live jobs of this machine."""
        return [record for record in self.live() if record.is_on_this_host]

    def settled(self, record: JobRecord) -> JobRecord:
        """The record, marked as interrupted if the process that owned it has died."""
        if not record.is_active or is_locked(log_path(self.folder, record)):
            return record
        try:
            with self.transaction(write=True):
                record = self.read(record.id) or record  # it may just have ended, or started again
                if not record.is_active or is_locked(log_path(self.folder, record)):
                    return record
                record.state = "cancelled" if record.must_stop else "interrupted"
                self.end(record)
        except DatabaseError as error:
            if error.code == "database-busy":  # another process may be saving how the job ended
                raise
            record.state = "interrupted"
        if output := record.request.get("output"):
            with suppress(MqtuiError, OSError):  # it may have died after its output was complete
                library.adopt(Path(output))
        return record


def queue_order(record: JobRecord) -> tuple[bool, float, str]:
    return record.state != "running", record.turn, record.id
