"""Disk that mqtui can give back: unfinished work and its own caches. The Hub's cache is not mqtui's."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mqtui.atomic import is_cached
from mqtui.errors import InputError, MqtuiError, Problem, from_os_error
from mqtui.jobs.database import DatabaseError
from mqtui.jobs.history import load_jobs
from mqtui.jobs.library import load_entries
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.results import exclusive_access
from mqtui.jobs.store import Store
from mqtui.locations import cache_folder
from mqtui.plan.destination import check_lock, work_path

_WORK_SUFFIX = work_path(Path("x")).suffix
_CACHES = {
    "hub": "headers of Hub models",
    "calibration": "calibration text",
    "fit": "measurements for fit",
    "compare": "originals' results for compare",
    "digests": "checksums of local weights",
}


@dataclass(frozen=True)
class Leftover:
    kind: Literal["unfinished", "cache"]
    path: Path
    size_bytes: int
    in_use: bool

    @property
    def description(self) -> str:
        return "unfinished work" if self.kind == "unfinished" else _CACHES[self.path.name]

    def json(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path), "description": self.description}


def find_leftovers(folders: Iterable[Path] = ()) -> list[Leftover]:
    """Work is sought beside every output that the history or the library knows, and in `folders`."""
    try:
        jobs, entries = load_jobs(), load_entries()
    except DatabaseError as error:
        if error.code != "database-unwritable":
            raise
        jobs, entries = [], []  # a full disk has no room to migrate them, and must still be freed
    writers = [(job, job.request.output) for job in jobs if isinstance(job.request, QuantizeRequest)]
    outputs = {output for _, output in writers}
    taken = {output for job, output in writers if job.is_active}
    parents = {output.parent for output in (*outputs, *(entry.path for entry in entries))}
    found = []
    for parent in sorted(parents | {Path(os.path.realpath(folder)) for folder in folders}):
        for work, output in _work_folders(parent):
            if output in outputs or (work / "fingerprint").is_file():
                size_bytes = _disk_bytes(filter(Path.is_file, work.rglob("*")))
                found.append(Leftover("unfinished", work, size_bytes, output in taken or _is_locked(output)))
    is_busy = any(job.state == "running" for job in jobs)
    for cache in (cache_folder() / name for name in _CACHES):
        if files := _cached(cache):
            found.append(Leftover("cache", cache, _disk_bytes(files), is_busy))
    return found


def free(leftovers: Iterable[Leftover]) -> tuple[list[Leftover], list[Problem]]:
    """Returns what was freed, and why the rest was not. What is in use is passed over."""
    freed, problems = [], list[Problem]()
    for leftover in leftovers:
        if not leftover.in_use:
            try:
                (_discard_work if leftover.kind == "unfinished" else _empty_cache)(leftover.path)
                freed.append(leftover)
            except MqtuiError as error:
                problems += error.problems
    return freed, problems


def _work_folders(parent: Path) -> Iterator[tuple[Path, Path]]:
    with suppress(OSError):
        for work in sorted(parent.glob(f"?*{_WORK_SUFFIX}")):
            if work.is_dir() and not work.is_symlink():
                yield work, work.with_suffix("")


def _is_locked(output: Path) -> bool:
    try:
        return bool(check_lock(output))
    except OSError:  # someone else's
        return True


def _cached(cache: Path) -> list[Path]:
    """The folder may be a link to a larger disk, and hold the user's files too."""
    return list(filter(is_cached, cache.glob("*")))


def _disk_bytes(files: Iterable[Path]) -> int:
    """Unfinished shards have their full length, but take room only where they are written."""
    size_bytes = 0
    for path in files:
        with suppress(OSError):
            status = path.lstat()
            size_bytes += min(status.st_size, status.st_blocks * 512)
    return size_bytes


def _discard_work(work: Path) -> None:
    output = work.with_suffix("")
    with exclusive_access(output):
        if (work / "replaced").exists() and not output.exists():  # its job died between two renames
            (work / "replaced").rename(output)
        (work / "fingerprint").unlink(missing_ok=True)  # first, so that half of it is never resumed
        shutil.rmtree(work)


def _empty_cache(cache: Path) -> None:
    if any(job.state == "running" for job in Store().live()):
        cause = f"A job has started, which may need {cache}."
        raise InputError(cause, "Clean when it has ended.", code="cache-in-use", where=str(cache))
    try:
        for path in _cached(cache):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise from_os_error(error) from None
