"""Quantize the modules of a loaded block, each by its own group's method."""

import io
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from mqtui.checkpoint.module import Module
from mqtui.engine.calibration.blocks import Step
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.calibration.survey import Stream
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize import gptq, guided
from mqtui.engine.quantize.guided import Guide
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer, naming_non_finite
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.plan.plan import Plan
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui_kernels.codec import Encoded, Quantized

# In the weights and Hessians of one batch of experts. A GPU needs many rows at once; a CPU, few in its cache.
_MOST_CPU_NUMBERS = 2**21
_MOST_GPU_NUMBERS = 2**26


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
        sink: Sink,
        linears: Mapping[str, nn.Linear | nn.Embedding],
        rescaled: Collection[str],
        guides: Mapping[str, Guide],
        install: bool,
    ) -> None:
        self._guides, self._ranks = guides, sink.ranks
        self._plan, self._sink, self._linears, self._install = plan, sink, linears, install
        self._reader = _RescaledReader(reader, {name: linears[name].weight for name in rescaled})
        self._scales = SharedScales(plan)

    def search(self, name: str, importance: Tensor | None) -> None:
        if not (self._ranks.leads or self._install):
            return
        with naming_non_finite(self._plan.checkpoint.selectable[name]):
            quantizer, weight, scales = self._prepared(name, importance)
            self._finish(name, quantizer.encode(weight, importance, scales))

    def alone(self, name: str, seen: LayerInput) -> None:
        """Quantize a module that comes after no other, by whichever calibrated method it has."""
        if self._plan.entry_of[name].rounding in SWEEPING_METHODS:
            self._round([([name], seen)], None)
        else:
            self.search(name, seen.importance())

    def gptq(
        self,
        names: Collection[str],
        original: Mapping[str, LayerInput],
        step: Step,
        streams: Mapping[str, Stream],
    ) -> None:
        """Quantize modules in the order they run, each on the inputs that those before it now give."""
        stages: dict[LayerInput | None, list[str]] = {}
        for name, seen in original.items():
            if name in names:
                # Quantization reroutes some tokens, so experts have no original input to compare with.
                stages.setdefault(None if is_expert(self._plan, name) else seen, []).append(name)
        for before, members in stages.items():
            watched = {name: self._linears[name] for name in members}
            with observing(
                watched, watched, before is not None, streams=streams, measure=False, ranks=self._ranks
            ) as now:
                step.run_until_stopped()
            if before:
                self._round([(members, now[members[0]])], before)
                step.shorten(watched[members[0]], now[members[0]].batches)
                before.batches, before.outputs, before.stream = [], [], []
                continue
            for wave in self._waves([*dict.fromkeys(now.values())]):
                self._round([(seen.readers, seen) for seen in wave], None)
            for name in members:
                if name not in now:
                    self.search(name, original[name].importance())

    def _waves(self, inputs: list[LayerInput]) -> Iterator[list[LayerInput]]:
        """Experts of one shape, as many as all the ranks can solve at once."""
        alike: dict[tuple[int, int], list[LayerInput]] = {}
        for seen in inputs:
            rows = sum(len(self._linears[name].weight) for name in seen.readers)
            alike.setdefault((rows, len(seen.energy)), []).append(seen)
        most = _MOST_CPU_NUMBERS if self._reader.device.type == "cpu" else _MOST_GPU_NUMBERS
        for (rows, columns), members in alike.items():
            size = self._ranks.count * max(1, most // ((rows + columns) * columns))
            yield from (members[first : first + size] for first in range(0, len(members), size))

    def _round(self, wave: list[tuple[list[str], LayerInput]], original: LayerInput | None) -> None:
        """All the ranks add to each input's products. One of them solves it, and all get the result."""
        ranks, device = self._ranks, self._reader.device
        plain_sets: dict[tuple[str, ...], gptq.Siblings] = {}
        results: dict[str, Encoded] = {}
        for index, (names, now) in enumerate(wave):
            is_ours, weight = index % ranks.count == ranks.rank, self._linears[names[0]].weight
            if plain := tuple(name for name in names if name not in self._guides):
                products = now.products(device, original, weight)
                if is_ours:
                    plain_sets[plain] = gptq.Siblings([*map(self._prepared, plain)], *products)
            if guides := {name: self._guides[name] for name in names if name in self._guides}:
                products = now.products(device, original, weight, guided.token_weights(guides.values()))
                if is_ours:
                    rounded = guided.quantize([*map(self._prepared, guides)], [*guides.values()], *products)
                    results |= zip(guides, rounded, strict=True)
        for plain, solved in zip(plain_sets, gptq.quantize_together([*plain_sets.values()]), strict=True):
            results |= zip(plain, solved, strict=True)
        if ranks.count > 1:
            results = _pooled(results, ranks, device)
        for name, encoded in results.items():
            self._finish(name, encoded)

    def _prepared(
        self, name: str, importance: Tensor | None = None
    ) -> tuple[Quantizer, Tensor, MatrixScales]:
        module = self._plan.checkpoint.selectable[name]
        scales = self._scales.of(self._reader, module, importance)
        return self._quantizer(name), self._reader.weight(module), scales

    def _quantizer(self, name: str) -> Quantizer:
        return Quantizer.planned(self._plan.entry_of[name], self._reader.backend)

    def _finish(self, name: str, encoded: Encoded) -> None:
        module, linear = self._plan.checkpoint.selectable[name], self._linears[name]
        self._sink.write_module(module, encoded)
        if self._install:
            weight = self._quantizer(name).decode(encoded.quantized, module.shape[1], linear.weight.dtype)
            linear.weight = nn.Parameter(weight, requires_grad=False)


def _pooled(results: dict[str, Encoded], ranks: Ranks, device: torch.device) -> dict[str, Encoded]:
    """Every rank's results. They go through torch's own format, since plain pickles lose 8-bit floats."""
    own = {name: vars(encoded) | {"quantized": vars(encoded.quantized)} for name, encoded in results.items()}
    torch.save(own, content := io.BytesIO())
    return {
        name: Encoded(**fields | {"quantized": Quantized(**fields["quantized"])})
        for part in ranks.gather(content.getvalue())
        for name, fields in torch.load(io.BytesIO(part), device, weights_only=True).items()
    }


def is_expert(plan: Plan, name: str) -> bool:
    return plan.entry_of[name].module.role == "moe.routed"
