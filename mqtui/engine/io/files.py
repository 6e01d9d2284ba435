"""Bytes at their places in files. Pieces that lie side by side are read or written in one call."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from mqtui.errors import JobError

Piece = tuple[int, memoryview]
"""An offset in a file, and the memory that holds the bytes from there on."""

_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")


def read_pieces(path: Path, pieces: Iterable[Piece]) -> None:
    with path.open("rb", buffering=0) as stream:
        for offset, buffers in adjacent(pieces):
            while buffers:
                if not (size_bytes := os.preadv(stream.fileno(), buffers[:_MOST_BUFFERS], offset)):
                    raise JobError(
                        f"{path} has become shorter since it was opened.",
                        "Restore it and run again.",
                        code="source-changed",
                        where=str(path),
                    )
                offset += size_bytes
                while buffers and size_bytes >= len(buffers[0]):
                    size_bytes -= len(buffers.pop(0))
                if size_bytes:  # one call reads at most 2 GiB
                    buffers[0] = buffers[0][size_bytes:]


def write_pieces(path: Path, pieces: Iterable[Piece]) -> None:
    with path.open("r+b") as stream:
        for offset, data in pieces:
            stream.seek(offset)
            stream.write(data)


def adjacent(pieces: Iterable[Piece]) -> Iterator[tuple[int, list[memoryview]]]:
    """Each span of the file that the pieces fill without a gap: its offset, and its pieces in order."""
    buffers: list[memoryview] = []
    start = end = 0
    for offset, data in sorted(filter(itemgetter(1), pieces), key=itemgetter(0)):
        if offset != end:
            if buffers:
                yield start, buffers
            start, buffers = offset, []
        buffers.append(data)
        end = offset + len(data)
    if buffers:
        yield start, buffers


def make_durable(path: Path) -> None:
    """Wait until a file's data, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
            with suppress(OSError):  # network file systems have no such call
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)
