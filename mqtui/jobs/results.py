"""Renaming and deleting results. Only what mqtui wrote is touched, and never while in use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from mqtui.checkpoint.files import MANIFEST
from mqtui.checkpoint.sources import LocalSource, Source
from mqtui.errors import InputError, MqtuiError, from_os_error, require_no_errors
from mqtui.jobs.history import read_jobs
from mqtui.jobs.library import LibraryEntry, drop_entry, save_entries
from mqtui.jobs.store import Store
from mqtui.jobs.usage import in_use, users_of
from mqtui.plan.destination import check_spelling, lock_path, output_taken
from mqtui.preset.model import expand
from mqtui.verification.manifest import read_manifest
from mqtui.verification.ownership import foreign_files


class Removal(NamedTuple):
    """What deleting a result would do."""

    files: list[Path]
    size_bytes: int
    kept: list[str]
    """What the user added or changed."""


@contextmanager
def exclusive_access(output: Path) -> Iterator[None]:
    """Hold the output's lock. Refuse an output that a running or waiting job reads or writes."""
    for record in users_of(output):
        job = next(read_jobs(Store(), [record.id]), None)
        raise InputError.of([in_use(output, job.request.title if job else record.id)])
    try:
        with FileLock(lock_path(output), blocking=False):
            try:
                yield
            finally:
                lock_path(output).unlink(missing_ok=True)
    except Timeout:
        raise InputError.of([output_taken(output)]) from None
    except OSError as error:
        raise from_os_error(error) from None


def plan_removal(entry: LibraryEntry) -> Removal:
    folder = entry.path
    if not (folder / MANIFEST).is_file():
        return Removal([], 0, [])
    try:
        kept = foreign_files(folder, _original(entry))
        # Only the first foreign file of each subfolder is named, so such a folder is kept whole.
        spared = {Path(file).parts[0] for file in kept}
        own = [path for path in folder.iterdir() if path.name not in spared]
        paths = [path for top in own for path in (top, *([] if top.is_symlink() else top.rglob("*")))]
        files = sorted((path for path in paths if not path.is_dir()), key=lambda path: path.name == MANIFEST)
        return Removal(files, sum(path.lstat().st_size for path in files), kept)
    except OSError as error:
        raise from_os_error(error) from None


def _original(entry: LibraryEntry) -> Source:
    """Where a manifest lists only shards, side files are recognised by comparing them with the source's."""
    manifest = read_manifest(entry.path)
    if manifest is None or manifest.files is None:
        with suppress(MqtuiError):
            return entry.recipe.checkpoint.source
    return LocalSource(entry.path)


def delete_result(entry: LibraryEntry) -> Removal:
    """The manifest goes last, so a deletion that was cut short can be finished."""
    removal = Removal([], 0, [])
    if (entry.path / MANIFEST).is_file():
        with exclusive_access(entry.path):
            removal = plan_removal(entry)
            for file in removal.files:
                file.unlink(missing_ok=True)
            emptied = {folder for file in removal.files for folder in file.parents}
            for folder in sorted(emptied - set(entry.path.parents), reverse=True):
                with suppress(OSError):  # it holds something of the user's
                    folder.rmdir()
    drop_entry(entry)
    return removal


def rename_result(entry: LibraryEntry, name: str) -> LibraryEntry:
    """`name` is a new name beside the old one, or a path on the same disk."""
    if "\0" in name:
        raise InputError("The name holds a NUL character.", "Choose another.", code="path-unusable")
    target = Path(os.path.realpath(expand(name, entry.path.parent)))
    if target == entry.path:
        return entry
    require_no_errors(check_spelling(target))
    if not (entry.path / MANIFEST).is_file():
        remedy = "If it was moved, open it where it is now."
        raise InputError(f"{entry.path} is gone.", remedy, code="result-gone", where=str(entry.path))
    if not os.path.isdir(target.parent) or target.is_relative_to(entry.path):  # noqa: PTH112  (never raises)
        cause = f"{target.parent} is not a folder that the result can move to."
        raise InputError(cause, "Choose another.", code="path-unusable", where=str(target))
    with exclusive_access(entry.path), exclusive_access(target):
        if os.path.lexists(target):
            cause = f"{target} already exists."
            raise InputError(cause, "Choose another name.", code="output-not-empty", where=str(target))
        if target.parent.stat().st_dev != entry.path.stat().st_dev:
            remedy = "Move it yourself, then open it there."
            raise InputError(f"{target} is on another disk.", remedy, code="path-unusable", where=str(target))
        entry.path.rename(target)
        renamed = LibraryEntry.model_validate(entry.model_dump() | {"path": target})
        save_entries(renamed)
        drop_entry(entry)
    return renamed
