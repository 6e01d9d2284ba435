"""NVFP4's global scales, from the bytes of plain weights."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mqtui.checkpoint.module import Module
from mqtui.engine.direct.encoder import FLOAT_TYPES, first_byte
from mqtui.engine.io.files import Span, read_spans
from mqtui.engine.quantize.damage import damaged_weights
from mqtui.engine.tasks import sharing_a_global_scale
from mqtui.plan.plan import Plan
from mqtui_kernels.array_reference import widen
from mqtui_kernels.codec import nvfp4_global_scale

_STEP_BYTES = 1 << 20  # read, and gone through twice, within the second-level cache
_SHARE_BYTES = 16 << 20


class GlobalScales:
    """The threads that need a scale share the pass that finds it."""

    def __init__(self, plan: Plan, path_of: Callable[[str], Path]) -> None:
        self._plan, self._path_of = plan, path_of
        self._known: dict[str, float] = {}
        self._largest: dict[tuple[Module, int], float] = {}
        self._locks: dict[tuple[Module, int], threading.Lock] = defaultdict(threading.Lock)

    def of(self, module: Module) -> float:
        if module.name not in self._known:
            siblings = sharing_a_global_scale(self._plan, module)
            shares = [(own, start) for own in siblings for start in range(0, _size_bytes(own), _SHARE_BYTES)]
            for wait in (False, True):
                for share in shares:
                    self._measure(share, wait)
            scale = nvfp4_global_scale(max(self._largest[share] for share in shares))
            self._known.update((sibling.name, scale) for sibling in siblings)
        return self._known[module.name]

    def _measure(self, share: tuple[Module, int], wait: bool) -> None:
        if share not in self._largest and (lock := self._locks[share]).acquire(wait):
            try:
                if share not in self._largest:
                    self._largest[share] = self._amax(*share)
            finally:
                lock.release()

    def _amax(self, module: Module, start: int) -> float:
        """As signed integers, the positive floats are the largest; as unsigned ones, the negative floats."""
        tensor, offset, item_bytes = module.main_tensor, first_byte(module), _item_bytes(module)
        assert offset is not None
        stop, magnitude = min(start + _SHARE_BYTES, _size_bytes(module)), (1 << 8 * item_bytes - 1) - 1
        buffer, largest = np.empty(min(_STEP_BYTES, stop - start), np.uint8), 0
        for at in range(start, stop, _STEP_BYTES):
            data = buffer[: stop - at]
            read_spans(self._path_of(tensor.file), [Span(offset + at, len(data))], data.data)
            largest = max(
                largest, *(int(data.view(f"{kind}{item_bytes}").max()) & magnitude for kind in "iu")
            )
        amax = float(
            widen(np.array([largest], f"u{item_bytes}").view(np.uint8), FLOAT_TYPES[tensor.dtype])[0]
        )
        if not math.isfinite(amax):
            raise damaged_weights(module)
        return amax


def _item_bytes(module: Module) -> int:
    return 4 if module.main_tensor.dtype == "F32" else 2


def _size_bytes(module: Module) -> int:
    return math.prod(module.shape) * _item_bytes(module)
