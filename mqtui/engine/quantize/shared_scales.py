"""A plan's scales that span more than the rows of one task, and so take a pass of their own."""

import threading
from collections import defaultdict
from collections.abc import Hashable

from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.damage import naming_non_finite
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.engine.tasks import row_ranges, sharing_a_scale
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import nvfp4_global_scale

_READ_WEIGHTS = 1 << 20  # at a time, so that they are still in a CPU's cache when the kernel goes over them
_UNSHARED = MatrixScales()


class SharedScales:
    """Safe to share between threads. No rows are read twice for a scale."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: dict[Module, MatrixScales] = {}
        self._amaxes: dict[tuple[Module, range], float] = {}
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def of(self, reader: Reader, module: Module, importance: Tensor | None = None) -> MatrixScales:
        entry = self._plan.entry_of[module.name]
        assert entry.scheme
        if entry.scheme.has_global_scale and module not in self._known:
            siblings = sharing_a_scale(self._plan, module)
            self._known |= dict.fromkeys(siblings, self._global_scale(reader, siblings))
        elif entry.scheme.strategy == "tensor":
            siblings = sharing_a_scale(self._plan, module)
            with self._locks[siblings[0]]:
                if module not in self._known:
                    self._known |= dict.fromkeys(siblings, self._tensor_scale(reader, siblings, importance))
        return self._known.get(module, _UNSHARED)

    def _tensor_scale(
        self, reader: Reader, siblings: list[Module], importance: Tensor | None
    ) -> MatrixScales:
        """Siblings share their input, and so its importance, unless only some of them are calibrated."""
        entries = [self._plan.entry_of[sibling.name] for sibling in siblings]
        parts = [
            (own, rows) for own, entry in zip(siblings, entries, strict=True) for rows in row_ranges(entry)
        ]
        return Quantizer.planned(entries[0], reader.backend).matrix_scales(
            lambda: (reader.weight(*part) for part in parts),
            importance if all(entry.is_calibrated for entry in entries) else None,
            max(_amax(reader, *part) for part in parts),
        )

    def _global_scale(self, reader: Reader, siblings: list[Module]) -> MatrixScales:
        entries = [self._plan.entry_of[sibling.name] for sibling in siblings]
        stored = [
            (entry.action, reader.quantized(sibling, range(1))[0].global_scale)
            for sibling, entry in zip(siblings, entries, strict=True)
            if entry.action == "keep" or entry.transcoded
        ]
        if kept := [scale for action, scale in stored if action == "keep"]:
            return MatrixScales(global_scale=kept[0])
        if len(stored) == len(siblings):
            return MatrixScales(global_scale=min(scale for _, scale in stored))
        parts = [
            (sibling, rows)
            for sibling, entry in zip(siblings, entries, strict=True)
            for rows in row_ranges(entry)
        ]
        for wait in (False, True):  # threads that need the same scale each take the parts that no other has
            for part in parts:
                self._measure(reader, part, wait)
        return MatrixScales(global_scale=nvfp4_global_scale(max(self._amaxes[part] for part in parts)))

    def _measure(self, reader: Reader, part: tuple[Module, range], wait: bool) -> None:
        if part not in self._amaxes and (lock := self._locks[part]).acquire(wait):
            try:
                if part not in self._amaxes:
                    self._amaxes[part] = _amax(reader, *part)
            finally:
                lock.release()


def _amax(reader: Reader, module: Module, rows: range) -> float:
    is_cut = reader.device.type == "cpu" and not module.scheme  # stored blocks may not be cut
    step = max(1, _READ_WEIGHTS // module.shape[1]) if is_cut else len(rows)
    with naming_non_finite(module):
        return max(
            reader.backend.amax(reader.weight(module, rows[at : at + step]))
            for at in range(0, len(rows), step)
        )
