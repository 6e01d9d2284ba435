"""A checkpoint on the Hugging Face Hub, pinned to one commit. Weights are downloaded only on request."""

import errno
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore
from huggingface_hub.utils._xet import abort_xet_session
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential
from tqdm import tqdm

from mqtui.atomic import read_cache, write_cache
from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG
from mqtui.checkpoint.background import BackgroundPool
from mqtui.checkpoint.headers import header_length
from mqtui.checkpoint.sources import LocalSource, OnBytes, Source, read_header, read_span
from mqtui.errors import InputError, JobError
from mqtui.locations import cache_folder
from mqtui.text import one_line

TIMEOUT_S = 20
_FIRST_REQUEST_BYTES = 262_144  # holds the header of a shard with some 2,000 tensors
_REPORT_EVERY_S = 0.1
_TIDY_UP_S = 1  # for a stopped download to delete its partial file


class HubUnreachable(JobError):
    """The network or the Hub failed; the same request may work later."""


@contextmanager
def hub_errors(repo: str, revision: str | None = None) -> Iterator[None]:
    """Turn the Hub client's failures into advice. Its own messages are left out: they hold signed URLs."""
    try:
        yield
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _translate_error(cause or error, repo, revision) from None


def hub_reason(refusal: errors.HfHubHTTPError) -> str:
    """The Hub's own message as a sentence, if any. URLs lose their queries, which may be signatures."""
    said = re.sub(r"(?<=\w)\?\S+", "", one_line(refusal.server_message or ""))
    return f" The Hub says: {said[:300].rstrip('.')}." if said else ""


