"""A model repository on the Hub, as a place to write to."""

import hashlib
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import httpx2
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    errors,
    get_session,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status  # type: ignore
from huggingface_hub.utils._runtime import is_xet_available
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from mqtui.checkpoint.files import CARD
from mqtui.checkpoint.hub import hub_reason
from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.text import one_line

_TIMEOUT_S = 120  # the Hub checks every file of a commit before it answers
_COMMIT_ATTEMPTS, _MAX_COMMITS = 6, 200
_PUBLISH_AGAIN = "Publish again: shards that have arrived are not sent twice."


class RemoteFile(NamedTuple):
    """One version of a file in a repository."""

    id: str | None
    """Its SHA-256 if it is large, and otherwise its id in Git."""
    is_large: bool
    size_bytes: int

    def holds(self, content: bytes) -> bool:
        blob = content if self.is_large else b"blob %d\0%b" % (len(content), content)
        return any(
            hashlib.new(kind, blob, usedforsecurity=False).hexdigest() == self.id
            for kind in ("sha1", "sha256")
        )


class Holdings(NamedTuple):
    """The current state of a repository that exists."""

    commit: str | None
    is_public: bool
    files: dict[str, RemoteFile]


class WatchedFile(io.BufferedReader):
    """The client reports no upload progress, so this file reports how far it has been read."""

    def __init__(self, path: Path, on_position: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self.on_position = on_position

    def read(self, size: int | None = -1, /) -> bytes:
        content = super().read(size)
        self.on_position(self.tell())
        return content


class Repository:
    def __init__(self, name: str) -> None:
        """Ask the Hub whose token this is. A name without an owner lies in that account."""
        self._api, self.name = HfApi(token=True), name
        with self._hub_call():
            account = self._api.whoami()
        self.name = name if "/" in name else f"{account['name']}/{name}"
        owners = {owner["name"].lower() for owner in (account, *account.get("orgs", ()))}
        self._may_create = self.name.partition("/")[0].lower() in owners
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise self._forbidden("The token can only read.")

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def holdings(self) -> Holdings | None:
        """None if the repository does not exist yet. Raises if the token may not write to it."""
        with self._hub_call():
            try:
                info = self._api.model_info(self.name, files_metadata=True)
            except errors.RepositoryNotFoundError:
                if self._may_create:
                    return None
                raise self._forbidden(f"Its owner is not in {self.name.partition('/')[0]}.") from None
            self._api.auth_check(self.name, write=True)
        return Holdings(info.sha, not info.private, _files(info))

    def history(self) -> set[tuple[str, RemoteFile]]:
        """Every version of every file, in any commit of any branch, tag or pull request."""
        with self._hub_call():
            refs = self._api.list_repo_refs(self.name, include_pull_requests=True)
            heads = (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ()))
            commits = {
                commit.commit_id
                for head in {head.target_commit for head in heads}
                for commit in self._api.list_repo_commits(self.name, revision=head)
            }
            if len(commits) > _MAX_COMMITS:
                cause = f"It has over {_MAX_COMMITS} commits."
                raise JobError(cause, "Look through them.", code="history-too-long")
            infos = (self._api.model_info(self.name, revision=sha, files_metadata=True) for sha in commits)
            return {version for info in infos for version in _files(info).items()}

    def read(self, file: str, commit: str | None) -> bytes:
        url = f"{self.url}/resolve/{commit}/{quote(file)}"
        with self._hub_call():
            response = get_session().get(url, headers=build_hf_headers(token=True), follow_redirects=True)
            hf_raise_for_status(response)
            return response.content

    def check_card(self, card: str) -> None:
        """Validate the card now. The client would do so only at the commit, after sending the weights."""
        asked = {"content": card, "repoType": "model"}
        with self._hub_call():
            url = f"{self._api.endpoint}/api/validate-yaml"
            response = get_session().post(url, json=asked, headers=build_hf_headers(token=True))
            if response.status_code == HTTPStatus.BAD_REQUEST:
                faults = " ".join(str(fault.get("message")) for fault in response.json().get("errors", ()))
                cause = f"The Hub refuses the metadata at the top of {CARD}: {one_line(faults).rstrip('.')}."
                raise InputError(cause, "Correct it there.", code="card-invalid", where=CARD)
            hf_raise_for_status(response)

    def create(self, is_public: bool) -> None:
        with self._hub_call():
            self._api.create_repo(self.name, private=not is_public)

    def send(self, addition: CommitOperationAdd) -> None:
        """Upload one file, which stays invisible until the commit. The Hub skips what it has already."""
        with self._hub_call(may_write=True):
            try:
                self._api.preupload_lfs_files(self.name, [addition], free_memory=False)
            except (ConnectionError, RuntimeError):
                if is_xet_available():  # Xet drops the Hub's reason for a refusal, so the Hub is asked again
                    url = f"{self._api.endpoint}/api/models/{self.name}/xet-write-token/main"
                    hf_raise_for_status(get_session().get(url, headers=build_hf_headers(token=True)))
                raise

    def commit(
        self,
        additions: Sequence[CommitOperationAdd],
        deleted: Sequence[str],
        message: str,
        parent: str | None,
    ) -> str:
        """Commit atomically. This fails if someone else has committed since `parent`."""
        operations: list[CommitOperation] = [*additions]
        operations += (CommitOperationDelete(file, is_folder=False) for file in deleted)
        retrying = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=stop_after_attempt(_COMMIT_ATTEMPTS),
            wait=wait_exponential(2),
            reraise=True,
        )
        with self._hub_call(may_write=True):
            return retrying(
                self._api.create_commit, self.name, operations, commit_message=message, parent_commit=parent
            ).oid

    def make_public(self) -> None:
        with self._hub_call():
            self._api.update_repo_settings(self.name, private=False)

    @contextmanager
    def _hub_call(self, may_write: bool = False) -> Iterator[None]:
        """Silence the client's bars and logs, and reword its errors, since they hold signed URLs.

        `may_write` says that the token is known to have access, so a 403 means, say, a full account.
        """
        get_session().timeout = _TIMEOUT_S
        log = logging.getLogger("huggingface_hub")
        level = log.level
        log.setLevel(logging.ERROR)
        try:
            with disable_progress_bars():
                yield
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError, LookupError) as error:
            raise self._translate_error(error, may_write) from None
        finally:
            log.setLevel(level)

    def _translate_error(self, error: BaseException, may_write: bool) -> MqtuiError:
        if not (refusal := _http_error(error)):
            status = re.search(r"HTTP status \w+ error \(([^)]+)\)", str(error))
            kind = status[1] if status else type(error.__cause__ or error).__name__
            cause = f"The Hub cannot be reached, or the upload to {self.name} was cut off ({kind})."
            remedy = f"Check the network and HF_HUB_OFFLINE. {_PUBLISH_AGAIN}"
            if may_write and is_xet_available():
                remedy += " If a proxy blocks the Hub's Xet storage, set HF_HUB_DISABLE_XET=1."
            return JobError(cause, remedy, code="hub-unreachable", where=self.name)
        code, said = refusal.response.status_code, hub_reason(refusal)
        if code == HTTPStatus.UNAUTHORIZED:
            remedy = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
            return InputError(f"The Hub does not accept the token.{said}", remedy, code="hub-token-invalid")
        if code == HTTPStatus.FORBIDDEN and not may_write:
            return self._forbidden(said.lstrip())
        cause = f"The Hub answered {code} for {self.name}.{said}"
        if _is_transient(refusal) or code == HTTPStatus.PRECONDITION_FAILED:
            return JobError(cause, _PUBLISH_AGAIN, code="hub-failed", where=self.name)
        return JobError(cause, f"See to that first. {_PUBLISH_AGAIN}", code="hub-refused", where=self.name)

    def _forbidden(self, reason: str) -> InputError:
        return InputError(
            f"The token may not write to {self.name}. {reason}".rstrip(),
            "Name a repository of your own, or run `hf auth login` with a token that may write there.",
            code="hub-no-permission",
            where=self.name,
            options=("repo",),
        )


def _files(info: ModelInfo) -> dict[str, RemoteFile]:
    return {
        file.rfilename: RemoteFile(
            file.lfs.sha256 if file.lfs else file.blob_id, bool(file.lfs), file.size or 0
        )
        for file in info.siblings or ()
    }


def _http_error(error: BaseException) -> errors.HfHubHTTPError | None:
    return next((own for own in (error, error.__cause__) if isinstance(own, errors.HfHubHTTPError)), None)


def _is_transient(error: BaseException) -> bool:
    status = refusal.response.status_code if (refusal := _http_error(error)) else 0
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
