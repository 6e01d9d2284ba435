"""What of a folder gets published, and what speaks against publishing it."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.files import CONFIG, INDEX, MANIFEST, PRESET_AS_RUN, QUANTIZATION_FILES
from mqtui.checkpoint.side_files import side_files
from mqtui.errors import InputError, Problem
from mqtui.text import names_text
from mqtui.verification.card import for_repository
from mqtui.verification.card_metadata import CARD
from mqtui.verification.manifest import Manifest, read_manifest

_DESCRIPTIONS = {CONFIG, INDEX, MANIFEST, PRESET_AS_RUN, *QUANTIZATION_FILES}
_TERMS = re.compile(r"readme\.md|(licen[cs]e|notice|use_policy)[\w.-]*", re.IGNORECASE)


@dataclass(frozen=True)
class Release:
    folder: Path
    checkpoint: Checkpoint
    manifest: Manifest | None
    files: dict[str, int]
    """With their sizes. Notes or keys that were merely left in an output are not among them."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not (folder / CONFIG).is_file():
            fault = f"has no {CONFIG}" if folder.is_dir() else "is no folder"
            remedy = "Name the folder of a finished checkpoint."
            raise InputError(f"{folder} {fault}.", remedy, code="not-a-checkpoint", where=str(folder))
        checkpoint, manifest = open_checkpoint(folder.absolute()), read_manifest(folder)
        if checkpoint.adapter:
            cause, remedy = f"{folder} holds an adapter.", "Quantize it, and publish the result."
            raise InputError(cause, remedy, code="not-a-checkpoint", where=str(folder))
        present, side = checkpoint.source.files, side_files(checkpoint)
        chosen = {*checkpoint.shards, *_DESCRIPTIONS, *side.needed}
        if manifest and manifest.files is not None:
            card = (folder / CARD).read_text("utf-8", "replace") if CARD in present else ""
            chosen |= {own.file for own in manifest.files}
            chosen |= {file for file in side.optional if _TERMS.fullmatch(file) or _is_linked(file, card)}
        else:
            chosen |= set(side.optional)
        return cls(
            folder, checkpoint, manifest, {file: present[file] for file in sorted(chosen & present.keys())}
        )

    @property
    def size_bytes(self) -> int:
        return sum(self.files.values())

    def problems(self) -> Iterator[Problem]:
        """Those that need no reading of the weights."""
        if left := [
            file for file in self.checkpoint.source.files if file not in self.files and file[0] != "."
        ]:
            cause = f"Not published, as no part of the checkpoint: {names_text(left, 5)}."
            remedy = f"A small file goes along if {CARD} links to it."
            yield Problem("warning", cause, remedy, code="files-not-published", where=left[0])
        if CARD not in self.files:
            yield Problem("warning", "There is no model card.", f"Add a {CARD}.", code="no-card", where=CARD)

    def faults(self) -> Iterator[Problem]:
        """What the manifest knows, beyond what `verify` finds."""
        if not self.manifest:
            return
        if self.manifest.smoke and self.manifest.smoke.status == "failed":
            cause, remedy = "It failed its smoke test.", "Quantize it again, with a preset that passes."
            yield Problem("error", cause, remedy, code="smoke-failed", where=MANIFEST)
        listed = (own.file for own in self.manifest.files or ())
        if lost := [file for file in listed if file not in self.files and file.endswith((".json", ".jinja"))]:
            cause, remedy = f"It has lost {names_text(lost)}.", "Copy or quantize it again."
            yield Problem("error", cause, remedy, code="output-damaged", where=lost[0])

    def wrong_checksums(self, checksums: Mapping[str, str]) -> Iterator[Problem]:
        for shard in self.manifest.shards if self.manifest else ():
            if checksums.get(shard.file) != shard.sha256:
                cause = f"{shard.file} no longer has the checksum in {MANIFEST}."
                remedy = "Copy or quantize it again."
                yield Problem("error", cause, remedy, code="checksum-wrong", where=shard.file)

    def addressed_to(self, repo: str) -> dict[str, bytes]:
        """The files that differ in the repository: the card names it, and the manifest lists that card."""
        if CARD not in self.files:
            return {}
        card = for_repository((self.folder / CARD).read_bytes(), repo)
        if not (self.manifest and self.manifest.files):
            return {CARD: card}
        manifest = json.loads((self.folder / MANIFEST).read_bytes())
        listing = {"size_bytes": len(card), "sha256": hashlib.sha256(card).hexdigest()}
        manifest["files"] = [own | listing if own["file"] == CARD else own for own in manifest["files"]]
        return {CARD: card, MANIFEST: (json.dumps(manifest) + "\n").encode()}


def _is_linked(file: str, card: str) -> bool:
    return bool(re.search(rf"""(\]\(|(src|href)=["'])(\./)?{re.escape(file)}[)"' ]""", card))