def _translate_error(error: BaseException, repo: str, revision: str | None) -> BaseException:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        remedy = f"Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        return InputError(f"{repo} is gated.", remedy, code="hub-gated", where=repo)
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"{repo} has no revision {revision!r}.",
            "Name a branch, a tag or a commit.",
            code="hub-revision-not-found",
            where=repo,
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return InputError(
            f"A file that {repo} lists is missing from the Hub.",
            "Try another revision.",
            code="hub-file-not-found",
            where=repo,
        )
    said = hub_reason(error) if isinstance(error, errors.HfHubHTTPError) else ""
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InputError(
            f"{repo} is not a folder here, and the Hub has no such model that you may read.{said}",
            "Check the spelling; for a private or gated model, run `hf auth login`.",
            code="source-not-found",
            where=repo,
        )
    if status:
        return HubUnreachable(
            f"The Hub answered {status} for {repo}.{said}",
            "Wait, then try again.",
            code="hub-failed",
            where=repo,
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return error  # the local disk, not the Hub
    if os.strerror(errno.ENOSPC) in str(error):  # Xet passes on the system's errors as text
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if isinstance(error, RuntimeError | ValueError):
        return HubUnreachable(
            f"A transfer from {repo} failed ({type(error).__name__}).",
            "Try again. If a proxy or firewall blocks the Hub's Xet storage, set HF_HUB_DISABLE_XET=1.",
            code="hub-transfer-failed",
            where=repo,
        )
    return HubUnreachable(
        f"The Hub cannot be reached for {repo} ({type(error).__name__}): you are offline or the connection "
        "broke.",
        "Check the network and HF_HUB_OFFLINE, then try again, or use a local folder.",
        code="hub-unreachable",
        where=repo,
    )


def open_hub(repo: str, revision: str | None, file: str = "config.json") -> Source:
    """Pin the revision to a commit. Without a network, use a cached listing or a download of `file`."""
    last_listing = _cache_path(repo, revision or "main")
    try:
        with hub_errors(repo, revision):
            commit = str(HfApi().model_info(repo, revision=revision, timeout=TIMEOUT_S).sha)
            listing = read_cache(_cache_path(repo, commit))
            files = json.loads(listing)["files"] if listing else _list(repo, commit)
    except HubUnreachable:
        if listing := read_cache(last_listing):
            return HubSource(repo, **json.loads(listing), offline=True)
        cached = (try_to_load_from_cache(repo, own, revision=revision) for own in (file, ADAPTER_CONFIG))
        if found := next((path for path in cached if isinstance(path, str)), None):
            folder, snapshot = Path(found).parent, Path(found).parents[file.count("/")]
            sizes = LocalSource(folder).files.items()
            files = {(folder / name).relative_to(snapshot).as_posix(): size for name, size in sizes}
            return HubSource(repo, snapshot.name, files, offline=True)
        raise
    for path in (last_listing, _cache_path(repo, commit)):
        write_cache(path, json.dumps({"commit": commit, "files": files}).encode())
    return HubSource(repo, commit, files)


def _list(repo: str, commit: str) -> dict[str, int]:
    get_session().timeout = TIMEOUT_S  # this call takes no timeout, and the client's default is none
    entries = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    files = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    for path in map(PurePosixPath, files):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(
                f"{repo} lists {path}, which lies outside the model.",
                "Use another copy of it.",
                code="file-outside-source",
                where=repo,
            )
    return files


def _cache_path(*key: str) -> Path:
    digest = hashlib.sha256(json.dumps([constants.ENDPOINT, *key]).encode()).hexdigest()
    return cache_folder() / "hub" / digest


class HubSource:
    def __init__(self, repo: str, commit: str, files: dict[str, int], offline: bool = False) -> None:
        self.name = self._repo = repo
        self.repo: str | None = repo
        self.revision: str | None = commit
        self.files = files
        self.offline = offline

    def header(self, file: str) -> bytes:
        if path := self.local_path(file):
            return read_header(path)
        cached = _cache_path(self._repo, self.stamp(file), file)
        if header := read_cache(cached):
            return header
        start = self._request(file, 0, _FIRST_REQUEST_BYTES)
        end = 8 + header_length(start, self.files[file])
        header = (start if end <= len(start) else self._request(file, 0, end))[8:end]
        write_cache(cached, header)
        return header

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        if path := self.local_path(file):
            return read_span(path, offset, size_bytes)
        cached = _cache_path(self._repo, self.stamp(file), file, f"{offset}+{size_bytes}")
        if (content := read_cache(cached)) is None:
            content = self._request(file, offset, size_bytes) if size_bytes else b""
            write_cache(cached, content)
        return content

    def _request(self, file: str, offset: int, count: int) -> bytes:
        """Request a byte range. It is streamed, since a server that disregards Range sends the whole file."""
        count = min(count, self.files[file] - offset)
        url = hf_hub_url(self._repo, file, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        received = bytearray()
        with (
            hub_errors(self._repo, self.revision),
            http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT_S, max_retries=3) as response,
        ):
            hf_raise_for_status(response)
            unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            for piece in response.iter_bytes():
                received += piece[unwanted:]
                unwanted = max(0, unwanted - len(piece))
                if len(received) >= count:
                    return bytes(received[:count])
            raise ConnectionError

    def local_path(self, file: str) -> Path | None:
        found = try_to_load_from_cache(self._repo, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def fetch(self, file: str, folder: Path | None = None, on_bytes: OnBytes | None = None) -> Path:
        if path := self.local_path(file):
            return path
        retrying = Retrying(
            retry=retry_if_exception_type(HubUnreachable),
            stop=stop_after_attempt(1 if self.offline else 3),
            wait=wait_exponential(2),
            reraise=True,
        )
        return retrying(self._download, file, folder, on_bytes)

    def _download(self, file: str, folder: Path | None, on_bytes: OnBytes | None) -> Path:
        """Download on another thread, so that the caller can cancel even a stalled transfer."""
        received_bytes, abandoned = 0, threading.Event()

        class Bar(tqdm):  # type: ignore[type-arg]
            """The client reports progress only to a tqdm bar. This one counts bytes and draws nothing."""

            monitor_interval = 0

            def __init__(self, *args: Any, **options: Any) -> None:
                options["disable"] = True
                super().__init__(*args, **options)

            def update(self, n: float | None = 1) -> None:
                nonlocal received_bytes
                if abandoned.is_set():
                    raise CancelledError
                self.n += n or 0
                received_bytes = max(received_bytes, int(self.n))  # Xet has two bars

        transfer = BackgroundPool().submit(
            lambda: hf_hub_download(
                self._repo, file, revision=self.revision, local_dir=folder, tqdm_class=Bar
            )
        )
        try:
            while not wait([transfer], _REPORT_EVERY_S).done:
                if on_bytes:
                    on_bytes(received_bytes)
        except BaseException:
            abandoned.set()
            abort_xet_session()  # type: ignore[no-untyped-call]
            wait([transfer], _TIDY_UP_S)
            raise
        with hub_errors(self._repo, self.revision):
            return Path(transfer.result())

    def stamp(self, file: str) -> str:
        return str(self.revision)
