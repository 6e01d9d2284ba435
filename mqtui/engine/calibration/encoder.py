"""Quantize the modules of a loaded block, each by its own group's method."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from mqtui.checkpoint.module import Module
from mqtui.engine.calibration.blocks import Step
from mqtui.engine.calibration.observe import LayerInput, hessian, observing, product_sum
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize import gptq, guided
from mqtui.engine.quantize.guided import Guide
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer, naming_non_finite
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded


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
        guides: Mapping[str, Guide],
        install: bool,
    ) -> None:
        self._guides = guides
        self._plan, self._sink, self._linears, self._install = plan, sink, linears, install
        self._reader = _RescaledReader(reader, {name: linears[name].weight for name in rescaled})
        self._scales = SharedScales(plan)

    def search(self, name: str, importance: Tensor | None) -> None:
        with naming_non_finite(self._plan.checkpoint.selectable[name]):
            quantizer, weight, scales = self._prepared(name, importance)
            self._finish(name, quantizer.encode(weight, importance, scales))

    def gptq(self, names: Collection[str], original: Mapping[str, LayerInput], step: Step) -> None:
        """Quantize modules in the order they run, each on the inputs that those before it now give."""
        stages: dict[LayerInput | None, list[str]] = {}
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

    def _round(self, names: list[str], now: LayerInput, original: LayerInput | None) -> None:
        results: dict[str, Encoded] = {}
        if plain := [name for name in names if name not in self._guides]:
            products = self._products(now, original, None)
            results |= zip(plain, gptq.quantize([*map(self._prepared, plain)], *products), strict=True)
        if guides := {name: self._guides[name] for name in names if name in self._guides}:
            products = self._products(now, original, guided.token_weights(guides.values()))
            rounded = guided.quantize([*map(self._prepared, guides)], [*guides.values()], *products)
            results |= zip(guides, rounded, strict=True)
        for name, encoded in results.items():
            self._finish(name, encoded)

    def _products(
        self, now: LayerInput, original: LayerInput | None, token_weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The Hessian, and the drift of the inputs from the original model's."""
        device, batches, drift = self._reader.device, now.weighed(token_weights), None
        if original:
            pairs = zip(original.weighed(token_weights), batches, strict=True)
            drift = product_sum(((before - after, after) for before, after in pairs), device)
        return hessian(batches, device), drift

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


def is_expert(plan: Plan, name: str) -> bool:
    return plan.entry_of[name].module.role == "moe.routed"
