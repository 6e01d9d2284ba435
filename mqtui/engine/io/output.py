"""The output shards while they are being filled, and the journal of what is safely in them.

The plan knows every offset, so any thread or rank writes its part straight into place. A piece of
work counts as done only once its bytes, and then its journal line, are durable.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.io.checksums import Checksums
from mqtui.engine.io.tensor_files import DTYPES, make_durable, write_bytes
from mqtui.engine.quantize.codecs import stored_tensors
from mqtui.plan.entries import output_name
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded, Quantized


@dataclass
class Record:
    """One journal line."""

    errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By module: the squared error and the squared norm of the rows that this piece of work covered."""
    tensors: list[str] = field(default_factory=list)
    """The tensors that calibration wrote, which streaming must leave alone."""

    def add_error(self, module: str, squared_error: float, squared_norm: float) -> None:
        error, norm = self.errors.get(module, (0.0, 0.0))
        self.errors[module] = error + squared_error, norm + squared_norm


def create_shards(plan: Plan, folder: Path) -> None:
    folder.mkdir()
    for shard in plan.shards:
        with (folder / shard.file).open("wb") as stream:
            stream.write(shard.header)
            stream.truncate(shard.size_bytes)
        make_durable(folder / shard.file)
    make_durable(folder)


def read_journals(folder: Path) -> dict[str, Record]:
    done = {}
    for path in sorted(folder.glob("journal-*.jsonl")):
        for line in path.read_bytes().splitlines():
            try:
                content = json.loads(line)
            except ValueError:  # cut short by a crash, so its work is done again
                continue
            done[content["key"]] = Record(content["errors"], content["tensors"])
    return done


def relative_errors(done: dict[str, Record]) -> dict[str, float]:
    """‖written − source‖ / ‖source‖ for every quantized module, whoever did which part."""
    total = Record()
    for key in sorted(done):
        for module, sums in done[key].errors.items():
            total.add_error(module, *sums)
    return {
        module: math.sqrt(error / norm) if norm else 0.0 for module, (error, norm) in total.errors.items()
    }


class Output:
    def __init__(self, plan: Plan, folder: Path, journal: Path, done: dict[str, Record]) -> None:
        self._plan, self._journal, self._tensors = plan, journal, plan.tensors
        self._paths = {shard.file: folder / shard.file for shard in plan.shards}
        self._unsynced: dict[str, bool] = defaultdict(bool)
        self._pending = Record()
        self.done = done
        self.checksums = Checksums(
            {folder / each.file: each.size_bytes - len(each.header) for each in plan.shards}
        )

    def write_bytes(self, names: Sequence[str], data: Tensor, start_byte: int = 0) -> None:
        """An equal part of the data into each of these tensors of one shard."""
        tensors = [self._tensors[name] for name in names]
        file, end_byte = tensors[0].file, start_byte + data.nbytes // len(names)
        assert all(each.file == file and end_byte <= each.size_bytes for each in tensors), f"{names} overflow"
        write_bytes(self._paths[file], [each.offset + start_byte for each in tensors], data)
        self.checksums.wrote(self._paths[file], data.nbytes)
        self._unsynced[file] = True

    def write_rows(self, name: str, data: Tensor, first_row: int = 0) -> None:
        tensor = self._tensors[name]
        row_bytes = tensor.size_bytes // tensor.shape[0] if first_row else 0
        self.write_bytes([name], data.to(DTYPES[tensor.dtype]), first_row * row_bytes)

    def write_encoded(self, module: Module, encoded: Encoded, first_row: int = 0) -> list[str]:
        """Write some rows of a quantized module, and return the tensors concerned."""
        parts = stored_tensors(self._plan.entry_of[module.name], encoded.quantized, first_row)
        for parameter, (data, row) in parts.items():
            self.write_rows(output_name(module, parameter), data, row)
        return [output_name(module, parameter) for parameter in parts]

    def write_stack(self, modules: Sequence[Module], quantized: Quantized) -> None:
        """Write whole modules of one entry and one shard, quantized as one matrix."""
        entry = self._plan.entry_of[modules[0].name]
        for parameter, (data, _) in stored_tensors(entry, quantized, 0).items():
            parts = data.repeat(len(modules)) if parameter == "weight_shape" else data
            names = [output_name(module, parameter) for module in modules]
            self.write_bytes(names, parts.to(DTYPES[entry.outputs[parameter].dtype]))

    def write_module(self, module: Module, encoded: Encoded) -> None:
        """For calibration: a whole module, which the next `commit` records."""
        self._pending.tensors += self.write_encoded(module, encoded)
        self._pending.add_error(module.name, encoded.squared_error, encoded.squared_norm)

    def write_tensor(self, name: str, data: Tensor) -> None:
        """For calibration: a whole tensor, cast to its planned dtype, which the next `commit` records."""
        self.write_rows(name, data)
        self._pending.tensors.append(name)

    def abandon(self) -> None:
        """For calibration: what was written since the last `commit` will be written again."""
        self._pending = Record()

    def commit(self, key: str, record: Record | None = None) -> None:
        if record is None:
            record, self._pending = self._pending, Record()
        self._sync(file for file, unsynced in list(self._unsynced.items()) if unsynced)
        with self._journal.open("a", encoding="utf-8") as journal:
            # The leading newline ends any line that a crash left unfinished.
            journal.write("\n" + json.dumps({"key": key, "errors": record.errors, "tensors": record.tensors}))
        make_durable(self._journal)
        self.done[key] = record

    def _sync(self, files: Iterable[str]) -> None:
        for file in files:
            self._unsynced[file] = False  # first, so that a write during the sync marks it again
            make_durable(self._paths[file])
            self.checksums.synced(self._paths[file])
