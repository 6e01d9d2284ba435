"""What a job has done: each rank appends a line to its own file when a piece of work is durable.

A line also holds the checksums of all that the rank wrote since the line before, finished or not, and what
it learnt of the source. So a journal is believed only up to its first damaged line.
"""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mqtui.atomic import sealed, unsealed, write_atomically
from mqtui.checkpoint.digests import Reading
from mqtui.checkpoint.roles import without_expert
from mqtui.engine.io.files import make_durable

CALIBRATION = "calibration"
"""The key of the finished calibration, and the start of its steps' keys."""
ON_BUILTIN_TEXT = f"{CALIBRATION} on the built-in text"
TOWER_ON = {kind: f"{CALIBRATION} of the tower on {kind} images" for kind in ("given", "drawn", "no")}
"""One of these marks the vision tower as done."""
_VERSION = 2  # a line of another version is not believed, so its work is done again

Errors = dict[str, tuple[float, float]]
"""By module, the squared error and the squared norm of the rows that were quantized."""


@dataclass
class Record:
    """One finished piece of work."""

    errors: Errors = field(default_factory=dict)
    tensors: list[str] = field(default_factory=list)
    """The tensors that calibration wrote, which streaming must leave alone."""

    def add_error(self, module: str, squared_error: float, squared_norm: float) -> None:
        error, norm = self.errors.get(module, (0.0, 0.0))
        self.errors[module] = error + squared_error, norm + squared_norm


class Extent(NamedTuple):
    """A run of bytes in an output shard."""

    file: str
    offset: int
    size_bytes: int


@dataclass
class FinishedWork:
    done: dict[str, Record] = field(default_factory=dict)
    written: dict[Extent, int] = field(default_factory=dict)
    """The checksum of each."""
    read: list[Reading] = field(default_factory=list)


class Journal:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path = _path(folder, rank)
        self._line_count = self._path.read_bytes().count(b"\n") if self._path.exists() else 0

    def append(self, work: FinishedWork) -> None:
        with self._path.open("ab") as stream:
            stream.write(_line(self._line_count, work))
        make_durable(self._path)
        self._line_count += 1


def read_journals(folder: Path) -> FinishedWork:
    work = FinishedWork()
    for path in sorted(folder.glob("journal-*")):
        for number, line in enumerate(path.read_bytes().split(b"\n")):
            content = json.loads(unsealed(line) or "{}")
            if (content.get("version"), content.get("line")) != (_VERSION, number):
                break
            work.done |= {key: Record(**record) for key, record in content["done"].items()}
            work.written |= {Extent(*extent): checksum for extent, checksum in content["written"]}
            work.read += map(Reading._make, content["read"])
    return work


def replace_journals(folder: Path, work: FinishedWork) -> None:
    """Leave one journal, which holds just this work."""
    write_atomically(_path(folder, 0), _line(0, work))
    make_durable(_path(folder, 0))
    for path in set(folder.glob("journal-*")) - {_path(folder, 0)}:
        path.unlink()
    make_durable(folder)


def relative_errors(done: dict[str, Record]) -> dict[str, float]:
    """‖written − source‖ / ‖source‖ for every quantized module, whoever did which part.

    An expert that training has left near zero may be rounded to zero at no loss. So an expert's norm counts
    as at least a thousandth of the largest among those of its projection.
    """
    total = Record()
    for key in sorted(done):
        for module, sums in done[key].errors.items():
            total.add_error(module, *sums)
    largest: dict[str, float] = defaultdict(float)
    for module, (_, norm) in total.errors.items():
        projection = without_expert(module)
        largest[projection] = max(largest[projection], norm)
    return {
        module: math.sqrt(error / max(norm, 1e-6 * largest[without_expert(module)])) if norm else 0.0
        for module, (error, norm) in total.errors.items()
    }


def _path(folder: Path, rank: int) -> Path:
    return folder / f"journal-{rank}"


def _line(number: int, work: FinishedWork) -> bytes:
    done = {key: vars(record) for key, record in work.done.items()}
    content = {"version": _VERSION, "line": number, "done": done}
    content |= {"written": list(work.written.items()), "read": work.read}
    return sealed(json.dumps(content).encode()) + b"\n"
