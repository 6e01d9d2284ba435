"""Each output shard's SHA-256, taken as soon as the shard is full and while it is still in the page cache."""

import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from mqtui.checkpoint.digests import file_sha256


class Checksums:
    def __init__(self, data_bytes: Mapping[Path, int]) -> None:
        self._missing = dict(data_bytes)
        self._digests: dict[Path, Future[str]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(thread_name_prefix="checksum")

    def wrote(self, path: Path, size_bytes: int) -> None:
        with self._lock:
            self._missing[path] -= size_bytes
            self._digests.pop(path, None)

    def synced(self, path: Path) -> None:
        """A shard that an earlier run or another rank helped to fill never counts as full here."""
        with self._lock:
            if self._missing[path] == 0 and path not in self._digests:
                self._digests[path] = self._pool.submit(_digest, path)

    def of(self, paths: Iterable[Path]) -> dict[str, str]:
        """By file name, once all writing is over."""
        digests = {path.name: self._digests.get(path) or self._pool.submit(_digest, path) for path in paths}
        return {name: digest.result() for name, digest in digests.items()}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _digest(path: Path) -> str:
    digest = file_sha256(path)
    # Dropped from the page cache, the shard's pages go to the next one and the source keeps its own.
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return digest
