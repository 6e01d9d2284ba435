"""Run a few plans side by side, one block at a time, and measure each one's KL against the original.

Nothing is written. Weights are rounded on the first rows of the text, and KL is taken on the others. Solvers
get the original model's inputs and no gradients, so that all the plans share one rounding of a module.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mqtui.engine.calibration.hessian import hessian_of
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.calibration.rows import Samples
from mqtui.engine.calibration.static_scales import observing_caches
from mqtui.engine.evaluation.scoring import score_logits
from mqtui.engine.methods.solver import Layer, Siblings, solver_of
from mqtui.engine.model.activations import rounding_cache
from mqtui.engine.model.blocks import text_batches
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.step import States, Step
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.sensitivity.fisher import rounded_input
from mqtui.events import Emit, Progress
from mqtui.formats.compressed_tensors import CACHE_SCALES
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan
from mqtui.preset.methods import Needs
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import GRIDS, Quantized

_BATCH_TOKENS = 1024


@torch.no_grad()
def measure_plans(
    runner: Runner, plans: Sequence[Plan], samples: Samples, solves: bool, emit: Emit
) -> list[float]:
    """Nats a token for each plan. Unless it `solves`, the weighted search stands in for the solvers."""
    streamed, (tokens, images), cut = runner.weights, samples, len(samples.tokens) // 2
    rows = max(1, _BATCH_TOKENS // tokens.shape[1])
    tuning = text_batches(tokens[: cut or 1], rows) + images[: len(images) // 2 or 1]
    scored = text_batches(tokens[cut:], rows) + images[len(images) // 2 :]
    layers: dict[str, nn.Module] = {**streamed.linears()}
    embedding = streamed.model.get_input_embeddings()
    for key, target in streamed.targets.items():
        if streamed.owner(target) is embedding:
            layers[key.removesuffix(".weight")] = embedding
    cached, config = {name for plan in plans for name in plan.cached_attention}, streamed.model.config
    attention = {name: module for name in cached if (module := streamed.attention(name))}
    runner.load_stem()
    tuned: States = None
    states: list[States] = [None] * (len(plans) + 1)  # the original's come first
    for index, block in enumerate(runner.text_path):
        emit(Progress(label="Measuring KL", done=index, total=len(runner.text_path), unit="blocks"))
        inside = {*block.modules(), *([embedding] if index == 0 else [])}
        own = {name: layer for name, layer in layers.items() if layer in inside}
        entries = [{}, *(_quantized_entries(plan, own) for plan in plans)]
        watched = {name: own[name] for found in entries for name in found if own[name] is not embedding}
        solved = {name for found in entries for name in found if Needs.HESSIAN in found[name].needs}
        solved = solved if solves else set()
        with runner.loaded(index):
            step = runner.step(index, tuning, tuned)
            caches = {name: module for name, module in attention.items() if module in inside}
            with (
                observing(watched, keep=solved, stop=block is runner.head) as seen,
                observing_caches(caches, config) as amax,
            ):
                if block is runner.head:
                    step.run_until_stopped()
                else:
                    tuned = step.outputs()
            rounder = _Rounder(own, seen, streamed.reader.backend, solves)
            if block is runner.head:
                heads = [runner.step(index, scored, before) for before in states]
                kls = _divergences(runner, rounder, entries, heads)
                break
            for at, found in enumerate(entries):
                halved = caches if at and plans[at - 1].cached_attention else {}
                with rounder.installed(found), _rounding_caches(halved, config, amax, runner.device):
                    states[at] = runner.step(index, scored, states[at]).outputs()
    runner.release()
    return kls


@contextmanager
def _rounding_caches(
    attention: Mapping[str, nn.Module],
    config: PreTrainedConfig,
    amax: Mapping[str, float],
    device: torch.device,
) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in attention.items():
            largest = torch.tensor([amax.get(f"{name}.{key}") or 1.0 for key in CACHE_SCALES], device=device)
            k_scale, v_scale = (largest / GRIDS["e4m3"].half_range).split(1)
            stack.enter_context(rounding_cache(module, config, k_scale, v_scale))
        yield


def _quantized_entries(plan: Plan, layers: Mapping[str, nn.Module]) -> dict[str, ModulePlan]:
    entries = {name: plan.entry_of[name] for name in layers if name in plan.entry_of}
    if (pair := plan.tied_pair) and pair[1].name in entries:
        entries[pair[1].name] = plan.entry_of[pair[0].name]
    return {
        name: entry for name, entry in entries.items() if entry.action == "quantize" and not entry.transcoded
    }


class _Rounder:
    """Rounds each of a block's modules once for each way in which some plan wants it."""

    def __init__(
        self, layers: Mapping[str, Any], seen: Mapping[str, LayerInput], backend: Backend, solves: bool
    ) -> None:
        self._layers, self._seen, self._backend, self._solves = layers, seen, backend, solves
        self._rounded: dict[tuple[str, Quantizer, str | None], Quantized] = {}

    @contextmanager
    def installed(self, entries: Mapping[str, ModulePlan]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, entry in entries.items():
                layer, quantizer = self._layers[name], Quantizer.planned(entry, self._backend)
                key, weight = (name, quantizer, entry.rounding), layer.weight
                if key not in self._rounded:
                    self._rounded[key] = self._round(weight, quantizer, entry, self._seen.get(name))
                stack.callback(setattr, layer, "weight", weight)
                layer.weight = nn.Parameter(
                    quantizer.decode(self._rounded[key], weight.shape[1], weight.dtype), False
                )
                if entry.scheme and entry.scheme.activations and name in self._seen:
                    round_ = partial(rounded_input, scheme=entry.scheme, amax=self._seen[name].amax)
                    stack.enter_context(
                        layer.register_forward_pre_hook(lambda _, args, round_=round_: (round_(args[0]),))
                    )
            yield

    def _round(
        self, weight: Tensor, quantizer: Quantizer, entry: ModulePlan, seen: LayerInput | None
    ) -> Quantized:
        if seen and self._solves and Needs.HESSIAN in entry.needs:
            layer = Layer(quantizer, weight, quantizer.matrix_scales(lambda: [weight]))
            return solver_of(entry.rounding)([Siblings([layer], hessian_of(seen, weight.device))])[0]
        return quantizer.encode(
            weight, seen.importance() if seen and Needs.IMPORTANCE in entry.needs else None
        ).quantized


def _divergences(
    runner: Runner, rounder: _Rounder, entries: list[dict[str, ModulePlan]], heads: list[Step]
) -> list[float]:
    """`entries` and `heads` have an item for the original, and then one for each plan."""

    def logits(model: int, batch: int, positions: slice) -> Tensor:
        with rounder.installed(entries[model]), heads[model].logits(batch, positions) as found:
            return found

    totals, batches = dict.fromkeys(range(1, len(heads)), 0.0), heads[0].batches
    for at, batch in enumerate(batches):
        for positions in runner.logit_chunks(batch):
            expected, is_text = logits(0, at, positions), ~runner.image_positions(batch)[positions].numpy()
            for model in totals:
                totals[model] += float(
                    score_logits(expected, logits(model, at, positions)).errors[is_text].sum()
                )
    return [total / runner.text_count(batches) for total in totals.values()]
