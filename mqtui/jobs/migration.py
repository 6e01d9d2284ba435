"""Copy the JSON files of earlier releases into the database. The files themselves are never changed.

jobs/ID.json             a job, in history version 1 or 2
history/ID.json          a job, in history version 3, which supersedes a file in jobs/
history/results/ID.json  that job's result
library/KEY.json         a library entry, version 1
"""

import json
import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mqtui.jobs.database import Database
from mqtui.jobs.event_log import is_locked, log_path
from mqtui.jobs.record import JobRecord, json_line

_UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


def migrate(database: Database) -> None:
    """Copy each file once. It is one transaction, so a process that is killed or raced leaves no half."""
    folder = database.folder
    files = {path.name: path for name in ("jobs", "history") for path in (folder / name).glob("*.json")}
    files |= {f"library/{path.name}": path for path in (folder / "library").glob("*.json")}
    done = {name for (name,) in database.select("SELECT name FROM migrated_files")}
    pending = {name: content for name in files.keys() - done if (content := _read(files[name], folder))}
    if not pending:
        return
    with database.transaction(write=True) as connection:
        # Of several that describe one output, the first is kept: the library's own, or else the latest job.
        for name in sorted(pending, key=lambda name: -pending[name].get("submitted_at", float("inf"))):
            if connection.execute("INSERT OR IGNORE INTO migrated_files VALUES (?)", [name]).rowcount:
                _copy(connection, files[name], pending[name])


def _read(path: Path, folder: Path) -> dict[str, Any] | None:
    """None for a file that is damaged or of an unknown version, and for a job that is still running."""
    with suppress(*_UNREADABLE):
        content: dict[str, Any] = json.loads(path.read_bytes())
        kind = path.parent.name, content["version"]
        if kind == ("library", 1) and os.fsencode(content["path"]):
            return content
        record = JobRecord.model_validate(content)
        if kind == ("history", 3) and record.id == path.stem:
            return None if record.is_active and is_locked(log_path(folder, record)) else dict(record)
        if kind in (("jobs", 1), ("jobs", 2)) and record.id == path.stem:
            record.is_queued_by_app = True
            return None if record.is_active and _is_alive(content["owner"]) else dict(record)
    return None


def _is_alive(owner: dict[str, Any]) -> bool:
    try:
        return bool(abs(psutil.Process(owner["pid"]).create_time() - owner["started_at"]) < 2)
    except psutil.Error:
        return False


def _copy(connection: sqlite3.Connection, path: Path, content: dict[str, Any]) -> None:
    if path.parent.name == "library":
        _add_entry(connection, content)
        return
    record = JobRecord(**content)
    row = [record.id, json_line(record)]
    connection.execute("INSERT OR IGNORE INTO jobs (id, record) VALUES (?, ?)", row)
    with suppress(OSError):  # most jobs have none
        result = (path.parent / "results" / path.name).read_text(errors="replace")
        connection.execute("INSERT OR IGNORE INTO results VALUES (?, ?)", [record.id, result])
    if path.parent.name == "jobs" and record.outcome:  # those releases had no library
        request = record.request
        with suppress(*_UNREADABLE):
            options = {key: request[key] for key in ("device", "trust_remote_code") if key in request}
            entry = {"path": request["output"], "recipe": request["recipe"], "options": options}
            entry |= {"outcome": record.outcome.model_dump(), "created_at": record.submitted_at}
            _add_entry(connection, entry)


def _add_entry(connection: sqlite3.Connection, entry: dict[str, Any]) -> None:
    row = [os.fsencode(entry["path"]), json.dumps(entry)]
    connection.execute("INSERT OR IGNORE INTO library VALUES (?, ?)", row)
