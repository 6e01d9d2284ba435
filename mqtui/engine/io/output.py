"""The output shards while they are being filled.

The plan knows every offset, so any thread or rank writes its part straight into place. A piece of
work counts as done only once its bytes, and then its journal line, are durable.
"""

import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from mqtui.checkpoint.digests import SourceWatch
from mqtui.checkpoint.gguf.tensors import Order, changed
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.containers.container import EncodedRows
from mqtui.engine.io.checksums import Checksums
from mqtui.engine.io.files import Piece, adjacent, make_durable, write_pieces
from mqtui.engine.io.journal import Extent, FinishedWork, Journal, Record
from mqtui.engine.io.tensor_files import DTYPES, equal_parts, host_bytes
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded, EncodedStack

Part = tuple[str, int, memoryview]
"""An output tensor's name, a byte offset within it, and the bytes from there on."""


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


def column_order(plan: Plan, module: str, device: torch.device) -> Tensor | None:
    """If the output holds a module's columns in another order, the order in which they must be rounded."""
    how = plan.rearranged.get(f"{module}.weight")
    return torch.from_numpy(how.column_order.indices()).to(device) if how and how.column_order else None


def _in_order(tensor: TensorInfo, order: Order, start_byte: int, data: memoryview) -> Iterator[Piece]:
    """Whole rows at their places in the file, in as few pieces as they allow."""
    row_bytes = tensor.size_bytes // tensor.shape[0]
    rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
    places = order.inverse.indices()[start_byte // row_bytes :][: len(rows)]
    rows, places = rows[places.argsort()], np.sort(places)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(places) != 1) + 1, len(rows)]):
        yield tensor.offset + int(places[start]) * row_bytes, rows[start:stop].reshape(-1).data


class Output:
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
            {folder / shard.file: sum(own.size_bytes for own in shard.tensors) for shard in plan.shards}
        )

    def write(self, parts: Iterable[Part]) -> None:
        by_file: dict[str, list[Piece]] = defaultdict(list)
        for name, start_byte, data in parts:
            tensor = self._tensors[name]
            assert start_byte + len(data) <= tensor.size_bytes, f"{name} overflows"
            if (how := self._plan.rearranged.get(name)) and how.row_order:
                by_file[tensor.file] += _in_order(tensor, how.row_order, start_byte, data)
            else:
                by_file[tensor.file].append((tensor.offset + start_byte, data))
        for file, pieces in by_file.items():
            spans = [
                (offset, own[0] if len(own) == 1 else memoryview(b"".join(own)))
                for offset, own in adjacent(pieces)
            ]
            write_pieces(self._paths[file], spans)
            self.checksums.wrote(self._paths[file], sum(len(data) for _, data in spans))
            self._unsynced[file] = True
            self._unrecorded += [(Extent(file, at, len(data)), xxh3_64_intdigest(data)) for at, data in spans]

    def rows_part(self, name: str, rows: Tensor, first_row: int = 0) -> Part:
        """Some rows of a tensor, as the model has them, in their planned dtype and form."""
        tensor = self._tensors[name]
        if how := self._plan.rearranged.get(name):
            rows = rows[..., how.column_order.indices()] if how.column_order else rows
            rows = changed(how.change, rows.float()) if how.change else rows
        row_bytes = tensor.size_bytes // tensor.shape[0] if first_row else 0
        return name, first_row * row_bytes, host_bytes(rows.to(DTYPES[tensor.dtype]).flatten()).data

    def encoded_parts(self, modules: Sequence[Module], stack: EncodedStack, first_row: int = 0) -> list[Part]:
        """The same rows of some modules of one entry, as the container packs them."""
        scheme = self._plan.entry_of[modules[0].name].scheme
        assert scheme
        zero_points = None if stack.zero_point is None else host_bytes(stack.zero_point).view(np.int8)
        encoded = host_bytes(stack.codes), host_bytes(stack.scale), zero_points, stack.global_scales
        packed = self._plan.container.pack(EncodedRows(scheme, modules[0].shape, first_row, *encoded))
        return [
            (f"{module.name}.{parameter}", start_byte, own)
            for parameter, start_byte, data in packed
            for module, own in zip(modules, equal_parts(data, len(modules)), strict=True)
        ]

    def write_module(self, module: Module, encoded: Encoded) -> None:
        """For calibration: a whole module, which the next `commit` records."""
        self.write(parts := self.encoded_parts([module], EncodedStack.of([encoded])))
        self._pending.tensors += [name for name, _, _ in parts]
        self._pending.add_error(module.name, encoded.squared_error, encoded.squared_norm)

    def write_tensor(self, name: str, data: Tensor) -> None:
        """For calibration: a whole tensor, which the next `commit` records."""
        self.write([self.rows_part(name, data)])
        self._pending.tensors.append(name)

    def abandon(self) -> None:
        """For calibration: what was written since the last `commit` will be written again."""
        self._pending = Record()

    def commit(self, key: str, record: Record | None = None) -> None:
        if record is None:
            record, self._pending = self._pending, Record()
        written = dict(self._unrecorded.popleft() for _ in range(len(self._unrecorded)))
        self._sync(file for file, unsynced in list(self._unsynced.items()) if unsynced)
        self._journal.append(FinishedWork({key: record}, written, self._watch.news()))
        self.done[key] = record

    def _sync(self, files: Iterable[str]) -> None:
        for file in files:
            self._unsynced[file] = False  # first, so that a write during the sync marks it again
            make_durable(self._paths[file])
            self.checksums.synced(self._paths[file])
