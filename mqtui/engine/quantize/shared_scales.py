"""Scales that span more than the rows of one task, and so take a pass of their own."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.codecs import candidate_count, codec_of
from mqtui.engine.tasks import row_ranges
from mqtui.errors import InputError
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import NonFiniteError
from mqtui_kernels.reference import nvfp4_global_scale


class DamagedWeights(InputError):
    """Only another source can help, so no work is worth keeping."""


@contextmanager
def naming_non_finite(module: Module) -> Iterator[None]:
    try:
        yield
    except NonFiniteError:
        tensor = module.main_tensor
        raise DamagedWeights(
            f"{tensor.name} in {tensor.file} holds NaN or infinity. Use an intact copy of the model."
        ) from None


class SharedScales:
    """Each scale is computed once, by the first thread that needs it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: dict[tuple[str, str], float] = {}
        self._locks: dict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)

    def _once(self, key: tuple[str, str], compute: Callable[[], float]) -> float:
        with self._locks[key]:
            if key not in self._known:
                self._known[key] = compute()
            return self._known[key]

    def _nvfp4_siblings(self, module: Module) -> list[Module]:
        siblings = self._plan.checkpoint.fused_set(module)
        return [each for each in siblings if self._plan.entry_of[each.name].format == "nvfp4"]

    def global_scale(self, reader: Reader, module: Module) -> float:
        """NVFP4's: servers keep one for a whole fused set, and decode wrongly if its parts differ."""
        siblings = self._nvfp4_siblings(module)
        return self._once((siblings[0].name, "global"), lambda: self._global_scale(reader, siblings))

    def _global_scale(self, reader: Reader, siblings: list[Module]) -> float:
        entries = [self._plan.entry_of[each.name] for each in siblings]
        stored = [
            (entry.action, reader.quantized(each, range(1))[0].global_scale)
            for each, entry in zip(siblings, entries, strict=True)
            if entry.action == "keep" or entry.transcoded
        ]
        if kept := [scale for action, scale in stored if action == "keep"]:
            return kept[0]
        if len(stored) == len(siblings):
            return min(scale for _, scale in stored)
        return nvfp4_global_scale(max(self._amax(reader, each) for each in siblings))

    def inherited_input_scale(self, reader: Reader, module: Module) -> float:
        """The source's measured activation scale; for NVFP4, the one that covers its whole fused set."""
        if self._plan.entry_of[module.name].format != "nvfp4":
            return float(reader.tensor(module.tensors["input_scale"].name).item())
        scales = []
        for each in self._nvfp4_siblings(module):
            if tensor := each.tensors.get("input_global_scale"):
                scales.append(reader.tensor(tensor.name).item())
            elif tensor := each.tensors.get("input_scale"):  # ModelOpt stores the reciprocal
                scales.append(reader.tensor(tensor.name).float().reciprocal().item())
        return float(min(scales))

    def tensor_scale(self, reader: Reader, module: Module) -> float:
        return self._once((module.name, "tensor"), lambda: self._tensor_scale(reader, module))

    def _tensor_scale(self, reader: Reader, module: Module) -> float:
        entry = self._plan.entry_of[module.name]
        codec, count = codec_of(entry), candidate_count(entry)
        # Integers gain from clipping their outliers; floats, from shifting their grid within an octave.
        factors = torch.logspace(0, -1.5 if codec.grid.is_integer else 0.9, count, base=2)
        scales = (factors * self._amax(reader, module) / codec.grid.reach).clamp(
            codec.min_scale, codec.max_scale
        )
        errors = dict.fromkeys(scales.to(codec.scale_dtype).tolist(), 0.0)
        for rows in row_ranges(entry) if len(errors) > 1 else ():
            weight = reader.weight(module, rows)
            for scale in errors:
                errors[scale] += reader.backend.encode(weight, codec, tensor_scale=scale).squared_error
        return float(min(errors, key=errors.__getitem__))

    def _amax(self, reader: Reader, module: Module) -> float:
        with naming_non_finite(module):
            cuts = row_ranges(self._plan.entry_of[module.name])
            return max(reader.backend.amax(reader.weight(module, rows)) for rows in cuts)
