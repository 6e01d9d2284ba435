"""Every checkpoint that mqtui has written for this user.

An entry holds all that a list shows, so that listing reads a checkpoint's manifest only if that has changed.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from mqtui.checkpoint.files import MANIFEST, PRESET_AS_RUN
from mqtui.errors import InputError
from mqtui.jobs.database import Database, DatabaseError
from mqtui.jobs.migration import migrate
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.record import Moment, json_line
from mqtui.preset.files import load_preset, preset_text
from mqtui.verification.manifest import read_manifest
from mqtui.verification.schemes import weights_in

_KEPT_OPTIONS = ("device", "trust_remote_code")
_HISTORY_ONLY = {"generations", "command", "ollama_command"}
_STAMP_VERSION = 2
"""Raise it when an entry takes more from a manifest, so that the stored entries read theirs again."""


class LibraryEntry(BaseModel):
    path: Path
    recipe: Recipe
    outcome: Outcome
    created_at: Moment = Field(default_factory=time.time)
    options: dict[str, Any] = {}
    """The job's options that are needed to load the model again."""
    stamp: str | None = None
    """The manifest's inode, size and time when it was last read."""
    fingerprint: str | None = None
    original: str | None = None
    """The identity of the model that it was made from."""
    comparison: str | None = None
    """Its latest comparison with that model, as a section for the card that is published."""

    @property
    def model(self) -> str:
        return self.recipe.model

    @property
    def model_name(self) -> str:
        """A fine-tune is named after its adapter."""
        return self.model.rpartition("/")[2].partition("@")[0]

    @cached_property
    def exists(self) -> bool:
        """Checked once. Another tool's checkpoint in its place does not count."""
        return os.path.isfile(os.path.join(self.path, MANIFEST))  # noqa: PTH113, PTH118  (never raises)

    def described(self) -> dict[str, Any]:
        named = {"path": str(self.path), "model": self.model, "preset": self.recipe.label}
        figures = self.outcome.model_dump(exclude=_HISTORY_ONLY)
        return named | figures | {"created_at": self.created_at, "exists": self.exists}


def _quality(entry: LibraryEntry) -> tuple[object, ...]:
    """Best first, among the results of one model that were measured on one text."""
    outcome = entry.outcome
    text = outcome.text_id or f"unknown, so its own: {entry.path}"
    return outcome.loss is None, entry.model, entry.original or "", text, outcome.loss or 0


ORDERS: dict[str, Callable[[LibraryEntry], Any]] = {
    "date": lambda entry: -entry.created_at,
    "name": lambda entry: entry.path.name.casefold(),
    "model": lambda entry: entry.model_name.casefold(),
    "preset": lambda entry: entry.recipe.label.casefold(),
    "size": lambda entry: -entry.outcome.size_bytes,
    "quality": _quality,
}


def matching(entries: Iterable[LibraryEntry], words: Iterable[str]) -> list[LibraryEntry]:
    """Every word must be in the path, model, preset, schemes or band. `gone` matches a missing folder."""
    wanted = [word.casefold() for word in words]

    def matches(entry: LibraryEntry) -> bool:
        facts = entry.path, entry.model, entry.recipe.label, entry.outcome.schemes_text, entry.outcome.quality
        text = " ".join(str(fact) for fact in (*facts, not entry.exists and "gone") if fact).casefold()
        return all(word in text for word in wanted)

    return list(filter(matches, entries) if wanted else entries)


def _load(query: str, *parameters: bytes) -> list[LibraryEntry]:
    """The entries that the query selects, brought up to date with their folders."""
    migrate(database := Database())
    stored = []
    for (text,) in database.select(query, *parameters):
        with suppress(ValueError):  # an unreadable row stays as it is
            stored.append(LibraryEntry.model_validate(json.loads(text)))
    entries = list(map(_up_to_date, stored))
    if changed := [entry for entry, old in zip(entries, stored, strict=True) if entry is not old]:
        with suppress(DatabaseError):  # the next listing reads their manifests again
            save_entries(*changed)
    return entries


def load_entries() -> list[LibraryEntry]:
    """Newest first."""
    return sorted(_load("SELECT entry FROM library"), key=ORDERS["date"])


def read_entry(output: Path) -> LibraryEntry | None:
    with suppress(DatabaseError):
        return next(iter(_load("SELECT entry FROM library WHERE path = ?", os.fsencode(output))), None)
    return None


