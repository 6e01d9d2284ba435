"""Runs of tasks, each read at once, encoded in one call for each format, and written at once.

Small experts lie side by side in the source and in the output, so a run of dozens takes one read and three
writes. The Python for each tensor only looks up its offsets.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mqtui.checkpoint.headers import TensorInfo
from mqtui.engine.direct.encoder import BACKEND, Encoder, Matrices, first_byte
from mqtui.engine.direct.global_scales import GlobalScales
from mqtui.engine.hardware.checked import CheckedBackend
from mqtui.engine.io.files import read_spans
from mqtui.engine.io.journal import Errors
from mqtui.engine.io.output import Output
from mqtui.engine.io.spans import Integers, joined, laid_out
from mqtui.engine.quantize.damage import damaged_weights
from mqtui.engine.tasks import Compute, Copy, Task, sharing_a_global_scale
from mqtui.plan.entries import Entry
from mqtui.plan.plan import Plan
from mqtui_kernels.array_reference import Bytes, pack_zero_points
from mqtui_kernels.codec import aligned_bytes

_CODES, _SCALE, _ZERO_POINT, _SHAPE, _GLOBAL_SCALE = range(5)


class _Cut(NamedTuple):
    """Some rows of any module of an entry."""

    encoder: Encoder
    shape: tuple[int, int]
    source_start: int
    source_bytes: int
    zero_bytes: int
    """Before packing."""
    suffixes: tuple[str, ...]
    """Of the five output tensors. One that these rows add nothing to has the codes' suffix and the size 0."""
    starts: tuple[int, ...]
    sizes: tuple[int, ...]


def _cut(encoder: Encoder, entry: Entry, rows: range) -> _Cut:
    codec, columns = encoder.codec, entry.module.shape[1]
    before, own = encoder.sizes(rows.start, columns), encoder.sizes(len(rows), columns)
    codes = "weight" if "weight" in entry.outputs else "weight_packed"
    parts = [(codes, before[1], own[1]), ("weight_scale", before[2], own[2]), *[(codes, 0, 0)] * 3]
    if not codec.symmetric:
        row_bytes, bits = 4 * columns // codec.group_size, codec.grid.bits
        words = rows.start * bits // 32, -(-len(rows) * bits // 32)
        parts[_ZERO_POINT] = "weight_zero_point", words[0] * row_bytes, words[1] * row_bytes
    for index, parameter in ((_SHAPE, "weight_shape"), (_GLOBAL_SCALE, "weight_global_scale")):
        if rows.start == 0 and parameter in entry.outputs:
            parts[index] = parameter, 0, entry.outputs[parameter].size_bytes
    parameters, starts, sizes = zip(*parts, strict=True)
    assert all(start + size <= entry.outputs[parameter].size_bytes for parameter, start, size in parts)
    suffixes = tuple(f".{parameter}" for parameter in parameters)
    return _Cut(encoder, (len(rows), columns), before[0], own[0], own[3], suffixes, starts, sizes)


