"""Bytes at their places in files. Nothing here needs torch."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from mqtui.errors import JobError


class Span(NamedTuple):
    offset: int
    size_bytes: int


def read_spans(path: Path, spans: Iterable[Span], data: memoryview) -> None:
    """Fill `data` with the spans, end to end."""
    with path.open("rb") as stream:
        for offset, size_bytes in spans:
            stream.seek(offset)
            if stream.readinto(data[:size_bytes]) != size_bytes:
                raise JobError(
                    f"{path} has become shorter since it was opened.",
                    "Restore it and run again.",
                    code="source-changed",
                    where=str(path),
                )
            data = data[size_bytes:]


def write_spans(path: Path, spans: Iterable[Span], data: memoryview) -> list[int]:
    """The inverse of `read_spans`. Returns each span's checksum."""
    checksums = []
    with path.open("r+b") as stream:
        for offset, size_bytes in spans:
            checksums.append(checksum(data[:size_bytes]))
            stream.seek(offset)
            stream.write(data[:size_bytes])
            data = data[size_bytes:]
    return checksums


def checksum(data: memoryview) -> int:
    return xxh3_64_intdigest(data)


def make_durable(path: Path) -> None:
    """Wait until a file's data, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
