"""The records of a calibration file, read one at a time: only their places in the file are held."""

import codecs
import json
import re
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TextIO

from mqtui.errors import InputError
from mqtui.preset.files import CALIBRATION_SUFFIXES

MAX_RECORDS = 2_000_000
"""Later ones are not read."""
MAX_RECORD_BYTES = 32_000_000
# Plain text is sampled in pieces of this many characters a token, so that one piece fills a row.
_CHARACTERS_PER_TOKEN = 8
_READ_AHEAD = 1 << 16
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\r\n]*")

Record = tuple[str, Any]
"""Where a document is, for messages, and the document."""
Span = tuple[int, int, int]
"""A record's first byte, its length and its first line."""


class Records(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Record: ...


def file_records(path: Path, sequence_length: int) -> Records:
    suffix = path.suffix.lower()
    if suffix not in CALIBRATION_SUFFIXES:
        kinds = ", ".join(CALIBRATION_SUFFIXES)
        raise _bad_file(path, f" is not a {kinds} file.", "Save the text as one of those.", "data-kind")
    return _Pieces(path, sequence_length * _CHARACTERS_PER_TOKEN) if suffix == ".txt" else _JsonRecords(path)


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


class _JsonRecords:
    """One record after another, or lists of them. People give either suffix to either form."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spans = array("q")
        # Latin-1 gives a character for each byte, so places in this text are places in the file.
        with _reading(path), path.open(encoding="latin-1", newline="") as stream:
            start = len(codecs.BOM_UTF8) if stream.read(3).encode("latin-1") == codecs.BOM_UTF8 else 0
            stream.seek(start)
            for span in islice(_records(_Window(stream, start)), MAX_RECORDS):
                if span[1] > MAX_RECORD_BYTES:
                    raise _too_long(path, span[2])
                self._spans.extend(span)

    def __len__(self) -> int:
        return len(self._spans) // 3

    def __getitem__(self, index: int) -> Record:
        path = self._path
        start, size_bytes, line = (self._spans[3 * index + field] for field in range(3))
        with _reading(path), path.open("rb") as stream:
            stream.seek(start)
            text = _checked(stream.read(size_bytes).decode(), path)
        return f"{path}, record {index + 1} on line {line}", _parse(text, path, line)


def _records(window: "_Window") -> Iterator[Span]:
    while not window.take(""):
        start, line = window.position, window.line
        if not window.take("["):
            yield window.take_value()[0]
            continue
        elements = _elements(window)
        for span, first in islice(elements, 1):
            if is_turn(first):  # the list is one chat
                deque(elements, maxlen=0)
                yield start, window.position - start, line
            else:
                yield span
                yield from (span for span, _ in elements)


def _elements(window: "_Window") -> Iterator[tuple[Span, Any]]:
    """Of the list that has just been opened."""
    if window.take("]"):
        return
    yield window.take_value()
    while not window.take("]"):
        if not window.take(","):
            raise _not_json(window.path, window.line, "Expecting ',' delimiter")
        yield window.take_value()


class _Window:
    """The part of a JSON file that is being looked at."""

    def __init__(self, stream: TextIO, start: int) -> None:
        self._stream, self._start = stream, start
        self._text, self._at = "", 0
        self.path, self.line = Path(stream.name), 1

    @property
    def position(self) -> int:
        return self._start + self._at

    def take(self, mark: str) -> bool:
        """Step over any space, and over this character if it comes next. The empty one is the file's end."""
        self._skip_space()
        found = self._text[self._at : self._at + 1] == mark
        self._at += len(mark) if found else 0
        return found

    def take_value(self) -> tuple[Span, Any]:
        self._skip_space()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                path = self.path
                if not (self._stops_short(error) and self._extend()):
                    _parse(_checked(self._text[self._at :], path), path, self.line)  # names the fault
                if len(self._text) > 2 * MAX_RECORD_BYTES:
                    raise _too_long(path, self.line) from None
        span = self.position, end - self._at, self.line
        self._move_to(end)
        return span, value

    def _stops_short(self, error: Exception) -> bool:
        """Whether the fault may be only that the window ends."""
        return isinstance(error, json.JSONDecodeError) and (
            error.msg.startswith("Unterminated") or error.pos > len(self._text) - _READ_AHEAD
        )

    def _skip_space(self) -> None:
        while space := _SPACE.match(self._text, self._at):
            self._move_to(space.end())
            if self._at < len(self._text) or not self._extend():
                return

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _extend(self) -> bool:
        rest = self._text[self._at :]
        more = self._stream.read(max(len(rest), _READ_AHEAD))
        self._start, self._text, self._at = self.position, rest + more, 0
        return bool(more)


def _skip_space(stream: TextIO) -> None:
    while True:
        start, text = stream.tell(), stream.read(_READ_AHEAD)
        if not text.isspace():
            stream.seek(start)
            stream.read(len(text) - len(text.lstrip()))
            return


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _not_json(path, first_line + error.lineno - 1, error.msg) from None
    except (ValueError, RecursionError):
        cause = f", from line {first_line}, is nested too deeply or holds an overlong number."
        raise _bad_file(path, cause, "Check the file.", "data-not-json") from None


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


def _too_long(path: Path, line: int) -> InputError:
    cause = f", line {line}, starts a record that is over the limit of {MAX_RECORD_BYTES:,} bytes."
    return _bad_file(path, cause, "Split it into several records.", "data-record-too-long")


def _not_json(path: Path, line: int, fault: str) -> InputError:
    remedy = "Give one record a line, or one list of records, with no comments or trailing commas."
    return _bad_file(path, f", line {line}, is not JSON: {fault}.", remedy, "data-not-json")


def _bad_file(path: Path, cause: str, remedy: str, code: str) -> InputError:
    return InputError(f"{path}{cause}", remedy, code=code, where=str(path))
