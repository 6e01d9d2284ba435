"""The calibration pass: one walk through the model serves every group of the plan."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.backward import backpropagate
from mqtui.engine.calibration.blocks import Blocks, Step, cannot_calibrate
from mqtui.engine.calibration.data import calibration_tokens
from mqtui.engine.calibration.embedding import as_input, calibrated_embedding
from mqtui.engine.calibration.encoder import Encoder, is_expert
from mqtui.engine.calibration.guides import take_guides
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.calibration.state import PassState
from mqtui.engine.calibration.static_scales import cache_scales, input_scales, observing_caches, unmeasured
from mqtui.engine.calibration.survey import Stream
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.hardware.ranks import ALONE, Ranks
from mqtui.engine.io.journal import CALIBRATION
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.loader import attention_module
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.quantize import awq
from mqtui.engine.quantize.guided import Guide
from mqtui.engine.quantize.quantizer import Quantizer, is_weighted, naming_non_finite
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.plan.memory import Footprint
from mqtui.plan.plan import Plan
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui.text import counted, names_text

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def calibrate(
    plan: Plan,
    reader: Reader,
    output: Output,
    work_folder: Path,
    emit: Emit,
    *,
    trust_remote_code: bool = False,
    ranks: Ranks = ALONE,
) -> None:
    """Write the calibrated modules, static scales and AWQ-folded tensors, committing block by block.

    Each of the `ranks` runs its share of the text. Only rank 0's `output` learns what is done.
    """
    if CALIBRATION in output.done:
        return
    sink = Sink(output, ranks)
    calibration = _Pass(plan, reader, sink, trust_remote_code)
    total = calibration.step_count
    start = next((index for index in range(total) if _key(index) not in output.done), total)
    if ranks.count > 1:
        work_folder = work_folder.with_name(f"{work_folder.name}-rank-{ranks.rank}-of-{ranks.count}")
    state = PassState.load(_state_path(work_folder, start)) if start else None
    if not all(ranks.gather(state is not None)) or state is None:
        if start:
            cause = "The calibration's saved state is damaged, or is for another number of ranks"
            emit(Note(message=f"{cause}, so it starts again from the first block.", severity="warning"))
        settings, folder = plan.preset.calibration, plan.preset.folder
        tokens = calibration_tokens(
            plan.checkpoint,
            reader,
            reader.device,
            settings,
            folder=folder,
            emit=emit,
            trust_remote_code=trust_remote_code,
            ranks=ranks,
        )
        # With more ranks than rows, some rows count twice.
        own = ranks.share(tokens[torch.arange(max(len(tokens), ranks.count)) % len(tokens)])
        start, state = 0, PassState.start(own, Footprint.of(plan.checkpoint), reader.device)

    token_count = sum(ranks.gather(sum(batch.numel() for batch in state.batches)))
    spread = f", over {ranks.count} ranks" if ranks.count > 1 else ""
    emit(Stage(message=f"Calibrating on {counted(token_count, 'token')}{spread}"))
    calibration.blocks.load_stem()
    calibration.take_gradients(state, start, work_folder / "guides", emit)
    for index in range(start, total):
        emit(Progress(label="Calibrating", done=index, total=total, unit="blocks"))
        state = calibration.run_step(index, state, emit)
        # The state is durable before the journal points at it, and the one before outlives that.
        state.save(_state_path(work_folder, index + 1))
        sink.commit(_key(index))
        _state_path(work_folder, index).unlink(missing_ok=True)
    emit(Progress(label="Calibrating", done=total, total=total, unit="blocks"))
    _report(state, calibration.unreached, emit)
    sink.commit(CALIBRATION)
    _state_path(work_folder, total).unlink(missing_ok=True)


class _Pass:
    def __init__(self, plan: Plan, reader: Reader, sink: Sink, trust_remote_code: bool) -> None:
        self._plan, self._reader, self._sink, self._ranks = plan, reader, sink, sink.ranks
        self._streamed = StreamedModel(
            plan.checkpoint, reader, reader.device, trust_remote_code, to_generate=False
        )
        self.blocks = Blocks(self._streamed)
        entries = plan.entry_of
        linears = {name: linear for name, linear in self._streamed.linears().items() if name in entries}
        self._linears = [self._within(index, linears) for index in range(len(self.blocks.modules))]
        attention = {name: attention_module(self._streamed, name) for name in plan.cached_attention}
        self._attention = [self._within(index, attention) for index in range(len(self.blocks.modules))]

        if any(getattr(module, "is_kv_shared_layer", False) for module in attention.values()):
            reason = "has layers that read other layers' keys and values"
            raise cannot_calibrate(
                plan.checkpoint, f"{reason}, where kv_cache needs a scale", "Remove kv_cache."
            )
        self._embedding = calibrated_embedding(plan, self._streamed) if self.blocks.head else {}
        self._embedding_inputs: dict[str, LayerInput] = {}
        reached = set[str]().union(*self._linears, *self._attention, self._embedding)
        for name in (*(name for name, entry in entries.items() if entry.measured_scale), *attention):
            if name not in reached:
                raise unmeasured(name)
        # The plan has already warned of the vision and MTP modules.
        self.unreached = [
            name
            for name, entry in entries.items()
            if entry.needs_calibration and name not in reached
            if not entry.module.place.mtp and entry.module.role != "vision"
        ]
        steps = list(enumerate(self._linears))
        busy = [index for index, step in steps if any(entries[name].needs_calibration for name in step)]
        busy += [index for index, step in enumerate(self._attention) if step]
        self.step_count = max(busy, default=0 if self._embedding else -1) + 1
        self._last_gptq = max((index for index, step in steps if self._by_gptq(step)), default=-1)
        # Experts get other tokens once the model is quantized, and the head's gradient is known already.
        self._guided = {
            name: linear
            for step in self._linears[:-1]
            for name, linear in step.items()
            if entries[name].rounding == "guided" and not is_expert(plan, name)
        }
        self._guides: dict[str, Guide] = {}
        if self._guided and self.blocks.head is None:
            reason = "predicts no tokens whose gradient could guide the rounding"
            raise cannot_calibrate(plan.checkpoint, reason, 'Use method = "gptq".')

    def take_gradients(self, state: PassState, start: int, path: Path, emit: Emit) -> None:
        ranks, wanted = self._ranks, self._embedding if start == 0 else {}
        # A backward pass keeps a block's activations, so it takes smaller batches.
        batches, seed = state.halved().batches, self._plan.preset.calibration.seed + ranks.rank
        at_input: list[Tensor] = []
        if self._guided:
            own, at_input = take_guides(self.blocks, self._guided, batches, seed, path, emit)
            reached = ranks.gather(set(own))
            self._guides = {name: own[name] for name in own if all(name in names for names in reached)}
            for guide in self._guides.values():
                guide.products = ranks.sum(guide.products.float()).bfloat16()
        for name in wanted:
            at_input = at_input or backpropagate(self.blocks, batches, {}, seed, emit)
            self._embedding_inputs[name] = as_input(name, at_input, ranks, self._reader.device)

    def _within(self, index: int, modules: Mapping[str, M | None]) -> dict[str, M]:
        inside = set(self.blocks.modules[index].modules())
        return {name: module for name, module in modules.items() if module is not None and module in inside}

    def _by_gptq(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._plan.entry_of[name].rounding in SWEEPING_METHODS]

    def run_step(self, index: int, before: PassState, emit: Emit) -> PassState:
        """Calibrate one block, or the head, in smaller batches if memory runs out."""
        while True:
            # A rank cannot start again alone: the others wait for it in the middle of the block.
            with Attempt(last=before.batch_rows == 1 or self._ranks.count > 1):
                state = replace(before)
                self._advance(index, state)
                return state
            self._sink.abandon()
            release_memory(self._reader.device)
            before = before.halved()
            emit(Note(message=f"Memory ran out, so calibration goes on in batches of {before.batch_rows}."))

    def _advance(self, index: int, state: PassState) -> None:
        plan, linears = self._plan, self._linears[index]
        with self.blocks.loaded(index):
            for name, linear in linears.items():
                with naming_non_finite(plan.checkpoint.selectable[name]):
                    self._reader.backend.amax(linear.weight)
            step = self.blocks.step(index, state.batches, state.original)
            rescaled = self._smooth(step, linears, state)
            streams = self._streams(step, linears)
            seen = self._measure(index, step, state, streams)
            state.idle += tuple(
                name for name in linears if plan.entry_of[name].needs_calibration and name not in seen
            )

            encoder = Encoder(
                plan, self._reader, self._sink, linears, rescaled, self._guides, index <= self._last_gptq
            )
            by_gptq = {name for name in self._by_gptq(linears) if name in seen}
            calibrated = {name for name in linears if plan.entry_of[name].is_calibrated}
            for name in linears:
                if name not in by_gptq and (name in calibrated or name in rescaled):
                    weighted = is_weighted(plan.entry_of[name]) and name in seen
                    encoder.search(name, seen[name].importance() if weighted else None)
            first_step = step
            if embeds := index == 0 and bool(self._embedding):
                step = self._embed(state)
            if index > self._last_gptq or not (calibrated or rescaled or state.quantized or embeds):
                return
            if state.quantized:
                step = self.blocks.step(index, state.batches, state.quantized)
            if by_gptq:
                step.endings = first_step.endings
                encoder.gptq(by_gptq, seen, step, streams)
            state.quantized = step.outputs() if index < self._last_gptq else None

    def _embed(self, state: PassState) -> Step:
        """Quantize the embedding. Returns the first step as it then runs, so that GPTQ can make up for it."""
        ((name, embedding),) = self._embedding.items()
        original = embedding.weight  # a tied head still needs it
        encoder = Encoder(self._plan, self._reader, self._sink, self._embedding, (), {}, self._last_gptq >= 0)
        try:
            with naming_non_finite(self._plan.checkpoint.selectable[name]):
                encoder.alone(name, self._embedding_inputs[name])
            return self.blocks.step(0, state.batches, None)
        finally:
            embedding.weight = original

    def _streams(self, step: Step, linears: Mapping[str, nn.Linear]) -> dict[str, Stream]:
        """Of the sweeping layers that, as every rank sees it, add their output to the residual stream."""
        plain = [name for name in self._by_gptq(linears) if type(linears[name]) is nn.Linear]
        endings = {name: step.endings.get(linears[name]) for name in plain}
        own = {name: ending.stream for name, ending in endings.items() if ending and ending.stream}
        return {name: own[name] for name in set(own).intersection(*self._ranks.gather(set(own)))}

    def _measure(
        self, index: int, step: Step, state: PassState, streams: Mapping[str, Stream]
    ) -> dict[str, LayerInput]:
        """Run the step unquantized, and write the static scales that follow from that."""
        plan, linears, attention = self._plan, self._linears[index], self._attention[index]
        watched = {name: linear for name, linear in linears.items() if plan.entry_of[name].needs_calibration}
        keep = {name for name in self._by_gptq(linears) if not is_expert(plan, name)}
        is_head = step.module is self.blocks.head
        # Where a layer narrows its input to the model's width, its outputs give the drift in fewer products.
        width = getattr(self._streamed.model.config.get_text_config(), "hidden_size", None)
        plain = {name: linears[name] for name in keep if type(linears[name]) is nn.Linear}
        narrowing = {name for name, layer in plain.items() if layer.in_features > layer.out_features == width}
        by_output = narrowing | streams.keys()
        with (
            observing(
                watched, keep - by_output, is_head, keep_outputs=by_output, streams=streams, ranks=self._ranks
            ) as seen,
            observing_caches(attention, self._streamed.model.config) as cached,
        ):
            if is_head:
                step.run_until_stopped()
            else:
                state.original = step.outputs()
        for part in self._ranks.gather(dict(cached)):
            cached.update({name: max(amax, cached.get(name, 0.0)) for name, amax in part.items()})
        static = [name for name in watched if plan.entry_of[name].measured_scale]
        for name, scale in (
            *input_scales(plan, self._reader, static, seen),
            *cache_scales(plan, attention, cached),
        ):
            self._sink.write_tensor(name, scale)
        return seen

    def _smooth(self, step: Step, linears: Mapping[str, nn.Linear], state: PassState) -> set[str]:
        """Fold AWQ's scales. Returns the quantized modules that can no longer come from the source."""
        plan, streamed = self._plan, self._streamed
        planned = [
            pair for pair in plan.smoothing.pairs if any(module.name in linears for module in pair.consumers)
        ]
        if not planned or not step.calls:
            return set()
        passed = self._ranks.by_leader(lambda: [*map(planned.index, awq.foldable(planned, streamed, step))])
        pairs = [planned[index] for index in passed]
        state.unsmoothed += tuple(pair.producer.name for pair in planned if pair not in pairs)
        quantized = {name for name in linears if plan.entry_of[name].action == "quantize"}
        watched = {
            module.name: linears[module.name]
            for pair in pairs
            for module in pair.consumers
            if module.name in quantized
        }
        with observing(watched, keep=watched, ranks=self._ranks) as seen:
            step.run_until_stopped()
        pairs = [pair for pair in pairs if any(module.name in seen for module in pair.consumers)]
        quantizers = {name: Quantizer.planned(plan.entry_of[name], self._reader.backend) for name in watched}
        for pair in pairs:
            scales = self._ranks.gather(awq.search(pair, streamed, seen, quantizers).cpu())[0]
            awq.fold(pair, scales.to(streamed.device), streamed)
        for tensor in dict.fromkeys(tensor for pair in pairs for tensor in pair.tensors):
            if tensor.removesuffix(".weight") not in quantized:
                self._sink.write_tensor(tensor, streamed.parameter(tensor))
        members = [module for pair in pairs for module in pair.members]
        # NVFP4's global scale follows from a whole fused set, so its other parts are encoded here too.
        members += [other for module in members for other in plan.checkpoint.fused_set(module)]
        return {module.name for module in members} & quantized


def _key(index: int) -> str:
    return f"{CALIBRATION} step {index}"


def _state_path(folder: Path, index: int) -> Path:
    return folder / f"before-step-{index}.pt"


def _report(state: PassState, unreached: list[str], emit: Emit) -> None:
    findings = (
        (
            state.idle,
            "No calibration token reached {}. They use the mse method, and their layer's activation scales. "
            "More samples, or more varied text, would reach them.",
        ),
        (unreached, "Calibration cannot observe {} as linear layers, so they use the mse method."),
        (
            state.unsmoothed,
            "AWQ left {} as they are, because rescaling them would change this model's output. "
            "The modules that they feed were rounded without it.",
        ),
    )
    for names, message in findings:
        if names:
            emit(Note(message=message.format(names_text(names)), severity="warning"))
