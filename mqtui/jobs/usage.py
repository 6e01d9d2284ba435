"""Find the jobs that use a checkpoint, which must not be changed while they do."""

import os
from collections.abc import Iterator
from pathlib import Path

from mqtui.checkpoint.addresses import PLUS
from mqtui.errors import Problem
from mqtui.jobs.record import JobRecord
from mqtui.jobs.store import Store
from mqtui.preset.model import expand
from mqtui.verification.manifest import read_manifest

_READ = ("model", "candidates", "against", "folder", "data", "text")


def users_of(output: Path) -> list[JobRecord]:
    """The jobs that read or write in the folder, or wait to."""
    return [
        record for record in Store().live() if any(path.is_relative_to(output) for path in _paths(record))
    ]


def in_use(output: Path, job: str) -> Problem:
    cause = f"{output} is in use by the job {job}."
    return Problem("error", cause, "Wait for it, or cancel it.", code="result-in-use", where=str(output))


def _paths(record: JobRecord) -> Iterator[Path]:
    """The paths that the job reads and writes, and the originals of the checkpoints that it reads."""
    request = record.request.get("measuring", record.request)
    read = [request.get("recipe", {}).get("model"), *(request.get(key) for key in _READ)]
    addresses = [str(own) for value in read for own in (value if isinstance(value, list) else [value]) if own]
    folder = record.folder or Path()
    addresses += [found.source.address for own in addresses if (found := read_manifest(expand(own, folder)))]
    for address in filter(None, (*addresses, request.get("output"))):
        yield from (Path(os.path.realpath(expand(part, folder))) for part in {address, *address.split(PLUS)})