class DirectWorker:
    """Safe to share between threads. The tasks of a run have one source shard, and so one output shard."""

    def __init__(
        self, plan: Plan, backend: CheckedBackend, path_of: Callable[[str], Path], output: Output
    ) -> None:
        self._plan, self._backend, self._path_of, self._output = plan, backend, path_of, output
        self._merged = plan.checkpoint.adapter.changes if plan.checkpoint.adapter else {}
        alike: dict[Encoder | None, Encoder | None] = {}  # equal encoders are one, so `id` tells them apart
        self._encoders = {entry: alike.setdefault(own := Encoder.of(entry), own) for entry in plan.entries}
        self._cuts: dict[tuple[Entry, range], _Cut] = {}
        self._global_scales = GlobalScales(plan, path_of)
        self._thread = threading.local()

    def takes(self, task: Task) -> bool:
        """A tensor that an adapter changes has its true values only through a `Reader`."""
        if isinstance(task, Copy):
            return task.tensor.name not in self._merged
        if not (self._backend.name == BACKEND and (encoder := self._encoders[task.entry])):
            return False
        if not encoder.codec.has_global_scale:
            return not (self._merged and task.module.main_tensor.name in self._merged)
        return all(
            self._encoders[self._plan.entry_of[sibling.name]] and sibling.main_tensor.name not in self._merged
            for sibling in sharing_a_global_scale(self._plan, task.module)
        )

    def execute(self, tasks: Sequence[Task]) -> Errors | None:
        """None if the kernels have failed their check: the run must then be done in another way."""
        if copies := [task for task in tasks if isinstance(task, Copy)]:
            self._copy(copies)
        computes = [task for task in tasks if isinstance(task, Compute)]
        return self._quantize(computes) if computes else {}

    def _copy(self, tasks: list[Copy]) -> None:
        tensors = self._plan.tensors
        pieces = [(tensors[own.name].offset + start, own.offset + start, size) for own, start, size in tasks]
        targets, sources, sizes = np.array(sorted(pieces)).T
        data, first = self._buffer("source", sizes.sum()).data, tasks[0].tensor
        read_spans(self._path_of(first.file), joined(sources, sizes), data)
        self._output.write_spans(tensors[first.name].file, joined(targets, sizes), data)

    def _quantize(self, tasks: list[Compute]) -> Errors | None:
        cuts = [self._cuts.get((task.entry, task.rows)) or self._new_cut(task) for task in tasks]
        global_scales = np.ones(len(tasks))
        by_encoder: dict[int, list[int]] = defaultdict(list)
        for index, cut in enumerate(cuts):
            by_encoder[id(cut.encoder)].append(index)
            if cut.encoder.codec.has_global_scale:
                global_scales[index] = self._global_scales.of(tasks[index].module)

        source, source_places = self._read(tasks, cuts)
        targets, sizes = self._targets(tasks, cuts), np.array([cut.sizes for cut in cuts])
        offsets = np.array([tensor.offset for tensor in targets]).reshape(sizes.shape)
        places, spans = laid_out(offsets + np.array([cut.starts for cut in cuts]), sizes)
        data = self._buffer("output", sizes.sum())
        zero_sizes = np.array([cut.zero_bytes for cut in cuts])
        zeros, zero_places = self._buffer("zero points", zero_sizes.sum()), zero_sizes.cumsum() - zero_sizes

        table = np.column_stack([source_places, places[:, _CODES], places[:, _SCALE], zero_places])
        shapes, sums = np.array([cut.shape for cut in cuts]), np.empty((len(tasks), 2))
        for own in by_encoder.values():
            matrices = Matrices((source, data, data, zeros), table[own], shapes[own], global_scales[own])
            if (own_sums := cuts[own[0]].encoder.encode(self._backend, matrices)) is None:
                return None
            sums[own] = own_sums
        if len(damaged := np.flatnonzero(~np.isfinite(sums).all(1))):
            raise damaged_weights(tasks[damaged[0]].module)

        for index in np.flatnonzero(zero_sizes).tolist():
            cut = cuts[index]
            signed = zeros[zero_places[index] :][: cut.zero_bytes].view(np.int8).reshape(cut.shape[0], -1)
            packed = pack_zero_points(signed, cut.encoder.codec.grid.bits)
            data[places[index, _ZERO_POINT] :][: cut.sizes[_ZERO_POINT]] = packed
        whole_shapes = np.array([task.module.shape for task in tasks], np.int64)
        for part, values in (
            (_SHAPE, whole_shapes),
            (_GLOBAL_SCALE, global_scales.astype(np.float32)[:, None]),
        ):
            if (wanted := sizes[:, part] > 0).any():
                rows = values[wanted].view(np.uint8)
                data[places[wanted, part, None] + np.arange(rows.shape[1])] = rows
        self._output.write_spans(targets[0].file, spans, data.data)
        pairs = zip(tasks, sums.tolist(), strict=True)
        return {task.module.name: (error, norm) for task, (error, norm) in pairs}

    def _new_cut(self, task: Compute) -> _Cut:
        encoder = self._encoders[task.entry]
        assert encoder
        cut = self._cuts[task.entry, task.rows] = _cut(encoder, task.entry, task.rows)
        return cut

    def _read(self, tasks: list[Compute], cuts: list[_Cut]) -> tuple[Bytes, Integers]:
        starts, sizes = np.array([(cut.source_start, cut.source_bytes) for cut in cuts]).T
        places, spans = laid_out(np.array([first_byte(task.module) for task in tasks]) + starts, sizes)
        source = self._buffer("source", sizes.sum())
        read_spans(self._path_of(tasks[0].module.main_tensor.file), spans, source.data)
        return source, places

    def _targets(self, tasks: list[Compute], cuts: list[_Cut]) -> list[TensorInfo]:
        tensors, pairs = self._plan.tensors, zip(tasks, cuts, strict=True)
        return [tensors[task.module.name + suffix] for task, cut in pairs for suffix in cut.suffixes]

    def _buffer(self, purpose: str, size_bytes: int) -> Bytes:
        """Each thread keeps its memory, which stays mapped and in the cache."""
        buffers: dict[str, Bytes] = vars(self._thread)
        if purpose not in buffers or len(buffers[purpose]) < size_bytes:
            buffers[purpose] = aligned_bytes(size_bytes)
        return buffers[purpose][:size_bytes]
