"""A plan's scales that span more than the rows of one task, and so take a pass of their own."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer, naming_non_finite
from mqtui.engine.tasks import row_ranges, sharing_a_global_scale
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import nvfp4_global_scale


class SharedScales:
    """Each scale is computed once, by the first thread that needs it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: dict[str, MatrixScales] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def of(self, reader: Reader, module: Module, importance: Tensor | None = None) -> MatrixScales:
        quantizer = Quantizer.planned(self._plan.entry_of[module.name], reader.backend)
        if quantizer.codec.has_global_scale:
            siblings = sharing_a_global_scale(self._plan, module)
            return self._once(siblings[0].name, partial(self._global_scale, reader, siblings))
        if quantizer.per_tensor:
            parts = partial(self._parts, reader, module)
            return self._once(module.name, partial(quantizer.matrix_scales, parts, importance))
        return MatrixScales()

    def inherited_input_scale(self, reader: Reader, module: Module) -> float:
        """The source's measured activation scale; for NVFP4, the one that covers its whole fused set."""
        scheme = self._plan.entry_of[module.name].scheme
        if scheme and scheme.input_scale_name == "input_scale":
            return float(reader.tensor(module.tensors["input_scale"].name).item())
        scales = []
        for sibling in sharing_a_global_scale(self._plan, module):
            if tensor := sibling.tensors.get("input_global_scale"):
                scales.append(reader.tensor(tensor.name).item())
            elif tensor := sibling.tensors.get("input_scale"):  # ModelOpt stores the reciprocal
                scales.append(reader.tensor(tensor.name).float().reciprocal().item())
        return float(min(scales))

    def _once(self, key: str, compute: Callable[[], MatrixScales]) -> MatrixScales:
        with self._locks[key]:
            if key not in self._known:
                self._known[key] = compute()
            return self._known[key]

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
        amax = max(self._amax(reader, sibling) for sibling in siblings)
        return MatrixScales(global_scale=nvfp4_global_scale(amax))

    def _amax(self, reader: Reader, module: Module) -> float:
        with naming_non_finite(module):
            return max(map(reader.backend.amax, self._parts(reader, module)))

    def _parts(self, reader: Reader, module: Module) -> Iterator[Tensor]:
        return (reader.weight(module, rows) for rows in row_ranges(self._plan.entry_of[module.name]))
