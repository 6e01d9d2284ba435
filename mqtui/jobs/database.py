"""The SQLite database that holds a user's queue, job history and library.

It keeps SQLite's default rollback journal, because a write-ahead log does not work between machines that
share a home. A writer then blocks readers while it commits, so transactions are few and short.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mqtui.errors import JobError
from mqtui.locations import data_folder

_BUSY_TIMEOUT_S = 10
POLL_TIMEOUT_S = 0.1
"""A suspended process can hold a lock for hours, so a reader that will soon ask again does not wait."""
_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
-- Saving a job replaces its row, which gives it a new revision. Apps compare revisions to find changes.
CREATE TABLE IF NOT EXISTS jobs (revision INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, record TEXT);
CREATE TABLE IF NOT EXISTS results (job_id TEXT PRIMARY KEY, result TEXT);
CREATE TABLE IF NOT EXISTS library (path BLOB PRIMARY KEY, entry TEXT);
CREATE TABLE IF NOT EXISTS migrated_files (name TEXT PRIMARY KEY);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class DatabaseError(JobError):
    """The database cannot be read or written."""


class Database:
    """One object serves one thread. It is connected only during a transaction."""

    def __init__(self, folder: Path | None = None, timeout_s: float | None = None) -> None:
        self.folder = (folder or data_folder()).absolute()
        self.path = self.folder / "mqtui.sqlite3"
        self._timeout_s = timeout_s or _BUSY_TIMEOUT_S
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Commit at the end, or roll back on an exception. A nested transaction is part of the outer one."""
        if self._connection:
            yield self._connection
            return
        try:
            with closing(self._connect(write)) as connection, connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                self._connection = connection
                yield connection
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._explained(error) from None
        finally:
            self._connection = None

    def select(self, query: str, *parameters: object) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(query, parameters).fetchall()

    def change(self, statement: str, *parameters: object) -> None:
        with self.transaction(write=True) as connection:
            connection.execute(statement, parameters)

    def require_writable(self) -> None:
        """SQLite opens a read-only file without complaint, so this writes to it."""
        self.change(f"PRAGMA user_version = {_VERSION}")

    def _explained(self, error: sqlite3.DatabaseError | OSError) -> DatabaseError:
        cause, where = f"The job history and library in {self.path} cannot be used: {error}.", str(self.path)
        if not isinstance(error, sqlite3.OperationalError | OSError):
            remedy = "Move that file away. Your checkpoints are intact: `mqtui list --add` lists them again."
            return DatabaseError(cause, remedy, code="database-damaged", where=where)
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            remedy = "Resume or end any suspended mqtui."
            return DatabaseError(cause, remedy, code="database-busy", where=where)
        remedy = "Check the disk's free space and the file's permissions."
        return DatabaseError(cause, remedy, code="database-unwritable", where=where)

    def _connect(self, write: bool) -> sqlite3.Connection:
        """Reading creates no file: a database that does not exist reads as an empty one."""
        if write:
            self.folder.mkdir(parents=True, exist_ok=True)
        location = self.path if write or self.path.exists() else ":memory:"
        connection = sqlite3.connect(location, timeout=self._timeout_s, isolation_level=None)
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            cause = f"The job history and library in {self.path} were written by a later mqtui."
            raise DatabaseError(cause, "Upgrade mqtui.", code="database-too-new", where=str(self.path))
        if version == 0:
            connection.executescript(_SCHEMA)
        return connection
