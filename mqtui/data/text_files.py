"""Readers of plain text, JSON and CSV, any of which may be compressed with gzip."""

import codecs
import csv
import gzip
import io
import json
import mmap
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, pairwise, product, zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec

from mqtui.data.chats import is_turn
from mqtui.data.documents import FIELDS, field_name
from mqtui.data.records import MAX_RECORD_BYTES, Entries, bad_file, too_long
from mqtui.errors import InputError

_READ_AHEAD = 1 << 16
_VALUES = msgspec.json.Decoder(msgspec.Raw)
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_LINES_TO_HEADER = 20


@contextmanager
def _text(path: Path) -> Iterator[io.TextIOWrapper]:
    """UTF-8, UTF-16 or UTF-32, with any line ends."""
    remedy = 'Save it as UTF-8. In Excel that is "CSV UTF-8".'
    try:
        with gzip.open(path) if _is_compressed(path) else path.open("rb") as raw:
            stream = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            if "\0" in stream.read(_READ_AHEAD):
                raise bad_file(path, " is not UTF-8 text (it holds NUL bytes).", remedy, "data-not-utf8")
            stream.seek(0)
            yield stream
    except UnicodeError:
        raise bad_file(path, " is not UTF-8 text.", remedy, "data-not-utf8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise bad_file(path, f" is damaged: {error}.", "Compress it again.", "data-damaged") from None


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise too_long(path, f"line {number}")
        yield line


def text_pieces(path: Path, size: int) -> Entries:
    """A text without the space at its ends, in pieces of `size` characters."""
    with _text(path) as stream:
        start = stream.tell()
        while (text := stream.read(_READ_AHEAD)).isspace():
            start = stream.tell()
        stream.seek(start)
        stream.read(len(text) - len(text.lstrip()))
        pieces = (piece for piece in iter(partial(stream.read, size), "") if not piece.isspace())
        for piece, following in pairwise(chain(pieces, [""])):
            yield "", partial(str, piece) if following else piece.rstrip


def json_records(path: Path) -> Entries:
    """People give either suffix to either form: one record a line, or records that span lines."""
    with _text(path) as stream:
        is_lines = _is_json_lines(stream, path)
        stream.seek(0)
        yield from _json_lines(stream, path) if is_lines else _json_document(_mapped(stream, path), path)


def _is_json_lines(stream: IO[str], path: Path) -> bool:
    """Whether the first line is a whole record. A list on the only line holds records instead."""
    lines = filter(str.strip, iter(partial(stream.readline, _READ_AHEAD), ""))
    if not (first := next(lines, "")):
        return True
    if re.match(r"\s*\[", first):
        if not (first.endswith("\n") and next(lines, "")):
            return False
    elif not first.endswith("\n"):
        first += stream.readline(MAX_RECORD_BYTES)
    try:
        _parse(first, path, "line 1")
    except InputError:
        return False
    return True


def _json_lines(stream: IO[str], path: Path) -> Entries:
    lines = ((number, line) for number, line in enumerate(_lines(stream, path), 1) if not line.isspace())
    for count, (number, line) in enumerate(lines, 1):
        place = f"record {count} on line {number}"
        yield place, partial(_parse, line, path, place)


def _mapped(stream: io.TextIOWrapper, path: Path) -> memoryview:
    """The text in UTF-8, mapped from a file so that it takes no memory of its own."""
    if stream.encoding.startswith("utf-8") and not _is_compressed(path):
        content = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        return content[len(codecs.BOM_UTF8) * (stream.encoding == "utf-8-sig") :]
    with TemporaryFile("w+", encoding="utf-8") as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))


def _json_document(content: memoryview, path: Path) -> Entries:
    """Each `Raw` is a view of the file, not a copy."""

    def parse(record: msgspec.Raw, place: str) -> Any:
        if len(record) > MAX_RECORD_BYTES:
            raise too_long(path, place)
        return _parse(bytes(record), path, place)

    def records_in(value: msgspec.Raw) -> list[msgspec.Raw]:
        """A list holds records, unless it is one chat."""
        if memoryview(value)[0] != ord("["):
            return [value]
        elements = _ELEMENTS.decode(value)
        first = parse(elements[0], "record 1") if elements else {}
        return [value] if is_turn(first) and not first.get("text") else elements

    try:
        for count, record in enumerate(
            chain.from_iterable(map(records_in, _VALUES.decode_lines(content))), 1
        ):
            yield f"record {count}", partial(parse, record, f"record {count}")
    except (msgspec.DecodeError, RecursionError) as error:
        found = re.search(r"\(byte (\d+)\)", str(error))
        line = 1 + sum(1 for _ in re.finditer(rb"\n", content[: int(found[1]) if found else None]))
        raise _not_json(path, f"line {line}", str(error)) from None


def _parse(record: str | bytes, path: Path, place: str) -> Any:
    try:
        return json.loads(record)
    except UnicodeError:
        raise bad_file(path, f", {place}, is not UTF-8 text.", "Save it as UTF-8.", "data-not-utf8") from None
    except (ValueError, RecursionError) as error:
        raise _not_json(path, place, getattr(error, "msg", str(error))) from None


def _not_json(path: Path, place: str, fault: str) -> InputError:
    remedy = "Give one record a line, or one list. Remove comments, trailing commas, NaN and lone surrogates."
    return bad_file(path, f", {place}, is not JSON: {fault}.", remedy, "data-not-json")


def csv_rows(path: Path) -> Entries:
    """The header is the first line, or else the one that names the most known columns."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    with _text(path) as stream:
        top = list(islice(_lines(stream, path), _LINES_TO_HEADER))
        if not any(map(str.strip, top)):
            return
        skipped, names, dialect = _header(top, path)

        def rows() -> Any:
            stream.seek(0)
            return csv.reader(islice(_lines(stream, path), skipped, None), strict=True, **dialect)

        if dialect["delimiter"] == "\t" and not _parses(rows()):  # TSV is often written without quoting
            dialect["quoting"] = csv.QUOTE_NONE
        reader, line, count = rows(), skipped + 1, 0
        try:
            for cells in reader:
                if any(map(str.strip, cells[len(names) :])):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
                if any(cell.strip().strip("`") for cell in cells):  # a pasted table may end in a fence
                    count += 1
                    yield (
                        f"record {count} on line {line}",
                        partial(dict, zip_longest(names, cells[: len(names)])),
                    )
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            remedy = "Put quotes around a cell that holds the delimiter or a quote, and double its quotes."
            raise bad_file(path, f", line {line}, is not CSV: {error}.", remedy, "data-not-csv") from None


def _header(lines: list[str], path: Path) -> tuple[int, list[str], dict[str, Any]]:
    """The number of lines up to the header's end, its cells, and the options of `csv.reader`."""
    found = []
    for (number, line), delimiter in product(enumerate(lines, 1), _DELIMITERS):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if known := len(FIELDS.intersection(map(field_name, names))):
            is_spaced = len(names) > 1 and line.count(f"{delimiter} ") >= len(names) - 1
            dialect = {"delimiter": delimiter if len(names) > 1 else _NO_DELIMITER}
            found.append(((number == 1, known), (number, names, dialect | {"skipinitialspace": is_spaced})))
    if not found:
        remedy = 'Name its columns in the first line: "text", "messages", or "prompt" and "response".'
        raise bad_file(path, " has no header that names a column of text.", remedy, "data-no-header")
    return max(found, key=lambda own: own[0])[1]


def _parses(rows: Iterator[list[str]]) -> bool:
    try:
        for _ in rows:
            pass
    except csv.Error:
        return False
    return True