def results_of(model: str) -> list[LibraryEntry]:
    """The model's results that still exist, newest first."""
    with suppress(DatabaseError):
        return [entry for entry in load_entries() if entry.model == model and entry.exists]
    return []


def save_entries(*entries: LibraryEntry) -> None:
    rows = [(os.fsencode(entry.path), json_line(entry)) for entry in entries]
    with Database().transaction(write=True) as connection:
        connection.executemany("REPLACE INTO library VALUES (?, ?)", rows)


def drop_entry(entry: LibraryEntry) -> None:
    Database().change("DELETE FROM library WHERE path = ?", os.fsencode(entry.path))


def register(request: Mapping[str, Any], outcome: Outcome, is_new: bool) -> None:
    """Enter a job's output. One that was already done keeps its date and the figures not measured again."""
    options = {key: request[key] for key in _KEPT_OPTIONS if key in request}
    outcome = Outcome.model_validate(outcome.model_dump(exclude=_HISTORY_ONLY))
    entry = LibraryEntry(path=request["output"], recipe=request["recipe"], outcome=outcome, options=options)
    if not is_new:
        with suppress(InputError):
            known = adopt(entry.path)
            entry.created_at, entry.comparison = known.created_at, known.comparison
            entry.outcome = known.outcome.updated(outcome.model_copy(update={"elapsed_s": None}))
    save_entries(_up_to_date(entry))


def adopt(folder: Path) -> LibraryEntry:
    """Enter an output that the library may not know, such as one that was moved or copied."""
    folder = Path(os.path.realpath(folder))
    if not (entry := read_entry(folder)):
        save_entries(entry := _found_in(folder))
    return entry


def manifest_stamp(folder: Path) -> str | None:
    try:
        status = os.stat(os.path.join(folder, MANIFEST))  # noqa: PTH116, PTH118  (quicker, for thousands)
    except (OSError, ValueError):
        return None
    return f"{_STAMP_VERSION}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _up_to_date(entry: LibraryEntry) -> LibraryEntry:
    """Another result may have taken the folder's name, or its smoke test may have run since."""
    if manifest_stamp(entry.path) in (None, entry.stamp):
        return entry
    try:
        found = _found_in(entry.path)
        is_same = _identity(entry, bool(entry.fingerprint)) == _identity(found, bool(entry.fingerprint))
    except (InputError, OSError):
        return entry
    if is_same:
        news = found.model_dump(include={"stamp", "fingerprint", "original"})
        found = entry.model_copy(update=news | {"outcome": entry.outcome.updated(found.outcome)})
    return found


def _identity(entry: LibraryEntry, has_fingerprint: bool) -> tuple[object, ...]:
    """An entry has no fingerprint until its manifest has been read."""
    if has_fingerprint:
        return entry.fingerprint, entry.original
    return entry.outcome.size_bytes, entry.recipe.preset.groups


def _found_in(folder: Path) -> LibraryEntry:
    stamp = manifest_stamp(folder)
    manifest = read_manifest(folder)
    if manifest is None or not (folder / PRESET_AS_RUN).is_file():
        raise InputError(
            f"{folder} is not an output of mqtui's: it has no readable {MANIFEST} and {PRESET_AS_RUN}.",
            "Name a folder that mqtui wrote.",
            code="not-an-output",
            where=str(folder),
        )
    unpinned = load_preset(folder / PRESET_AS_RUN).model_copy(
        update=dict.fromkeys(("model", "revision", "adapter"))
    )
    source = manifest.source
    label = folder.name.removeprefix(f"{Path(source.name).name}-")  # a default name is MODEL-PRESET
    recipe = Recipe(
        model=source.address,
        revision=source.revision,
        toml=preset_text(unpinned),
        label=label,
        folder=folder.parent,
    )
    size_bytes = sum(
        path.stat().st_size for shard in manifest.shards if (path := folder / shard.file).is_file()
    )
    figures = manifest.smoke.model_dump() if manifest.smoke else {}
    outcome = Outcome.model_validate(figures | vars(weights_in(manifest)) | {"size_bytes": size_bytes})
    created_at = (folder / MANIFEST).stat().st_mtime
    return LibraryEntry(
        path=folder,
        recipe=recipe,
        outcome=outcome,
        created_at=max(0, created_at),
        stamp=stamp,
        fingerprint=manifest.fingerprint,
        original=source.identity,
    )
