"""The job that verifies a checkpoint and uploads it to the Hub, in one commit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel

from mqtui.checkpoint.allowed import is_weights
from mqtui.checkpoint.files import CARD
from mqtui.errors import JobError, Problem, errors_in, require_no_errors
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.jobs.library import read_entry
from mqtui.jobs.request import Request
from mqtui.text import counted, excerpt, names_text, size_text
from mqtui.verification.checks import verify
from mqtui.verification.release import Release

if TYPE_CHECKING:  # the Hub client is slow to import
    from huggingface_hub import CommitOperationAdd

    from mqtui.checkpoint.upload import Holdings, Repository, WatchedFile

_REPORT_BYTES = 4 << 20


class PublishedFile(BaseModel, frozen=True):
    file: str
    size_bytes: int


class PublishResult(BaseModel, frozen=True):
    status: str
    repo: str
    url: str
    private: bool
    existed: bool | None
    """Unknown in a dry run without a token."""
    commit: str | None
    size_bytes: int
    files: list[PublishedFile]
    deleted: list[str]
    card: str | None = None
    """The model card as it is published."""
    problems: list[dict[str, Any]]


class PublishRequest(Request[PublishResult], frozen=True):
    """It holds no token: the Hub's client finds that in the environment or in its own file."""

    resumable: ClassVar[bool] = True
    keeps_result: ClassVar[bool] = True

    kind: Literal["publish"] = "publish"
    folder: Path
    repo: str
    public: bool = False
    replace: bool = False
    """Whether another model in the repository may go."""
    expose_all: bool = False
    """Whether a private repository may be made public with other files in it, or in its history."""
    dry_run: bool = False

    @property
    def title(self) -> str:
        return f"{'Dry run of publishing' if self.dry_run else 'Publishing'} {self.repo}"

    @property
    def places(self) -> tuple[str, ...]:
        return (str(self.folder),)

    def summary(self, result: PublishResult) -> str:
        return f"{result.status} · {'private' if result.private else 'public'} · {result.url}"

    @cached_property
    def release(self) -> Release:
        return Release.of(self.folder)

    def _check(self) -> Iterator[Problem]:
        """These checks make no request to the Hub."""
        from huggingface_hub import errors, get_token
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        yield from self.release.problems()
        try:
            validate_repo_id(self.repo)
        except errors.HFValidationError:
            cause = f"{excerpt(self.repo)} is not a valid name for a repository."
            remedy = "Give OWNER/NAME, of letters, digits, dots, hyphens and underscores."
            yield Problem("error", cause, remedy, code="bad-repository", options=("repo",))
        if not get_token():
            remedy = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
            severity: Literal["error", "warning"] = "warning" if self.dry_run else "error"
            yield Problem(severity, "There is no token for the Hub.", remedy, code="hub-no-token")

    def _perform(self, emit: Emit) -> PublishResult:
        from huggingface_hub import CommitOperationAdd, constants, get_token

        from mqtui.checkpoint.upload import Repository
        from mqtui.jobs.publish_checks import Update

        release = self.release
        with ExitStack() as stack:
            streams, large = self._verified(stack, emit)
            repository = Repository(self.repo) if get_token() else None
            name = repository.name if repository else self.repo
            holdings = repository.holdings() if repository else None
            checksums = _checksums(large)
            entry = read_entry(self.folder.resolve())
            changed = release.addressed_to(name, checksums, entry.comparison if entry else None)
            deleted, warnings = [], []
            if repository and holdings:
                update = Update(repository, holdings, release, checksums, changed)
                require_no_errors(warnings := [*update.problems(self.public, self.replace, self.expose_all)])
                deleted = update.deleted
            if repository and CARD in changed:
                warnings += self._card_problems(repository, changed[CARD])
            for warning in warnings:
                emit(Note.of(warning))
            status, commit = "dry run", None
            if repository and not self.dry_run:
                small = [
                    CommitOperationAdd(file, changed.get(file) or release.folder / file)
                    for file in release.files
                    if file not in large
                ]
                parent = self._upload(repository, holdings, streams, large, emit)
                message = f"Upload {release.checkpoint.short_name} with mqtui"
                commit = repository.commit([*large.values(), *small], deleted, message, parent)
                status = "already published" if commit == parent else "published"
                if holdings and self.public and not holdings.is_public:
                    repository.make_public()
        return PublishResult(
            status=status,
            repo=name,
            url=f"{constants.ENDPOINT}/{name}",
            private=not self.public,
            existed=holdings is not None if repository else None,
            commit=commit,
            size_bytes=release.size_bytes,
            files=[PublishedFile(file=file, size_bytes=size) for file, size in release.files.items()],
            deleted=deleted,
            card=changed[CARD].decode("utf-8-sig") if CARD in changed else None,
            problems=[problem.json() for problem in (*self._check(), *warnings)],
        )

    def _verified(
        self, stack: ExitStack, emit: Emit
    ) -> tuple[dict[str, "WatchedFile"], dict[str, "CommitOperationAdd"]]:
        """The files of weights, open. The checksums that the client takes of them also serve to verify."""
        from huggingface_hub import CommitOperationAdd

        from mqtui.checkpoint.upload import WatchedFile

        release = self.release
        emit(Stage(message=f"Verifying {release.folder}"))
        self._require_sound((*verify(release.checkpoint, checksums=False).problems, *release.faults()))
        sizes = {file: size for file, size in release.files.items() if is_weights(file)}
        streams = {
            file: stack.enter_context(WatchedFile(release.folder / file, report))
            for file, report in _reporters("Verifying", sizes, emit).items()
        }
        large = {file: CommitOperationAdd(file, stream) for file, stream in streams.items()}
        self._require_sound(release.wrong_checksums(_checksums(large)))
        return streams, large

    def _require_sound(self, problems: Iterable[Problem]) -> None:
        if faults := errors_in(problems):
            cause = f"{self.folder} failed verification, so nothing is published."
            failed = Problem("error", cause, code="verification-failed", where=str(self.folder))
            raise JobError.of([failed, *faults])

    def _card_problems(self, repository: "Repository", card: bytes) -> list[Problem]:
        try:
            repository.check_card(card.decode("utf-8-sig"))
        except JobError as error:
            if not self.dry_run:
                raise
            cause = f"The card could not be checked. {error.problems[0].cause}"
            return [Problem("warning", cause, code="card-unchecked", where=CARD)]
        return []

    def _upload(
        self,
        repository: "Repository",
        holdings: "Holdings | None",
        streams: Mapping[str, "WatchedFile"],
        large: Mapping[str, "CommitOperationAdd"],
        emit: Emit,
    ) -> str | None:
        """Send the weights. Returns the commit to build on."""
        files, audience = self.release.files, "public" if self.public else "private"
        amount = f"{counted(len(files), 'file')}, {size_text(self.release.size_bytes)}"
        emit(Stage(message=f"Uploading {amount}, to {repository.url} ({audience})"))
        emit(Note(message=f"The files are {names_text(files, len(files))}."))
        if holdings is None:
            repository.create(self.public)
            holdings = repository.holdings()
        for file, report in _reporters("Uploading", {file: files[file] for file in large}, emit).items():
            streams[file].on_position = partial(_short_of_the_end, report, files[file])
            repository.send(large[file])
            report(files[file])
            streams[file].on_position = lambda position: None
        return holdings.commit if holdings else None


def _short_of_the_end(report: Callable[[int], None], size_bytes: int, position: int) -> None:
    """Xet reads ahead of what it has sent."""
    report(min(position, size_bytes * 9 // 10))


def _checksums(additions: Mapping[str, "CommitOperationAdd"]) -> dict[str, str]:
    return {file: addition.upload_info.sha256.hex() for file, addition in additions.items()}


def _reporters(label: str, sizes: Mapping[str, int], emit: Emit) -> dict[str, Callable[[int], None]]:
    """A callback for each file, which turns a position in that file into progress over all the files."""
    total_bytes, reported_bytes = sum(sizes.values()), 0

    def reporter(start_byte: int, size_bytes: int) -> Callable[[int], None]:
        def report(position: int) -> None:
            nonlocal reported_bytes
            done_bytes = start_byte + position
            if done_bytes >= reported_bytes + (1 if position == size_bytes else _REPORT_BYTES):
                reported_bytes = done_bytes
                emit(Progress(label=label, done=done_bytes, total=total_bytes))

        return report

    starts = accumulate(sizes.values(), initial=0)
    return {file: reporter(start, size) for (file, size), start in zip(sizes.items(), starts, strict=False)}
