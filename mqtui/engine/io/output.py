"""The output shards while they are being filled.

The plan knows every offset, so any thread or rank writes its part straight into place. A piece of
work counts as done only once its bytes, and then its journal line, are durable.
"""

from __future__ import annotations

import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mqtui.checkpoint.digests import SourceWatch
from mqtui.checkpoint.module import Module
from mqtui.engine.io.checksums import Checksums
from mqtui.engine.io.files import Span, make_durable, write_spans
from mqtui.engine.io.journal import Extent, Journal, Record, Work
from mqtui.plan.entries import output_name
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded, Quantized

if TYPE_CHECKING:
    from torch import Tensor


def prepare_shards(plan: Plan, folder: Path) -> None:
    """Leave just the planned shards in the folder, each with its header and size. Data in them stays."""
    folder.mkdir(exist_ok=True)
    for path in set(folder.iterdir()) - {folder / shard.file for shard in plan.shards}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for shard in plan.shards:
        (folder / shard.file).touch()
        with (folder / shard.file).open("r+b") as stream:
            stream.write(shard.header)
            stream.truncate(shard.size_bytes)
        make_durable(folder / shard.file)
    make_durable(folder)


class Output:
    """Only the methods that take tensors import torch."""

    def __init__(
        self, plan: Plan, folder: Path, journal: Journal, done: dict[str, Record], watch: SourceWatch
    ) -> None:
        self._plan, self._journal, self._watch, self._tensors = plan, journal, watch, plan.tensors
        self._paths = {shard.file: folder / shard.file for shard in plan.shards}
        self._unsynced: dict[str, bool] = defaultdict(bool)
        self._unrecorded: deque[tuple[Extent, int]] = deque()
        self._pending = Record()
        self.done = done
        self.checksums = Checksums(
            {folder / shard.file: shard.size_bytes - len(shard.header) for shard in plan.shards}
        )

    def write_spans(self, file: str, spans: Sequence[Span], data: memoryview) -> None:
        """The data, end to end, into these places in a shard."""
        checksums = write_spans(self._paths[file], spans, data)
        self.checksums.wrote(self._paths[file], data.nbytes)
        self._unsynced[file] = True
        self._unrecorded.extend(zip([Extent(file, *span) for span in spans], checksums, strict=True))

    def write_bytes(self, names: Sequence[str], data: memoryview, start_byte: int = 0) -> None:
        """An equal part of the data into each of these tensors of one shard."""
        tensors = [self._tensors[name] for name in names]
        file, size_bytes = tensors[0].file, data.nbytes // len(names)
        fits = all(tensor.file == file and start_byte + size_bytes <= tensor.size_bytes for tensor in tensors)
        assert fits, f"{names} overflow"
        if size_bytes:
            self.write_spans(file, [Span(tensor.offset + start_byte, size_bytes) for tensor in tensors], data)

    def write_rows(self, name: str, data: Tensor, first_row: int = 0) -> None:
        from mqtui.engine.io.tensor_files import host_bytes

        tensor = self._tensors[name]
        row_bytes = tensor.size_bytes // tensor.shape[0] if first_row else 0
        self.write_bytes([name], host_bytes(data, tensor.dtype), first_row * row_bytes)

    def write_encoded(self, module: Module, encoded: Encoded, first_row: int = 0) -> list[str]:
        """Write some rows of a quantized module, and return the tensors concerned."""
        from mqtui.engine.io.tensor_files import stored_tensors

        parts = stored_tensors(self._plan.entry_of[module.name], encoded.quantized, first_row)
        for parameter, (data, row) in parts.items():
            self.write_rows(output_name(module, parameter), data, row)
        return [output_name(module, parameter) for parameter in parts]

    def write_stack(self, modules: Sequence[Module], quantized: Quantized) -> None:
        """Write whole modules of one entry and one shard, quantized as one matrix."""
        from mqtui.engine.io.tensor_files import host_bytes, stored_tensors

        entry = self._plan.entry_of[modules[0].name]
        for parameter, (data, _) in stored_tensors(entry, quantized, 0).items():
            parts = data.repeat(len(modules)) if parameter == "weight_shape" else data
            names = [output_name(module, parameter) for module in modules]
            self.write_bytes(names, host_bytes(parts, entry.outputs[parameter].dtype))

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
        written = dict(self._unrecorded.popleft() for _ in range(len(self._unrecorded)))
        self._sync(file for file, unsynced in list(self._unsynced.items()) if unsynced)
        self._journal.append(Work({key: record}, written, self._watch.news()))
        self.done[key] = record

    def _sync(self, files: Iterable[str]) -> None:
        for file in files:
            self._unsynced[file] = False  # first, so that a write during the sync marks it again
            make_durable(self._paths[file])
            self.checksums.synced(self._paths[file])
