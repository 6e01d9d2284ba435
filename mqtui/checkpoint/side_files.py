"""Which files of a source and its adapter go into an output, and what to say of the others."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mqtui.checkpoint import allowed
from mqtui.checkpoint.adapter import ADAPTER_WEIGHTS
from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import (
    ADAPTER_CARD,
    CARD,
    CONFIG,
    INDEX,
    MANIFEST,
    PRESET_AS_RUN,
    QUANTIZATION_FILES,
    kept_name,
)
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, MqtuiError, Problem
from mqtui.text import excerpt, names_text

TOKENIZER_CONFIG = "tokenizer_config.json"
ADD_TO_PRESET = "To include one, name it in the preset's extra_files."

# These describe the source's weights, and are written anew or have no meaning for the output's.
_SUPERSEDED = {CONFIG, INDEX, MANIFEST, PRESET_AS_RUN, ".gitattributes", *QUANTIZATION_FILES}
_KNOWN_COPY = re.compile(
    r"(pytorch_|tf_|flax_|rust_|adapter_|openvino_)?model\b|consolidated|original/|checkpoint|global_step|coreml/"
    r"|(optimizer|scheduler|scaler|rng_state\w*|training_args)\.|.*(onnx|openvino|\.gguf)",
    re.IGNORECASE,
)
_MAX_NAMED = 30


class Origin(NamedTuple):
    source: Source
    file: str


class SideFiles:
    """The files to copy, by their names in the output. Choosing them reads only settings, code and cards."""

    def __init__(self, checkpoint: Checkpoint, extra: Sequence[str] = (), are_embedded: bool = False) -> None:
        """With `are_embedded`, the output's weight files hold its tokenizer and settings themselves."""
        self._checkpoint = checkpoint
        base, adapter = checkpoint.source, checkpoint.adapter
        self._sources = [base, *([adapter.source] if adapter else [])]
        self._used = {*checkpoint.shards, *_SUPERSEDED}
        if adapter:
            self._used |= {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
        if are_embedded:
            self._used |= {*checkpoint.side_files, *(adapter.side_files if adapter else ())}
        own = checkpoint.side_files - self._used
        if _has_own_tokenizer(checkpoint):  # the base's chat template, say, would override the adapter's
            self._used |= set(filter(allowed.TOKENIZER.fullmatch, own))
        redundant = set(filter(allowed.VOCABULARY.fullmatch, own)) if "tokenizer.json" in own else set()
        self.needed = {file: Origin(base, file) for file in sorted(own - redundant - self._used)}
        """The files that the model needs in order to run."""
        self.needed |= (
            {file: Origin(adapter.source, file) for file in adapter.side_files}
            if adapter and not are_embedded
            else {}
        )
        self._are_embedded = are_embedded
        self._redundant = redundant - self._used
        self._unmatched: list[str] = []
        self.extra: dict[str, Origin] = {}
        """The files that the preset's extra_files adds."""
        for pattern in extra:
            found = {
                kept_name(file): Origin(source, file)
                for source in self._sources
                for file in sorted(allowed.matching_files(source, pattern) - self._used)
            }
            self.extra |= found
            self._unmatched += [] if found else [pattern]

    @cached_property
    def _optional(self) -> dict[str, Origin]:
        """Cards, pictures and licences, and vocabularies that tokenizer.json holds too."""
        base = self._checkpoint.source
        files = allowed.cards_and_licences(base) | self._redundant
        found = {kept_name(file): Origin(base, file) for file in files}
        for source in self._sources[1:]:
            for file in allowed.cards_and_licences(source):
                found.setdefault(ADAPTER_CARD if file == CARD else kept_name(file), Origin(source, file))
        return {name: own for name, own in sorted(found.items()) if not allowed.leads_out(*own)}

    def copied(self) -> dict[str, Origin]:
        return self._optional | self.extra | self.needed

    def left_out(self) -> list[str]:
        present = {(source.name, file) for source in self._sources for file in source.files}
        taken = {(source.name, file) for source, file in self.copied().values()}
        files = {file for _, file in present - taken}
        return sorted(files - self._used - self.needed.keys())

    def problems(self) -> Iterator[Problem]:
        for pattern in self._unmatched:
            cause = f"extra_files names {excerpt(pattern)}, and the source has no such file to copy."
            remedy = "Give a name, a folder or a glob within the source."
            yield Problem("error", cause, remedy, code="extra-file-missing", where="extra_files")
        implicit = (own for name, own in self.needed.items() if name not in self.extra)
        if linked := [own.file for own in implicit if allowed.leads_out(*own)]:
            cause = f"The model needs {names_text(linked)}, but a link there leads out of its folder."
            remedy = "Put a copy in the link's place, or name the file in the preset's extra_files."
            yield Problem("error", cause, remedy, code="link-leads-out", where=linked[0])
        left = self.left_out()
        if unknown := [file for file in left if allowed.is_weights(file) and not _KNOWN_COPY.match(file)]:
            cause = f"Left out, as weights that nothing in the model refers to: {names_text(unknown)}."
            yield Problem("warning", cause, ADD_TO_PRESET, code="side-files-left-out", where=unknown[0])
        if rest := sorted(set(left) - set(unknown)):
            cause = f"Left out, as the model does not need them: {files_text(rest, self.copied())}."
            yield Problem("note", cause, ADD_TO_PRESET, code="files-left-out", where=rest[0])

    def fetch(self) -> tuple[dict[str, Path], list[Problem]]:
        """Download the files to copy. Returns their paths, and problems for those that are unavailable."""
        for source in self._sources:
            require_cached(source, [own.file for own in self.needed.values() if own.source is source])
        if adapter := self._checkpoint.adapter:
            require_cached(adapter.source, [ADAPTER_WEIGHTS])
        paths = {name: source.fetch(file) for name, (source, file) in self.needed.items()}
        for name, (source, file) in self.extra.items():
            require_cached(source, [file])
            paths.setdefault(name, source.fetch(file))
        for name, (source, file) in self._optional.items():
            with suppress(MqtuiError):
                path = source.local_path(file) if source.offline else source.fetch(file)
                if path and os.access(path, os.R_OK):
                    paths.setdefault(name, path)
        base, problems = self._checkpoint.source, []
        if absent := [own.file for name, own in self._optional.items() if name not in paths]:
            why = "not cached" if base.offline else "not readable"
            cause = f"Left out, as {why} and not needed to run the model: {names_text(absent)}."
            problems.append(Problem("note", cause, code="side-files-unavailable", where=absent[0]))
        has_tokenizer = any(re.search("tokenizer|vocab|processor", file) for file in self.needed)
        if base.offline and not (has_tokenizer or self._are_embedded):
            cause = f"The Hub cannot be reached, and no tokenizer or processor of {base.name} is cached."
            remedy = "If it has one, run the job again when you are online."
            problems.append(Problem("warning", cause, remedy, code="tokenizer-not-cached", where=base.name))
        return paths, problems


def files_text(files: Iterable[str], others: Iterable[str] = ()) -> str:
    """List files for a message. A folder is named in place of its files, unless it holds `others` too."""
    shared = {file.partition("/")[0] for file in others}
    parts = (file.partition("/") for file in files)
    names = (top + slash + (rest if top in shared else "") for top, slash, rest in parts)
    return names_text(dict.fromkeys(names), _MAX_NAMED)


def tokenizer_folder(checkpoint: Checkpoint) -> Path:
    """Where the tokenizer's files are, once fetched. An adapter's own tokenizer comes before its base's."""
    paths, _ = SideFiles(checkpoint).fetch()
    inside = paths[TOKENIZER_CONFIG] if _has_own_tokenizer(checkpoint) else checkpoint.source.fetch(CONFIG)
    return inside.parent


def _has_own_tokenizer(checkpoint: Checkpoint) -> bool:
    files = checkpoint.adapter.side_files if checkpoint.adapter else []
    has_vocabulary = "tokenizer.json" in files or any(map(allowed.VOCABULARY.fullmatch, files))
    return TOKENIZER_CONFIG in files and has_vocabulary


def require_cached(source: Source, files: list[str]) -> None:
    """Refuse before the work starts if these files need a download and the Hub cannot be reached."""
    if missing := [file for file in files if source.offline and not source.local_path(file)]:
        raise InputError(
            f"You are offline, and {source.name} needs files that are not cached: {names_text(missing)}.",
            "Check the network and HF_HUB_OFFLINE, or use a local folder.",
            code="not-cached",
            where=missing[0],
        )
