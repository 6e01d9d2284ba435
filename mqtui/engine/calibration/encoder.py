"""Quantize the modules of a loaded block, each by its own group's method.

The host waits for a GPU a few times for each stage of a block, however many experts that stage has.
"""

import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.engine.calibration.hessian import HessianSum, hessian_of, summing
from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.model.blocks import token_count
from mqtui.engine.model.step import Step
from mqtui.engine.model.trace import Residual
from mqtui.engine.quantize import gptq, guided
from mqtui.engine.quantize.damage import damaged_weights
from mqtui.engine.quantize.gptq import Drift
from mqtui.engine.quantize.guided import Guide
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.plan.plan import Plan
from mqtui.plan.workload import EXPERT_HESSIAN_BYTES
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui_kernels.codec import Encoded, Quantized

Names = tuple[str, ...]
"""Modules that share one Hessian, in the order they run."""


class _LoadedReader(Reader):
    """Answers with the model's own weights for some modules."""

    def __init__(self, reader: Reader, loaded: Mapping[str, Tensor]) -> None:
        super().__init__(reader.checkpoint, reader.backend, reader.device, reader.path_of)
        self._loaded = loaded

    def weight(self, module: Module, rows: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if (weight := self._loaded.get(module.name)) is None:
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
        # AWQ has changed the `rescaled` weights. Others are read again only if loading has rounded them.
        loaded = {
            name: layer.weight
            for name, layer in linears.items()
            if name in rescaled or _is_exact(plan.checkpoint.selectable[name], layer.weight)
        }
        self._reader, self._scales = _LoadedReader(reader, loaded), SharedScales(plan)

    def search(self, importances: Mapping[str, Tensor | None]) -> None:
        if not (self._ranks.leads or self._install):
            return
        results = {}
        for name, importance in importances.items():
            quantizer, weight, scales = self._prepared(name, importance)
            results[name] = quantizer.codes(weight, importance, scales)
        self._finish(results)

    def alone(self, name: str, seen: LayerInput) -> None:
        """Quantize a module that comes after no other, by whichever calibrated method it has."""
        if self._plan.entry_of[name].rounding in SWEEPING_METHODS:
            self._round({(name,): (hessian_of(seen, self._reader.device), None)})
        else:
            self.search({name: seen.importance()})

    def gptq(
        self,
        names: Collection[str],
        original: Mapping[str, LayerInput],
        step: Step,
        streams: Mapping[str, Residual],
    ) -> None:
        """Quantize modules in the order they run, each on the inputs that those before it now give."""
        stages: dict[LayerInput | None, dict[tuple[LayerInput, bool], list[str]]] = {}
        for name, seen in original.items():
            if name in names:
                # Quantization reroutes some tokens, so experts have no original input to compare with.
                stage = stages.setdefault(None if is_expert(self._plan, name) else seen, {})
                stage.setdefault((seen, name in self._guides), []).append(name)
        for before, stage in stages.items():
            sets = [tuple(members) for members in stage.values()]
            if before:
                self._dense_stage(sets, before, step, streams.get(sets[0][0]))
                before.batches, before.outputs, before.stream = [], [], []
                continue
            for wave in self._waves(sets):
                idle = self._expert_stage(wave, step)
                self.search({name: original[name].importance() for name in idle})

    def _dense_stage(
        self, sets: list[Names], before: LayerInput, step: Step, stream: Residual | None
    ) -> None:
        # The inputs of a layer that its block calls twice do not pair up with those of a pass that stops.
        original = before if len(before.outputs or before.batches) == len(step.batches) else None
        sums = {}
        for names in sets:
            guides = [self._guides[name] for name in names if name in self._guides]
            weights = guided.token_weights(guides, token_count(step.batches)) if guides else None
            sums[names] = HessianSum(len(before.energy), self._reader.device, original, weights)
        layers: dict[nn.Module, HessianSum] = {self._linears[names[0]]: sums[names] for names in sets}
        # A GPU runs a part of the block again sooner than its inputs would come back from the host.
        caching = (
            step.caching_sublayer(self._linears[sets[0][0]]) if step.device.type == "cpu" else nullcontext()
        )
        with caching, summing(layers, stream and stream.reader, stop=True):
            step.run_until_stopped()
        self._round({names: sums[names].total(self._ranks) for names in sets})

    def _expert_stage(self, sets: list[Names], step: Step) -> list[str]:
        """Returns the modules that get no token any more."""
        sums = {names: HessianSum(self._columns(names), self._reader.device) for names in sets}
        with summing({self._linears[names[0]]: sums[names] for names in sets}):
            step.run_until_stopped()
        reached = set[Names]().union(*self._ranks.gather({names for names in sets if sums[names].tokens}))
        self._round({names: sums[names].total(self._ranks) for names in sets if names in reached})
        return [name for names in sets if names not in reached for name in names]

    def _waves(self, sets: list[Names]) -> Iterator[list[Names]]:
        """As many experts as there is room for the Hessians of. The block runs once for each wave."""
        wave: list[Names] = []
        size_bytes = 0
        for names in sets:
            own_bytes = 4 * self._columns(names) ** 2
            if wave and size_bytes + own_bytes > EXPERT_HESSIAN_BYTES:
                yield wave
                wave, size_bytes = [], 0
            wave.append(names)
            size_bytes += own_bytes
        yield wave

    def _columns(self, names: Names) -> int:
        return self._linears[names[0]].weight.shape[1]

    def _round(self, sums: Mapping[Names, tuple[Tensor, Drift | None]]) -> None:
        """The ranks share the sets between them, and all get every result."""
        ranks, results = self._ranks, dict[str, Quantized]()
        for is_guided in (False, True):
            own = [
                names
                for names in [*sums][ranks.rank :: ranks.count]
                if (names[0] in self._guides) == is_guided
            ]
            sets = [gptq.Siblings([*map(self._prepared, names)], *sums[names]) for names in own]
            modules = [name for names in own for name in names]
            if is_guided:
                solved = guided.quantize(sets, [self._guides[name] for name in modules])
            else:
                solved = gptq.quantize(sets)
            results |= zip(modules, solved, strict=True)
        self._finish(_pooled(results, ranks, self._reader.device) if ranks.count > 1 else results)

    def _prepared(
        self, name: str, importance: Tensor | None = None
    ) -> tuple[Quantizer, Tensor, MatrixScales]:
        module = self._plan.checkpoint.selectable[name]
        scales = self._scales.of(self._reader, module, importance)
        return self._quantizer(name), self._reader.weight(module), scales

    def _quantizer(self, name: str) -> Quantizer:
        return Quantizer.planned(self._plan.entry_of[name], self._reader.backend)

    def _finish(self, results: Mapping[str, Quantized]) -> None:
        if not results:
            return
        sums = torch.stack([self._adopt(name, quantized) for name, quantized in results.items()])
        on_host = [_on_host(quantized) for quantized in results.values()]
        # Reading the sums also waits for the copies.
        for name, quantized, (error, norm) in zip(results, on_host, sums.tolist(), strict=True):
            self._sink.write_module(self._plan.checkpoint.selectable[name], Encoded(quantized, error, norm))

    def _adopt(self, name: str, quantized: Quantized) -> Tensor:
        """Install a result, if that is wanted. Returns its squared error and the weight's squared norm."""
        layer, weight = self._linears[name], self._reader.weight(self._plan.checkpoint.selectable[name])
        norm = _sum_of_squares(weight)
        decoded = self._quantizer(name).decode(quantized, weight.shape[1])
        if self._install:
            layer.weight = nn.Parameter(decoded.to(layer.weight.dtype, copy=True), requires_grad=False)
        return torch.stack([_sum_of_squares(decoded.sub_(weight)), norm])


def require_finite_weights(checkpoint: Checkpoint, layers: Mapping[str, nn.Linear | nn.Embedding]) -> None:
    extremes = [extreme.float() for layer in layers.values() for extreme in layer.weight.aminmax()]
    are_finite = torch.stack(extremes).isfinite().view(-1, 2).all(1).tolist() if layers else []
    for name, is_finite in zip(layers, are_finite, strict=True):
        if not is_finite:
            raise damaged_weights(checkpoint.selectable[name])


def _is_exact(module: Module, loaded: Tensor) -> bool:
    return (
        not module.scheme
        and DTYPES[module.main_tensor.dtype] == loaded.dtype
        and loaded.shape == module.shape
    )


def _sum_of_squares(matrix: Tensor) -> Tensor:
    rows: Tensor = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
    return rows.square().sum()


def _on_host(quantized: Quantized) -> Quantized:
    """From a GPU, the values arrive only once something else has waited for it."""
    tensors = {
        name: value.to("cpu", non_blocking=value.is_cuda)
        for name, value in vars(quantized).items()
        if isinstance(value, Tensor)
    }
    return Quantized(**tensors, global_scale=quantized.global_scale)


def _pooled(results: dict[str, Quantized], ranks: Ranks, device: torch.device) -> dict[str, Quantized]:
    """Every rank's results. They go through torch's own format, since plain pickles lose 8-bit floats."""
    torch.save({name: vars(quantized) for name, quantized in results.items()}, content := io.BytesIO())
    return {
        name: Quantized(**fields)
        for part in ranks.gather(content.getvalue())
        for name, fields in torch.load(io.BytesIO(part), device, weights_only=True).items()
    }


def is_expert(plan: Plan, name: str) -> bool:
    return plan.entry_of[name].module.role == "moe.routed"
