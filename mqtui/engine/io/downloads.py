"""Source shards, downloaded one after another in the background while earlier ones are quantized."""

import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, wait
from pathlib import Path

from mqtui.checkpoint.background import BackgroundPool, first_result
from mqtui.checkpoint.digests import SourceWatch
from mqtui.checkpoint.sources import Source
from mqtui.errors import JobError
from mqtui.events import Emit, Progress

_STOP_S = 2  # for a transfer to notice that it is no longer wanted, and to tidy up


class Downloads:
    """With a `folder`, shards go there rather than into the Hub cache, and only those are ever dropped."""

    def __init__(
        self,
        source: Source,
        shards: Iterable[str],
        folder: Path | None,
        emit: Emit,
        watch: SourceWatch | None = None,
    ) -> None:
        self._source, self._folder, self._emit, self._watch = source, folder, emit, watch
        self._present = {file: path for file in shards if (path := source.local_path(file))}
        self._total_bytes = sum(source.files[file] for file in shards if file not in self._present)
        self._done_bytes = 0
        self._requests: dict[str, Future[Path]] = {}
        self._lock = threading.Lock()
        self._pool = BackgroundPool()
        self._closed: Future[Path] = Future()

    def path(self, file: str) -> Path:
        """Where the shard is, once it has arrived."""
        if self._watch:
            self._watch.opening(file)
        if file in self._present:
            return self._present[file]
        return first_result(self._request(file), self._closed)

    def prefetch(self, files: Iterable[str]) -> None:
        for file in files:
            if file not in self._present:
                self._request(file)

    def drop(self, file: str) -> None:
        if self._folder and file not in self._present:
            (self._folder / file).unlink(missing_ok=True)

    def close(self, keep_files: bool) -> None:
        """Stop downloading, and release every thread that waits for a shard."""
        if not self._closed.done():
            self._closed.set_exception(CancelledError())
            self._pool.shutdown()
            wait([request for request in list(self._requests.values()) if request.running()], _STOP_S)
        if self._folder and not keep_files:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _request(self, file: str) -> Future[Path]:
        with self._lock:
            if file not in self._requests:
                self._requests[file] = self._pool.submit(self._download, file)
            return self._requests[file]

    def _download(self, file: str) -> Path:
        self._report(0)
        path = self._source.fetch(file, self._folder, self._report)
        if path.stat().st_size != self._source.files[file]:
            raise JobError(
                f"{file} was downloaded with the wrong size.",
                f"Delete {path} and run again.",
                code="download-damaged",
                where=str(path),
            )
        self._done_bytes += self._source.files[file]
        self._report(0)
        return path

    def _report(self, received_bytes: int) -> None:
        if self._closed.done():
            raise CancelledError
        done = min(self._done_bytes + received_bytes, self._total_bytes)
        self._emit(Progress(label="Downloading", done=done, total=self._total_bytes))
