"""Quantize the modules of a loaded block, each by its own group's method."""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn

from mqtui.checkpoint.module import Module
from mqtui.engine.calibration.blocks import Step
from mqtui.engine.calibration.observe import Seen, hessian, observing, product_sum
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize import gptq
from mqtui.engine.quantize.codecs import candidate_count, codec_of
from mqtui.engine.quantize.shared_scales import SharedScales, naming_non_finite
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded
from mqtui_kernels.reference import nvfp4_global_scale

# The share of the earlier modules' error that GPTQ tries to undo.
_COMPENSATION = 0.5


class _RescaledReader(Reader):
    """Answers with AWQ's rescaled weights where there are some."""

    def __init__(self, reader: Reader, rescaled: Mapping[str, Tensor]) -> None:
        super().__init__(reader.checkpoint, reader.backend, reader.device, reader.path_of)
        self._rescaled = rescaled

    def weight(self, module: Module, rows: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if (weight := self._rescaled.get(module.name)) is None:
            return super().weight(module, rows, dtype)
        return weight[slice(rows.start, rows.stop) if rows else slice(None)].to(dtype or weight.dtype)


class Encoder:
    """Writes modules to the output and, with `install`, puts their quantized weights into the model."""

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        sink: Output,
        linears: Mapping[str, nn.Linear],
        rescaled: Collection[str],
        install: bool,
    ) -> None:
        self._plan, self._sink, self._linears, self._install = plan, sink, linears, install
        self._reader = _RescaledReader(reader, {name: linears[name].weight for name in rescaled})
        self._scales = SharedScales(plan)

    def search(self, name: str, importance: Tensor | None) -> None:
        self._finish(name, self._encode(name, self._weight(name), importance))

    def gptq(self, names: Collection[str], original: Mapping[str, Seen], step: Step) -> None:
        """Quantize modules in the order they run, each on the inputs that those before it now give."""
        stages: dict[Seen | None, list[str]] = {}
        for name, seen in original.items():
            if name in names:
                # Quantization reroutes some tokens, so experts have no original input to compare with.
                stages.setdefault(None if is_expert(self._plan, name) else seen, []).append(name)
        for before, members in stages.items():
            watched = {name: self._linears[name] for name in members}
            with observing(watched, keep=watched, stop=before is not None) as now:
                step.run_until_stopped()
            for seen in dict.fromkeys(now.values()):
                self._round(members if before else seen.readers, seen, before)
            if before:
                step.shorten(watched[members[0]], now[members[0]].batches)
            else:
                for name in watched.keys() - now.keys():
                    self.search(name, original[name].importance())

    def _round(self, names: list[str], seen: Seen, original: Seen | None) -> None:
        device = self._reader.device
        factored = gptq.factor(hessian(seen.batches, device))
        weights = {name: self._weight(name).float() for name in names}
        targets = dict(weights)
        if original:
            pairs = zip(original.batches, seen.batches, strict=True)
            drift = _COMPENSATION * product_sum(((before - now, now) for before, now in pairs), device)
            targets = {name: gptq.compensate(weight, drift, factored) for name, weight in weights.items()}
        for codec, members in groupby(names, key=lambda name: codec_of(self._plan.entry_of[name])):
            alike = list(members)
            starts = [self._encode(name, targets[name], factored.importance).quantized for name in alike]
            values = gptq.round_columns([targets[name] for name in alike], starts, codec, factored)
            for name, start, rounded in zip(alike, starts, values, strict=True):
                self._finish(name, gptq.as_encoded(weights[name], rounded, start, codec))

    def _weight(self, name: str) -> Tensor:
        return self._reader.weight(self._plan.checkpoint.selectable[name])

    def _encode(self, name: str, weight: Tensor, importance: Tensor | None) -> Encoded:
        entry, module = self._plan.entry_of[name], self._plan.checkpoint.selectable[name]
        assert entry.scheme
        per_tensor = entry.scheme.strategy == "tensor"
        with naming_non_finite(module):
            return self._reader.backend.encode(
                weight,
                codec_of(entry),
                n_candidates=candidate_count(entry),
                importance=importance,
                global_scale=self._scales.global_scale(self._reader, module)
                if entry.format == "nvfp4"
                else 1.0,
                tensor_scale=self._scales.tensor_scale(self._reader, module) if per_tensor else None,
            )

    def _finish(self, name: str, encoded: Encoded) -> None:
        module, linear = self._plan.checkpoint.selectable[name], self._linears[name]
        self._sink.write_module(module, encoded)
        if self._install:
            decode = partial(
                self._reader.backend.decode, encoded.quantized, codec_of(self._plan.entry_of[name])
            )
            linear.weight = nn.Parameter(decode(module.shape[1], linear.weight.dtype), requires_grad=False)


def is_expert(plan: Plan, name: str) -> bool:
    return plan.entry_of[name].module.role == "moe.routed"


def round_trip(plan: Plan, reader: Reader, name: str, weight: Tensor, importance: Tensor) -> Tensor:
    """A trial weight as the named module would store it, in fp32."""
    entry, backend = plan.entry_of[name], reader.backend
    codec = codec_of(entry)
    encoded = backend.encode(
        weight,
        codec,
        n_candidates=candidate_count(entry),
        importance=importance,
        global_scale=nvfp4_global_scale(backend.amax(weight)) if entry.format == "nvfp4" else 1.0,
    )
    return backend.decode(encoded.quantized, codec, weight.shape[1], torch.float32)
