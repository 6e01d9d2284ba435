"""The records of any source. They are only ever streamed, and each is parsed when it is wanted."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mqtui.errors import InputError

MAX_RECORDS = 2_000_000
"""Later ones are not read."""
MAX_RECORD_BYTES = 32_000_000

Entries = Iterator[tuple[str, Callable[[], Any]]]
"""What a file's reader gives: each record's place in the file, and a function that parses it."""


class Record(NamedTuple):
    where: str
    """For messages."""
    read: Callable[[], Any]
    """It must be called before the next record is taken."""
    folder: Path | None = None
    """Where the paths of its images start. A record that is not from this disk may name no file."""

    @classmethod
    def of(cls, where: str, value: Any) -> "Record":
        return cls(where, lambda: value)


def without_nulls(value: Any) -> Any:
    """Arrow gives each mapping of a column the keys of all the others, with nulls for values."""
    if isinstance(value, dict):
        return {key: without_nulls(own) for key, own in value.items() if own is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def bad_record(
    where: str, fault: str, remedy: str = "Repair the record.", code: str = "data-record-unusable"
) -> InputError:
    return InputError(f"{where} {fault}.", remedy, code=code, where=where)


def bad_file(path: Path, cause: str, remedy: str, code: str) -> InputError:
    return InputError(f"{path}{cause}", remedy, code=code, where=str(path))


def too_long(path: Path, place: str) -> InputError:
    cause = f", {place}, is over the limit of {MAX_RECORD_BYTES:,} bytes for a record."
    return bad_file(path, cause, "Split it into several records.", "data-record-too-long")


def no_text(name: str) -> InputError:
    remedy = "Put some pages of text in it, or leave the calibration's data unset."
    return InputError(f"{name} holds no text.", remedy, code="data-empty", where=name)
