"""Whether a local source still holds the bytes that a job read, whatever its times and permissions say."""

import hashlib
import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from mqtui.atomic import read_cache, write_cache
from mqtui.checkpoint.background import BackgroundPool
from mqtui.checkpoint.sources import Source, file_stamp
from mqtui.locations import cache_folder

_WINDOW_BYTES = 16 << 20
_LEAST_CACHED_BYTES = 64 << 20


class Reading(NamedTuple):
    """A file as it was when a job began to read it."""

    file: str
    stamp: str
    digest: str | None
    """None until it is known."""


def content_digest(path: Path) -> str:
    """The file is memory-mapped, which from the page cache is about four times as fast as reading it."""
    digest = xxh3_128()
    with path.open("rb") as stream:
        size_bytes = os.fstat(stream.fileno()).st_size
        for start in range(0, size_bytes, _WINDOW_BYTES):
            length = min(_WINDOW_BYTES, size_bytes - start)
            with mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=start) as window:
                digest.update(window)
    return digest.hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cached_digest(digest: Callable[[Path], str], path: Path, known: str | None = None) -> str:
    """The digest, cached for a large file until its size or times change. `known` is cached as given."""
    if path.stat().st_size < _LEAST_CACHED_BYTES:
        return known or digest(path)
    key = os.fsencode(f"{digest.__name__} {file_stamp(path)} {path.resolve()}")
    kept = cache_folder() / "digests" / hashlib.sha256(key).hexdigest()
    if not known and (content := read_cache(kept)):
        return content.decode()
    write_cache(kept, (known := known or digest(path)).encode())
    return known


def digests_of(source: Source, files: Iterable[str]) -> dict[str, str]:
    """Empty for a Hub source, because its commit already identifies the content."""
    return (
        {} if source.revision else {file: cached_digest(content_digest, source.fetch(file)) for file in files}
    )


class SourceWatch:
    """Hashes each source shard in the background while the job reads it, so both use the page cache."""

    def __init__(self, source: Source, known: Iterable[Reading] = ()) -> None:
        self._source = source
        self._readings = {reading.file: reading for reading in known}
        self._news: deque[Reading] = deque()
        self._digesting: list[Future[None]] = []
        self._lock = threading.Lock()
        self._pool = BackgroundPool()

    def opening(self, file: str) -> None:
        with self._lock:
            if self._source.revision is None and file not in self._readings:
                self._note(Reading(file, _stamp(self._source, file), None))
                self._digesting.append(self._pool.submit(self._digest, self._readings[file]))

    def news(self) -> list[Reading]:
        """The readings that were added or completed since the last call."""
        return [self._news.popleft() for _ in range(len(self._news))]

    def readings(self) -> list[Reading]:
        """Wait for the digests, and return a reading for every file that was opened."""
        wait(self._digesting)
        return list(self._readings.values())

    def close(self) -> None:
        self._pool.shutdown()

    def _digest(self, reading: Reading) -> None:
        digest = content_digest(self._source.fetch(reading.file))
        if _stamp(self._source, reading.file) == reading.stamp:
            self._note(reading._replace(digest=digest))

    def _note(self, reading: Reading) -> None:
        self._readings[reading.file] = reading
        self._news.append(reading)


class SourceChanges(NamedTuple):
    same: dict[str, Reading]
    """The unchanged files, each with its current stamp and its digest."""
    changed: set[str]
    unknown: set[str]
    """The files whose stamp changed before their digest was taken."""


def compare_with_now(source: Source, readings: Iterable[Reading]) -> SourceChanges:
    """Only files that were touched, or that lack a digest, are read."""
    digests: dict[tuple[str, str], str | None] = {}
    for file, stamp, digest in readings:
        digests[file, stamp] = digest or digests.get((file, stamp))
    now: dict[str, Reading] = {}
    changed, unknown = set(), set()
    for (file, stamp), digest in digests.items():
        if file not in now:
            current = _stamp(source, file)
            digest_now = digests.get((file, current)) or content_digest(source.fetch(file))
            now[file] = Reading(file, current, digest_now)
        if digest and digest != now[file].digest:
            changed.add(file)
        elif not digest and stamp != now[file].stamp:
            unknown.add(file)
    return SourceChanges({file: now[file] for file in now.keys() - changed - unknown}, changed, unknown)


def _stamp(source: Source, file: str) -> str:
    return f"{source.name} {source.stamp(file)}"
