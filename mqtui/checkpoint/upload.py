"""A model repository on the Hub, as a place to write to."""

import hashlib
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_session,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.text import one_line

_TIMEOUT_S = 120  # the Hub checks every file of a commit before it answers
_AGAIN = "Publish again: shards that have arrived are not sent twice."


class Holdings(NamedTuple):
    """A repository that exists."""

    commit: str | None
    is_public: bool
    files: dict[str, str | None]
    """Each with its SHA-256 if it is large, and otherwise with its id in Git."""

    def has_other(self, file: str, content: bytes) -> bool:
        """Whether a small file is there, with another content."""
        own = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
        return self.files.get(file, own) != own


class WatchedFile(io.BufferedReader):
    """The client reports no progress, so this tells how far it has read."""

    def __init__(self, path: Path, on_position: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self.on_position = on_position

    def read(self, size: int | None = -1, /) -> bytes:
        content = super().read(size)
        self.on_position(self.tell())
        return content


class Repository:
    def __init__(self, name: str) -> None:
        """Asks who the token's owner is. A bare name lies in that account."""
        self._api, self.name = HfApi(token=True), name
        with self._talking():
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
        """None if it has yet to be made. Raises if it cannot be written."""
        with self._talking():
            try:
                info = self._api.model_info(self.name, files_metadata=True)
            except errors.RepositoryNotFoundError:
                if self._may_create:
                    return None
                raise self._forbidden(f"Its owner is not in {self.name.partition('/')[0]}.") from None
            self._api.auth_check(self.name, write=True)
        files = {
            file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or ()
        }
        return Holdings(info.sha, not info.private, files)

    def create(self, is_public: bool) -> None:
        with self._talking():
            self._api.create_repo(self.name, private=not is_public)

    def send(self, addition: CommitOperationAdd) -> None:
        """Ahead of the commit, and unseen until then. The Hub declines what it has already."""
        with self._talking():
            self._api.preupload_lfs_files(self.name, [addition], free_memory=False)

    def commit(
        self,
        additions: Sequence[CommitOperationAdd],
        deleted: Sequence[str],
        message: str,
        parent: str | None,
    ) -> str:
        """All or nothing, and nothing if someone else has committed since `parent`."""
        operations: list[CommitOperation] = [*additions]
        operations += (CommitOperationDelete(file, is_folder=False) for file in deleted)
        with self._talking():
            return self._api.create_commit(
                self.name, operations, commit_message=message, parent_commit=parent
            ).oid

    def make_public(self) -> None:
        with self._talking():
            self._api.update_repo_settings(self.name, private=False)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """The client's bars, logs and messages are held back: they hold signed URLs."""
        get_session().timeout = _TIMEOUT_S
        log, had_bars = logging.getLogger("huggingface_hub"), not are_progress_bars_disabled()
        level = log.level
        log.setLevel(logging.ERROR)
        disable_progress_bars()
        try:
            yield
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            raise self._advice(error) from None
        finally:
            log.setLevel(level)
            if had_bars:
                enable_progress_bars()

    def _advice(self, error: BaseException) -> MqtuiError:
        is_transfer = isinstance(error, RuntimeError)  # its cause comes from the storage, not from the Hub
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if is_transfer or not isinstance(refusal, errors.HfHubHTTPError):
            kind = type(error.__cause__ or error).__name__
            cause = f"The Hub cannot be reached, or the upload to {self.name} was cut off ({kind})."
            remedy = f"Check the network and HF_HUB_OFFLINE. {_AGAIN}"
            return JobError(cause, remedy, code="hub-unreachable", where=self.name)
        status = refusal.response.status_code
        said = refusal.server_message or (str(error) if error is not refusal else "")
        said = f"The Hub says: {one_line(said)[:300].rstrip('.')}." if said else ""
        if status == 401:
            remedy = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
            return InputError("The Hub does not accept the token.", remedy, code="hub-token-invalid")
        if status == 403:
            return self._forbidden(said)
        cause = f"The Hub answered {status} for {self.name}. {said}".rstrip()
        return JobError(cause, _AGAIN, code="hub-failed", where=self.name)

    def _forbidden(self, reason: str) -> InputError:
        return InputError(
            f"The token may not write to {self.name}. {reason}".rstrip(),
            "Name a repository of your own, or run `hf auth login` with a token that may write there.",
            code="hub-no-permission",
            where=self.name,
            options=("repo",),
        )
