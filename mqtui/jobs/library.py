"""Every checkpoint that mqtui has written for this user, a small file each.

An entry holds all that a list shows, so that listing reads a checkpoint's manifest only if that has changed.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from mqtui.atomic import write_atomically
from mqtui.checkpoint.files import MANIFEST, PRESET_AS_RUN
from mqtui.errors import InputError
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.record import Moment, json_line
from mqtui.locations import data_folder
from mqtui.preset.files import load_preset, preset_text
from mqtui.verification.manifest import read_manifest

_KEPT_OPTIONS = ("device", "trust_remote_code")


class Entry(BaseModel):
    version: Literal[1] = 1
    path: Path
    recipe: Recipe
    outcome: Outcome
    created_at: Moment = Field(default_factory=time.time)
    options: dict[str, Any] = {}
    """What it takes to run the model."""
    stamp: str | None = None
    """Of the manifest, when it was last read."""
    fingerprint: str | None = None
    original: str | None = None
    """The identity of the model that it was made from."""

    @property
    def model(self) -> str:
        return self.recipe.model

    @property
    def model_name(self) -> str:
        """A fine-tune goes by its adapter's."""
        return self.model.rpartition("/")[2].partition("@")[0]

    @cached_property
    def exists(self) -> bool:
        """As of the first asking. Another tool's checkpoint in its place does not count."""
        return os.path.isfile(os.path.join(self.path, MANIFEST))  # noqa: PTH113, PTH118  (never raises)

    def described(self) -> dict[str, Any]:
        named = {"path": str(self.path), "model": self.model, "preset": self.recipe.label}
        return named | self.outcome.model_dump() | {"created_at": self.created_at, "exists": self.exists}


def _quality(entry: Entry) -> tuple[object, ...]:
    """Best first, among the results of one model that were measured on one text."""
    outcome = entry.outcome
    text = outcome.text_id or f"unknown, so its own: {entry.path}"
    return outcome.loss is None, entry.model, entry.original or "", text, outcome.loss or 0


ORDERS: dict[str, Callable[[Entry], Any]] = {
    "date": lambda entry: -entry.created_at,
    "name": lambda entry: entry.path.name.casefold(),
    "model": lambda entry: entry.model_name.casefold(),
    "preset": lambda entry: entry.recipe.label.casefold(),
    "size": lambda entry: -entry.outcome.size_bytes,
    "quality": _quality,
}


def matching(entries: Iterable[Entry], words: Iterable[str]) -> list[Entry]:
    """Every word must be in the path, the model or the preset's name. `gone` is said of what is gone."""
    wanted = [word.casefold() for word in words]

    def matches(entry: Entry) -> bool:
        text = f"{entry.path} {entry.model} {entry.recipe.label} {'' if entry.exists else 'gone'}".casefold()
        return all(word in text for word in wanted)

    return list(filter(matches, entries) if wanted else entries)


def _folder() -> Path:
    return data_folder() / "library"


def _entry_path(output: Path) -> Path:
    return _folder() / f"{hashlib.sha256(os.fsencode(output)).hexdigest()[:32]}.json"


def _read(path: Path) -> Entry | None:
    try:
        return _up_to_date(Entry.model_validate(json.loads(path.read_bytes())))
    except (OSError, ValueError, RecursionError):  # damaged, or of a later release: left alone
        return None


def read_entry(output: Path) -> Entry | None:
    return _read(_entry_path(output))


def load_entries() -> list[Entry]:
    """Newest first."""
    return sorted(filter(None, map(_read, _folder().glob("*.json"))), key=ORDERS["date"])


def results_of(model: str) -> list[Entry]:
    """Those that are still there, newest first."""
    return [entry for entry in load_entries() if entry.model == model and entry.exists]


def save_entry(entry: Entry) -> None:
    with suppress(OSError):  # a full or read-only home must not fail a finished job
        write_atomically(_entry_path(entry.path), json_line(entry))


def drop_entry(entry: Entry) -> None:
    _entry_path(entry.path).unlink(missing_ok=True)


def entry_of(request: Mapping[str, Any], outcome: Outcome, created_at: float) -> Entry:
    options = {key: request[key] for key in _KEPT_OPTIONS if key in request}
    return Entry(
        path=request["output"],
        recipe=request["recipe"],
        outcome=outcome,
        created_at=created_at,
        options=options,
    )


def shelve(request: Mapping[str, Any], outcome: Outcome, is_new: bool) -> None:
    """A job that found its output already done leaves it its date, and any figure that it did not measure."""
    entry = entry_of(request, outcome, time.time())
    if not is_new:
        with suppress(InputError):
            known = adopt(entry.path)
            figures = outcome.model_dump(exclude={"elapsed_s"}, exclude_none=True)
            entry.created_at, entry.outcome = known.created_at, known.outcome.model_copy(update=figures)
    save_entry(entry)
    _up_to_date(entry)


def adopt(folder: Path) -> Entry:
    """Enter an output that the library may not know: one moved, copied, or made by an old release."""
    folder = Path(os.path.realpath(folder))
    if not (entry := read_entry(folder)):
        save_entry(entry := _found_in(folder))
    return entry


def _stamp(folder: Path) -> str | None:
    try:
        status = os.stat(os.path.join(folder, MANIFEST))  # noqa: PTH116, PTH118  (quicker, for thousands)
    except (OSError, ValueError):
        return None
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _up_to_date(entry: Entry) -> Entry:
    """Another result may have taken the folder's name, or its smoke test may have run since."""
    if _stamp(entry.path) in (None, entry.stamp):
        return entry
    try:
        found = _found_in(entry.path)
        is_same = _marks(entry, bool(entry.fingerprint)) == _marks(found, bool(entry.fingerprint))
    except (InputError, OSError):
        return entry
    if is_same:
        outcome = entry.outcome.model_copy(update=found.outcome.model_dump(exclude_none=True))
        news = found.model_dump(include={"stamp", "fingerprint", "original"})
        found = entry.model_copy(update=news | {"outcome": outcome})
    save_entry(found)
    return found


def _marks(entry: Entry, has_fingerprint: bool) -> tuple[object, ...]:
    """An entry of an earlier release has no fingerprint, nor has one that a job has just made."""
    if has_fingerprint:
        return entry.fingerprint, entry.original
    return entry.outcome.size_bytes, entry.recipe.preset.groups


def _found_in(folder: Path) -> Entry:
    stamp = _stamp(folder)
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
    outcome = Outcome.model_validate(figures | {"size_bytes": size_bytes})
    created_at = (folder / MANIFEST).stat().st_mtime
    return Entry(
        path=folder,
        recipe=recipe,
        outcome=outcome,
        created_at=max(0, created_at),
        stamp=stamp,
        fingerprint=manifest.fingerprint,
        original=source.identity,
    )
