"""The records of a calibration file. Only their positions are held, and each is read when it is sampled."""

import codecs
import json
import mmap
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TextIO

import msgspec

from mqtui.errors import InputError
from mqtui.preset.files import CALIBRATION_SUFFIXES

MAX_RECORDS = 2_000_000
"""Later ones are not read."""
MAX_RECORD_BYTES = 32_000_000
# Plain text is sampled in pieces of this many characters a token, so that one piece fills a row.
_CHARACTERS_PER_TOKEN = 8
_READ_AHEAD = 1 << 16
_VALUES = msgspec.json.Decoder(msgspec.Raw)
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])

Record = tuple[str, Any]
"""Where a document is, for messages, and the document."""


class Records(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Record: ...


def file_records(path: Path, sequence_length: int) -> Records:
    suffix = path.suffix.lower()
    if suffix not in CALIBRATION_SUFFIXES:
        kinds = ", ".join(CALIBRATION_SUFFIXES)
        raise _bad_file(path, f" is not a {kinds} file.", "Save the text as one of those.", "data-kind")
    if suffix == ".txt":
        return _Pieces(path, sequence_length * _CHARACTERS_PER_TOKEN)
    with _reading(path), path.open("rb") as stream:
        _checked((head := stream.read(_READ_AHEAD)).decode("latin-1"), path)
        if not head:
            return []
        content = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    content = content[len(codecs.BOM_UTF8) :] if head.startswith(codecs.BOM_UTF8) else content
    # People give either suffix to either form.
    return _JsonLines(path, content) if _is_json_lines(path, content) else _JsonDocument(path, content)


def no_text(name: str) -> InputError:
    remedy = "Put some pages of text in it, or leave the calibration's data unset."
    return InputError(f"{name} holds no text.", remedy, code="data-empty", where=name)


def no_datasets_package(name: str) -> InputError:
    cause = f"{name} is not a file, and Hub data sets need the datasets package."
    remedy = "Install mqtui with its extra: pip install '.[datasets]' in a clone."
    return InputError(cause, remedy, code="datasets-missing", where=name)


def is_turn(record: Any) -> bool:
    return isinstance(record, dict) and bool(record.keys() & {"role", "from"})


class _Pieces:
    """A text without the space at its ends, in pieces of `size` characters."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path, size
        self._starts: list[int] = []
        with _reading(path), path.open(encoding="utf-8-sig") as stream:
            _skip_space(stream)
            while len(self._starts) < MAX_RECORDS:
                start, piece = stream.tell(), stream.read(size)
                if not piece:
                    break
                if _checked(piece, path).strip():
                    self._starts.append(start)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Record:
        with _reading(self._path), self._path.open(encoding="utf-8-sig") as stream:
            stream.seek(self._starts[index])
            piece = stream.read(self._size)
        return str(self._path), piece.rstrip() if index == len(self) - 1 else piece


def _lines(content: memoryview) -> Iterator[tuple[int, int, int]]:
    """The number, first byte and end of each line that is not blank."""
    for number, line in enumerate(re.finditer(rb"(?m)^[^\S\n]*(\S.*)?", content), 1):
        if line.lastindex:
            yield number, *line.span()


def _is_json_lines(path: Path, content: memoryview) -> bool:
    """Whether the first line is a whole record. A list on the only line holds records instead."""
    lines = [content[start:end] for _, start, end in islice(_lines(content), 2)]
    if not lines or (len(lines) == 1 and re.match(rb"\s*\[", lines[0])):
        return False
    try:
        _parse(lines[0], path, "line 1")
    except InputError:
        return False
    return True


class _JsonLines:
    """One record a line."""

    def __init__(self, path: Path, content: memoryview) -> None:
        self._path, self._content = path, content
        self._lines = array("q", chain.from_iterable(islice(_lines(content), MAX_RECORDS)))

    def __len__(self) -> int:
        return len(self._lines) // 3

    def __getitem__(self, index: int) -> Record:
        number, start, end = (self._lines[3 * index + field] for field in range(3))
        place = f"record {index + 1} on line {number}"
        return f"{self._path}, {place}", _parse(self._content[start:end], self._path, place)


class _JsonDocument:
    """A list of records, or records that span lines. Each `Raw` is a view of the file, not a copy."""

    def __init__(self, path: Path, content: memoryview) -> None:
        self._path = path
        try:
            values = _VALUES.decode_lines(content)
            self._records = list(islice(chain.from_iterable(map(self._records_in, values)), MAX_RECORDS))
        except (msgspec.DecodeError, RecursionError) as error:
            found = re.search(r"\(byte (\d+)\)", str(error))
            line = 1 + sum(1 for _ in re.finditer(rb"\n", content[: int(found[1]) if found else None]))
            raise _not_json(path, f"line {line}", str(error)) from None

    def _records_in(self, value: msgspec.Raw) -> list[msgspec.Raw]:
        """A list holds records, unless it is one chat."""
        if memoryview(value)[0] != ord("["):
            return [value]
        elements = _ELEMENTS.decode(value)
        return [value] if elements and is_turn(_parse(elements[0], self._path, "record 1")) else elements

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        place = f"record {index + 1}"
        return f"{self._path}, {place}", _parse(self._records[index], self._path, place)


def _skip_space(stream: TextIO) -> None:
    while True:
        start, text = stream.tell(), stream.read(_READ_AHEAD)
        if not text.isspace():
            stream.seek(start)
            stream.read(len(text) - len(text.lstrip()))
            return


def _parse(record: memoryview | msgspec.Raw, path: Path, place: str) -> Any:
    if len(record) > MAX_RECORD_BYTES:
        cause = f", {place}, is over the limit of {MAX_RECORD_BYTES:,} bytes for a record."
        raise _bad_file(path, cause, "Split it into several records.", "data-record-too-long")
    with _reading(path):
        text = bytes(record).decode()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(path, place, getattr(error, "msg", str(error))) from None


def _checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise _bad_file(
            path, " is not UTF-8 text (it holds NUL bytes).", "Save it as UTF-8.", "data-not-utf8"
        )
    return text


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise _bad_file(path, " is not UTF-8 text.", "Save it as UTF-8.", "data-not-utf8") from None
    except OSError as error:
        raise _bad_file(
            path, f" cannot be read: {error.strerror}.", "Check the path.", "data-unreadable"
        ) from None


def _not_json(path: Path, place: str, fault: str) -> InputError:
    remedy = "Give one record a line, or one list. Remove comments, trailing commas, NaN and lone surrogates."
    return _bad_file(path, f", {place}, is not JSON: {fault}.", remedy, "data-not-json")


def _bad_file(path: Path, cause: str, remedy: str, code: str) -> InputError:
    return InputError(f"{path}{cause}", remedy, code=code, where=str(path))
