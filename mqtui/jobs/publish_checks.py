"""What publishing would do to a repository that exists: what it replaces, deletes and shows to everyone."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ValidationError

from mqtui.checkpoint.allowed import is_weights
from mqtui.checkpoint.files import CARD, CONFIG, MANIFEST, MAX_INDEX_BYTES, PRESET_AS_RUN
from mqtui.checkpoint.upload import Holdings, RemoteFile, Repository
from mqtui.errors import JobError, Problem
from mqtui.text import names_text
from mqtui.verification.manifest import Manifest
from mqtui.verification.release import Release

_HUBS_OWN = ".gitattributes"
_MOST_NAMED = 50
_EARLIER = "earlier versions of "
_EXPOSE_ALL = "Publish under a new name, or ask to expose all of it."


@dataclass(frozen=True)
class Update:
    repository: Repository
    holdings: Holdings
    release: Release
    checksums: Mapping[str, str]
    """The SHA-256 of each weight file, by its name."""
    changed: Mapping[str, bytes]
    """The files that are not published as they lie in the folder."""

    @cached_property
    def holds_another_model(self) -> bool:
        theirs = self.holdings.files
        shards = self.release.checkpoint.shards
        is_same = all(shard in theirs and self._is_ours(shard, theirs[shard]) for shard in shards)
        return not is_same and (CONFIG in theirs or any(map(is_weights, theirs)))

    @cached_property
    def deleted(self) -> list[str]:
        """Loaders would mix another model's files with this one's. Otherwise only mqtui's own go."""
        others = self.holdings.files.keys() - self.release.files.keys() - {_HUBS_OWN}
        if self.holds_another_model or not others:
            return sorted(others)
        return sorted(
            file
            for file, checksum in self._published_before()
            if file in others and self._has(file, checksum)
        )

    def problems(self, public: bool, may_replace: bool, expose_all: bool) -> Iterator[Problem]:
        name, theirs = self.repository.name, self.holdings.files
        if self.holdings.is_public and not public:
            cause, remedy = (
                f"{name} exists and is public.",
                "Publish it as a public repository, or name another.",
            )
            yield Problem("error", cause, remedy, code="repository-public", where=name, options=("public",))
            return
        if self.holds_another_model and not may_replace:
            weights = names_text(sorted(filter(is_weights, theirs)) or [CONFIG], 3)
            cause = f"{name} already holds another model ({weights})."
            remedy = "Name another repository, or replace all that this one holds."
            yield Problem("error", cause, remedy, code="repository-taken", where=name, options=("replace",))
            return
        if public and not self.holdings.is_public:
            yield from self._exposure(expose_all)
        gone = names_text(self.deleted, _MOST_NAMED)
        if self.holds_another_model:
            cause = (
                f"{name} gets another model{gone and f', and loses {gone}'}; its history keeps the old one."
            )
            yield Problem("warning", cause, code="model-replaced", where=name)
            return
        if gone:
            cause = f"{name} loses {gone}, which mqtui had published there. Its history keeps them."
            remedy = "If one held a secret, change that secret, and delete the repository."
            yield Problem("warning", cause, remedy, code="files-removed", where=name)
        if CARD in theirs and CARD in self.release.files and not self._is_ours(CARD, theirs[CARD]):
            cause = f"The {CARD} in {name} is replaced; the repository's history keeps it."
            yield Problem("warning", cause, code="card-replaced", where=name)

    def _exposure(self, is_allowed: bool) -> Iterator[Problem]:
        """Making a repository public opens every commit of every branch."""
        name, ours, current = self.repository.name, self.release.files.keys(), self.holdings.files.keys()
        held, unchecked = set(self.holdings.files.items()), []
        try:
            held |= self.repository.history()
        except JobError as error:
            unchecked = [f"a history that cannot be checked ({error.problems[0].cause.removesuffix('.')})"]
        others = {file for file, _ in held} - ours - {_HUBS_OWN}
        earlier = {file for file, stored in held if file in ours and not self._is_ours(file, stored)}
        # If mqtui published them, these were made for sharing. They change whenever the card is edited.
        described = earlier & {CARD, MANIFEST, PRESET_AS_RUN} if MANIFEST in current else set()
        kinds = {"": others & current, "in its history ": others - current, _EARLIER: earlier - described}
        parts = [words + names_text(sorted(files), _MOST_NAMED) for words, files in kinds.items() if files]
        if parts or unchecked:
            cause = f"Making {name} public would also show {'; and '.join(parts + unchecked)}."
            problem = Problem("warning", cause, code="exposes-other-files", where=name)
            refusal = replace(problem, severity="error", remedy=_EXPOSE_ALL, options=("expose_all",))
            yield problem if is_allowed else refusal
        if described:
            cause = f"The history of {name} also shows {_EARLIER}{names_text(sorted(described))}."
            yield Problem("warning", cause, code="exposes-history", where=name)

    def _is_ours(self, file: str, stored: RemoteFile) -> bool:
        if stored.is_large and file in self.checksums:
            return stored.id == self.checksums[file]
        is_alike = file in self.changed or stored.size_bytes == self.release.files[file]
        return is_alike and stored.holds(self.changed.get(file) or (self.release.folder / file).read_bytes())

    def _published_before(self) -> Iterator[tuple[str, str]]:
        stored = self.holdings.files.get(MANIFEST)
        if stored and stored.size_bytes <= MAX_INDEX_BYTES:
            try:
                manifest = Manifest.model_validate_json(self.repository.read(MANIFEST, self.holdings.commit))
            except ValidationError:
                return
            yield from ((own.file, own.sha256) for own in manifest.files or ())

    def _has(self, file: str, checksum: str) -> bool:
        if (stored := self.holdings.files[file]).is_large:
            return stored.id == checksum
        return hashlib.sha256(self.repository.read(file, self.holdings.commit)).hexdigest() == checksum
