"""Run a few plans side by side, one block at a time, and measure each one's KL against the original.

Nothing is written. Weights are rounded on the first rows of the text, and KL is taken on the others. Plain
GPTQ on the original's inputs stands in for the sweeping methods, so that all the plans share one rounding.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.hessian import hessian_of
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.model.runner import Blocks, States
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.quantize import gptq
from mqtui.engine.quantize.quantizer import Quantizer, is_weighted
from mqtui.engine.sensitivity.fisher import rounded_input
from mqtui.events import Emit, Progress
from mqtui.plan.entries import Entry
from mqtui.plan.plan import Plan
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Quantized

_BATCH_TOKENS = 1024


@torch.no_grad()
def run_finalists(
    streamed: StreamedModel, backend: Backend, plans: Sequence[Plan], tokens: Tensor, emit: Emit
) -> list[float]:
    """Nats a token for each plan."""
    blocks, cut = Blocks(streamed), len(tokens) // 2
    rows = max(1, _BATCH_TOKENS // tokens.shape[1])
    tuning, scored = list(tokens[: cut or 1].split(rows)), list(tokens[cut:].split(rows))
    layers: dict[str, nn.Module] = {**streamed.linears()}
    embedding = streamed.model.get_input_embeddings()
    for key, target in streamed.targets.items():
        if streamed.owner(target) is embedding:
            layers[key.removesuffix(".weight")] = embedding
    blocks.load_stem()
    tuned: States = None
    states: list[States] = [None] * (len(plans) + 1)  # the original's come first
    for index, block in enumerate(blocks.modules):
        emit(Progress(label="Measuring the finalists", done=index, total=len(blocks.modules), unit="blocks"))
        inside = {*block.modules(), *([embedding] if index == 0 else [])}
        own = {name: layer for name, layer in layers.items() if layer in inside}
        entries = [{}, *(_quantized_entries(plan, own) for plan in plans)]
        watched = {name: own[name] for found in entries for name in found if own[name] is not embedding}
        swept = {name for found in entries for name in found if found[name].rounding in SWEEPING_METHODS}
        with blocks.loaded(index):
            step = blocks.step(index, tuning, tuned)
            with observing(watched, keep=swept, stop=block is blocks.head) as seen:
                if block is blocks.head:
                    step.run_until_stopped()
                else:
                    tuned = step.outputs()
            rounder = _Rounder(own, seen, backend)
            if block is blocks.head:
                kls = _divergences(blocks, rounder, entries, scored, states)
                break
            for at, found in enumerate(entries):
                with rounder.installed(found):
                    states[at] = blocks.step(index, scored, states[at]).outputs()
    streamed.release()
    return kls


def _quantized_entries(plan: Plan, layers: Mapping[str, nn.Module]) -> dict[str, Entry]:
    entries = {name: plan.entry_of[name] for name in layers if name in plan.entry_of}
    return {
        name: entry for name, entry in entries.items() if entry.action == "quantize" and not entry.transcoded
    }


class _Rounder:
    """Rounds each of a block's modules once for each way in which some plan wants it."""

    def __init__(self, layers: Mapping[str, Any], seen: Mapping[str, LayerInput], backend: Backend) -> None:
        self._layers, self._seen, self._backend = layers, seen, backend
        self._rounded: dict[tuple[str, Quantizer, str | None], Quantized] = {}

    @contextmanager
    def installed(self, entries: Mapping[str, Entry]) -> Iterator[None]:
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

    @staticmethod
    def _round(weight: Tensor, quantizer: Quantizer, entry: Entry, seen: LayerInput | None) -> Quantized:
        if seen and entry.rounding in SWEEPING_METHODS:
            modules = [(quantizer, weight, quantizer.matrix_scales(lambda: [weight]))]
            return gptq.quantize([gptq.Siblings(modules, hessian_of(seen, weight.device))])[0]
        return quantizer.encode(weight, seen.importance() if seen and is_weighted(entry) else None).quantized


def _divergences(
    blocks: Blocks,
    rounder: _Rounder,
    entries: list[dict[str, Entry]],
    batches: list[Tensor],
    states: list[States],
) -> list[float]:
    totals = [0.0] * (len(entries) - 1)
    for batch, tokens in enumerate(batches):
        lasts = [own[batch][0] for own in states if own]
        for positions in blocks.logit_chunks(tokens):
            predictions = (
                _log_probabilities(blocks, rounder, found, tokens, last, positions)
                for found, last in zip(entries, lasts, strict=True)
            )
            p = next(predictions)
            for at, q in enumerate(predictions):
                totals[at] += float(q.neg_().add_(p).mul_(p.exp()).sum())
    return [total / sum(batch.numel() for batch in batches) for total in totals]


def _log_probabilities(
    blocks: Blocks, rounder: _Rounder, entries: dict[str, Entry], tokens: Tensor, last: Any, positions: slice
) -> Tensor:
    with rounder.installed(entries), blocks.predicting(tokens, last, positions) as logits:
        return logits.log_softmax(-1, dtype=torch.float32)
