"""What of a folder gets published, and what speaks against publishing it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import yaml

from mqtui.checkpoint import allowed
from mqtui.checkpoint.cards import parse_front_matter
from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.digests import file_sha256
from mqtui.checkpoint.files import CARD, CONFIG, INDEX, MANIFEST, PRESET_AS_RUN
from mqtui.checkpoint.local_paths import may_hold_paths, without_local_paths
from mqtui.checkpoint.side_files import files_text
from mqtui.errors import InputError, Problem
from mqtui.preset.files import load_preset
from mqtui.preset.model import Preset
from mqtui.runtimes.ollama import MODELFILE
from mqtui.text import error_text, names_text
from mqtui.verification.card import for_repository
from mqtui.verification.manifest import Manifest, read_manifest

_COPY_AGAIN = "Copy or quantize it again."


@dataclass(frozen=True)
class Release:
    folder: Path
    checkpoint: Checkpoint
    manifest: Manifest
    preset: Preset
    """The preset that made the folder."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not ((folder / CONFIG).is_file() or any(folder.glob("*.gguf"))):
            fault = f"has no {CONFIG} and no GGUF file" if folder.is_dir() else "is not a folder"
            remedy = "Name the folder of a finished checkpoint."
            raise InputError(f"{folder} {fault}.", remedy, code="not-a-checkpoint", where=str(folder))
        if not (manifest := read_manifest(folder)):
            raise InputError(
                f"{folder} has no sound {MANIFEST}, so its files cannot be checked.",
                "Copy or quantize it again. Another tool's checkpoint goes up with `hf upload`.",
                code="manifest-unusable",
                where=str(folder),
            )
        preset = load_preset(folder / PRESET_AS_RUN) if (folder / PRESET_AS_RUN).is_file() else Preset()
        return cls(folder, open_checkpoint(folder.absolute()), manifest, preset)

    @cached_property
    def files(self) -> dict[str, int]:
        """The files to publish, with sizes. They are filtered again, as older outputs may hold others."""
        source = self.checkpoint.source
        wanted = {
            CONFIG,
            INDEX,
            MANIFEST,
            *[MODELFILE] * bool(self.checkpoint.gguf),
            PRESET_AS_RUN,
            *self.checkpoint.side_files,
        }
        wanted |= allowed.cards_and_licences(source)
        chosen = {file for file in wanted & source.files.keys() if not allowed.leads_out(source, file)}
        chosen.update(self.checkpoint.shards)
        for pattern in self.preset.extra_files:
            chosen |= allowed.matching_files(source, pattern)
        return {file: source.files[file] for file in sorted(chosen)}

    @property
    def size_bytes(self) -> int:
        return sum(self.files.values())

    def problems(self) -> Iterator[Problem]:
        """The problems that can be found without reading the weights."""
        present = self.checkpoint.source.files
        needed = self.checkpoint.side_files | ({CONFIG, INDEX, MANIFEST} & present.keys())
        if linked := sorted(needed - self.files.keys()):
            cause = f"The model needs {names_text(linked)}, but a link there leads out of its folder."
            yield Problem("error", cause, "Put a copy in its place.", code="link-leads-out", where=linked[0])
        if left := [file for file in present if file not in self.files]:
            cause = f"Not published, as the model does not need them: {files_text(left, self.files)}."
            remedy = f"To include one, name it in extra_files at the top of {PRESET_AS_RUN}."
            yield Problem("warning", cause, remedy, code="files-not-published", where=left[0])
        if (smoke := self.manifest.smoke) and smoke.is_poor:
            yield Problem("warning", smoke.assessment, code="quality-poor", where=MANIFEST)
        if self._cut:
            cause = f"Local paths are cut to their last part in the published {names_text(self._cut)}."
            yield Problem("note", cause, code="paths-cut", where=next(iter(self._cut)))
        if CARD not in self.files:
            yield Problem("warning", "There is no model card.", f"Add a {CARD}.", code="no-card", where=CARD)
            return
        try:
            parse_front_matter(self._content(CARD).decode("utf-8-sig"))
        except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
            cause = f"{CARD} is not UTF-8 text with valid YAML at its top ({error_text(error)})."
            yield Problem("error", cause, "Correct it.", code="card-invalid", where=CARD)

    def faults(self) -> Iterator[Problem]:
        """The errors that the manifest reveals and that `verify` does not report."""
        smoke = self.manifest.smoke
        is_within_max_kl = smoke and smoke.kl is not None and smoke.kl <= self.preset.smoke.kl_limit
        if smoke and smoke.status == "failed" and not is_within_max_kl:
            again = "Quantize it with more bits, or run its job again with a max_kl that it passes."
            yield Problem("error", "It failed its smoke test.", again, code="smoke-failed", where=MANIFEST)
        listed = (own.file for own in self.manifest.files or ())
        if lost := [file for file in listed if allowed.is_read_by_loaders(file) and file not in self.files]:
            cause = f"It has lost {names_text(lost)}."
            yield Problem("error", cause, _COPY_AGAIN, code="output-damaged", where=lost[0])
        if added := sorted(set(self.checkpoint.shards) - {shard.file for shard in self.manifest.shards}):
            cause = f"{MANIFEST} does not list the weights in {names_text(added)}."
            yield Problem("error", cause, "Move them away.", code="shard-unlisted", where=added[0])

    def wrong_checksums(self, checksums: Mapping[str, str]) -> Iterator[Problem]:
        for shard in self.manifest.shards:
            if checksums.get(shard.file) != shard.sha256:
                cause = f"{shard.file} no longer has the checksum in {MANIFEST}."
                yield Problem("error", cause, _COPY_AGAIN, code="checksum-wrong", where=shard.file)

    def addressed_to(
        self, repo: str, checksums: Mapping[str, str], comparison: str | None
    ) -> dict[str, bytes]:
        """The files that differ in the repository: the card names it, and the manifest lists what is there.

        `checksums` are those that are already known. `comparison` is a section for the card.
        """
        changed = dict(self._cut)
        if CARD in self.files:
            changed[CARD] = for_repository(self._content(CARD), repo, comparison)
        listed = []
        for file, size_bytes in self.files.items():
            if file == MANIFEST:
                continue
            if file in changed:
                size_bytes, sha256 = len(changed[file]), hashlib.sha256(changed[file]).hexdigest()
            else:
                sha256 = checksums.get(file) or file_sha256(self.folder / file)
            listed.append({"file": file, "size_bytes": size_bytes, "sha256": sha256})
        manifest = json.loads(self._content(MANIFEST)) | {"files": listed}
        return changed | {MANIFEST: (json.dumps(manifest) + "\n").encode()}

    @cached_property
    def _cut(self) -> dict[str, bytes]:
        contents = {file: (self.folder / file).read_bytes() for file in filter(may_hold_paths, self.files)}
        cut = {file: without_local_paths(file, content) for file, content in contents.items()}
        return {file: content for file, content in cut.items() if content != contents[file]}

    def _content(self, file: str) -> bytes:
        return self._cut.get(file) or (self.folder / file).read_bytes()
