"""Quantize the modules of a loaded block, each by its own group's method.

The host waits for a GPU a few times for each stage of a block, however many experts that stage has.
"""

import io
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.engine.calibration.hessian import HessianSum, hessian_of, summing
from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.io.output import column_order
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.methods.output_hessian import OutputHessian, token_weights
from mqtui.engine.methods.solver import CrossTerm, Layer, Siblings, solver_of
from mqtui.engine.model.blocks import token_count
from mqtui.engine.model.step import Step
from mqtui.engine.model.trace import Residual
from mqtui.engine.quantize.damage import damaged_weights
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.plan.plan import Plan
from mqtui.plan.workload import EXPERT_HESSIAN_BYTES
from mqtui.preset.methods import Needs
from mqtui_kernels.codec import Encoded, Quantized

Names = tuple[str, ...]
"""Modules that share one Hessian, in the order they run."""


class _LoadedWeights:
    """A `WeightView` of the model's own weights, for some modules."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def changes(self, module: Module) -> bool:
        return module.name in self._weights

    def weight(self, module: Module, rows: range) -> Tensor:
        return self._weights[module.name][rows.start : rows.stop]


class BlockQuantizer:
    """Writes modules to the output and, with `install`, puts their quantized weights into the model."""

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        sink: Sink,
        linears: Mapping[str, nn.Linear | nn.Embedding],
        transformed: Collection[str],
        output_hessians: Mapping[str, OutputHessian],
        install: bool,
    ) -> None:
        self._output_hessians, self._ranks = output_hessians, sink.ranks
        self._plan, self._sink, self._linears, self._install = plan, sink, linears, install
        # Weights that no transform has changed are read again if loading them has lost precision.
        loaded = {
            name: layer.weight
            for name, layer in linears.items()
            if name in transformed or _is_exact(plan.checkpoint.selectable[name], layer.weight)
        }
        self._reader, self._scales = reader.through(_LoadedWeights(loaded)), SharedScales(plan)

    def round_to_nearest(self, importances: Mapping[str, Tensor | None]) -> None:
        """Quantize modules with no error feedback, under scales found with this importance."""
        if not (self._ranks.leads or self._install):
            return
        results = {}
        for name, importance in importances.items():
            importance = None if importance is None else self._as_stored(name, importance)
            quantizer, weight, scales, _ = self._layer(name, importance)
            results[name] = quantizer.codes(weight, importance, scales)
        self._finish(results)

    def alone(self, name: str, seen: LayerInput) -> None:
        """Quantize a module that comes after no other, by whichever calibrated method it has."""
        if Needs.HESSIAN in self._plan.entry_of[name].needs:
            self._solve({(name,): (hessian_of(seen, self._reader.device), None)})
        else:
            self.round_to_nearest({name: seen.importance()})

    def sequentially(
        self,
        names: Collection[str],
        original: Mapping[str, LayerInput],
        step: Step,
        residuals: Mapping[str, Residual],
    ) -> None:
        """Solve modules in the order they run, each on the inputs that those before it now give.

        A stage is the modules that share an input in the `original` model, or else all the experts.
        """
        stages: dict[LayerInput | Literal["experts"], dict[Hashable, list[str]]] = {}
        for name, seen in original.items():
            if name in names:
                # Quantization reroutes some tokens, so experts have no original input to compare with.
                stage = stages.setdefault("experts" if is_expert(self._plan, name) else seen, {})
                method = self._plan.entry_of[name].rounding
                stage.setdefault((seen, method, name in self._output_hessians), []).append(name)
        for original_input, stage in stages.items():
            sets = [tuple(members) for members in stage.values()]
            if original_input == "experts":
                for wave in self._waves(sets):
                    idle = self._expert_stage(wave, step)
                    self.round_to_nearest({name: original[name].importance() for name in idle})
            else:
                self._dense_stage(sets, original_input, step, residuals.get(sets[0][0]))
                original_input.batches, original_input.outputs, original_input.residuals = [], [], []

    def _dense_stage(
        self, sets: list[Names], original_input: LayerInput, step: Step, residual: Residual | None
    ) -> None:
        # The inputs of a layer that its block calls twice do not pair up with those of a pass that stops.
        is_paired = len(original_input.outputs or original_input.batches) == len(step.batches)
        original = original_input if is_paired else None
        sums = {}
        for names in sets:
            known = [self._output_hessians[name] for name in names if name in self._output_hessians]
            weights = token_weights(known, token_count(step.batches)) if known else None
            sums[names] = HessianSum(len(original_input.diagonal), self._reader.device, original, weights)
        layers: dict[nn.Module, HessianSum] = {self._linears[names[0]]: sums[names] for names in sets}
        # A GPU runs a part of the block again sooner than its inputs would come back from the host.
        caching = (
            step.caching_sublayer(self._linears[sets[0][0]]) if step.device.type == "cpu" else nullcontext()
        )
        with caching, summing(layers, residual and residual.reader, stop=True):
            step.run_until_stopped()
        self._solve({names: sums[names].total(self._ranks) for names in sets})

    def _expert_stage(self, sets: list[Names], step: Step) -> list[str]:
        """Returns the modules that get no token any more."""
        sums = {names: HessianSum(self._columns(names), self._reader.device) for names in sets}
        with summing({self._linears[names[0]]: sums[names] for names in sets}):
            step.run_until_stopped()
        reached = set[Names]().union(*self._ranks.gather({names for names in sets if sums[names].tokens}))
        self._solve({names: sums[names].total(self._ranks) for names in sets if names in reached})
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

    def _solve(self, sums: Mapping[Names, tuple[Tensor, CrossTerm | None]]) -> None:
        """The ranks share the sets between them, and all get every result."""
        ranks, results = self._ranks, dict[str, Quantized]()
        by_method: dict[str | None, list[Names]] = defaultdict(list)
        for names in [*sums][ranks.rank :: ranks.count]:
            by_method[self._plan.entry_of[names[0]].rounding].append(names)
        for method, own in by_method.items():
            sets = [self._siblings(names, *sums[names]) for names in own]
            results |= zip(chain(*own), solver_of(method)(sets), strict=True)
        self._finish(_pooled(results, ranks, self._reader.device) if ranks.count > 1 else results)

    def _siblings(self, names: Names, hessian: Tensor, cross_term: CrossTerm | None) -> Siblings:
        if (columns := column_order(self._plan, names[0], hessian.device)) is not None:
            hessian = hessian[columns[:, None], columns]
            if cross_term:
                matrix = cross_term.matrix if cross_term.in_output_space else cross_term.matrix[columns]
                cross_term = cross_term._replace(matrix=matrix[:, columns])
        return Siblings([self._layer(name, hessian.diagonal()) for name in names], hessian, cross_term)

    def _layer(self, name: str, importance: Tensor | None) -> Layer:
        """The importance serves only to choose a scale per tensor."""
        module = self._plan.checkpoint.selectable[name]
        scales = self._scales.of(self._reader, module, importance)
        weight = self._as_stored(name, self._reader.weight(module))
        return Layer(self._quantizer(name), weight, scales, self._output_hessians.get(name))

    def _as_stored(self, name: str, values: Tensor) -> Tensor:
        """With the last axis in the order that the module's columns have in the output."""
        columns = column_order(self._plan, name, values.device)
        return values if columns is None else values[..., columns]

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
        if (columns := column_order(self._plan, name, decoded.device)) is not None:
            decoded = decoded[:, columns.argsort()]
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
