"""A checkpoint on the Hugging Face Hub, pinned to one commit. Weights are downloaded only on request."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential
from tqdm import tqdm

from mqtui.atomic import write_atomically
from mqtui.checkpoint.headers import header_length
from mqtui.checkpoint.sources import LocalSource, OnBytes, Source, read_header
from mqtui.errors import InputError, JobError
from mqtui.locations import cache_folder

TIMEOUT_S = 20
_FIRST_REQUEST_BYTES = 262_144  # holds the header of a shard with some 2,000 tensors


class HubUnreachable(JobError):
    """The network or the Hub failed; the same request may work later."""


@contextmanager
def hub_errors(repo: str, revision: str | None = None) -> Iterator[None]:
    """Turn the Hub client's failures into advice. Its own messages are left out: they hold signed URLs."""
    try:
        yield
    except (httpx2.HTTPError, OSError, errors.HFValidationError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _advice(cause or error, repo, revision) from None


def _advice(error: BaseException, repo: str, revision: str | None) -> BaseException:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo} has no revision {revision!r}. Name a branch, a tag or a commit.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return InputError(f"A file that {repo} lists is missing from the Hub. Try another revision.")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InputError(
            f"{repo} is not a folder here, and the Hub has no such model that you may read. "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        )
    if status:
        return HubUnreachable(f"The Hub answered {status} for {repo}. Wait, then run the same command again.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return error  # the local disk, not the Hub
    return HubUnreachable(
        f"The Hub cannot be reached for {repo} ({type(error).__name__}): you are offline or the connection "
        "broke. Check the network and HF_HUB_OFFLINE, then run the same command again, or use a local folder."
    )


def open_hub(repo: str, revision: str | None) -> Source:
    """Pin the revision; without a network, go by what an earlier look or download left behind."""
    remembered = _cache_path(repo, revision or "main")
    try:
        with hub_errors(repo, revision):
            commit = str(HfApi().model_info(repo, revision=revision, timeout=TIMEOUT_S).sha)
            listing = _cache_path(repo, commit)
            files = json.loads(listing.read_bytes())["files"] if listing.exists() else _list(repo, commit)
    except HubUnreachable:
        if remembered.exists():
            return HubSource(repo, **json.loads(remembered.read_bytes()))
        if isinstance(config := try_to_load_from_cache(repo, "config.json", revision=revision), str):
            snapshot = Path(config).parent
            return HubSource(repo, snapshot.name, LocalSource(snapshot).files)
        raise
    for path in (remembered, listing):
        _remember(path, json.dumps({"commit": commit, "files": files}).encode())
    return HubSource(repo, commit, files)


def _list(repo: str, commit: str) -> dict[str, int]:
    get_session().timeout = TIMEOUT_S  # this call takes no timeout, and the client's default is none
    entries = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    files = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    for path in map(PurePosixPath, files):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{repo} lists {path}, which lies outside the model. Use another copy of it.")
    return files


def _cache_path(*key: str) -> Path:
    return (
        cache_folder() / "hub" / hashlib.sha256(json.dumps([constants.ENDPOINT, *key]).encode()).hexdigest()
    )


def _remember(path: Path, content: bytes) -> None:
    with suppress(OSError):  # a read-only home costs only speed
        write_atomically(path, content)


class HubSource:
    def __init__(self, repo: str, commit: str, files: dict[str, int]) -> None:
        self.name = repo
        self.revision: str | None = commit
        self.files = files

    def header(self, file: str) -> bytes:
        if path := self.local_path(file):
            return read_header(path)
        cached = _cache_path(self.name, self.stamp(file), file)
        if cached.exists():
            return cached.read_bytes()
        start = self._first_bytes(file, _FIRST_REQUEST_BYTES)
        end = 8 + header_length(start, self.files[file])
        header = (start if end <= len(start) else self._first_bytes(file, end))[8:end]
        _remember(cached, header)
        return header

    def _first_bytes(self, file: str, count: int) -> bytes:
        """Streamed and cut short, since a server that disregards Range sends the whole file."""
        count = min(count, self.files[file])
        url = hf_hub_url(self.name, file, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        received = bytearray()
        with (
            hub_errors(self.name, self.revision),
            http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT_S, max_retries=3) as response,
        ):
            hf_raise_for_status(response)
            for piece in response.iter_bytes():
                received += piece
                if len(received) >= count:
                    return bytes(received[:count])
            raise ConnectionError

    def local_path(self, file: str) -> Path | None:
        found = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    @retry(
        retry=retry_if_exception(
            lambda error: isinstance(error, HubUnreachable) and not constants.HF_HUB_OFFLINE
        ),
        stop=stop_after_attempt(3),
        wait=wait_exponential(2),
        reraise=True,
    )
    def fetch(self, file: str, folder: Path | None = None, on_bytes: OnBytes | None = None) -> Path:
        class Bar(tqdm):  # type: ignore[type-arg]
            """The client reports progress only to a bar, so this one draws nothing and passes it on."""

            monitor_interval = 0

            def __init__(self, *args: Any, **options: Any) -> None:
                options["disable"] = True
                super().__init__(*args, **options)

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if on_bytes:
                    on_bytes(int(self.n))

        with hub_errors(self.name, self.revision):
            return self.local_path(file) or Path(
                hf_hub_download(self.name, file, revision=self.revision, local_dir=folder, tqdm_class=Bar)
            )

    def stamp(self, file: str) -> str:
        return str(self.revision)
