"""The calibration pass: one walk through the model serves every group of the plan."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from mqtui.engine.calibration.data import affordable, load_tokens
from mqtui.engine.calibration.embedding import as_input, calibrated_embedding
from mqtui.engine.calibration.encoder import Encoder, is_expert, require_finite_weights
from mqtui.engine.calibration.guides import Guides
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.calibration.state import PassState
from mqtui.engine.calibration.static_scales import cache_scales, input_scales, observing_caches, unmeasured
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.io.journal import CALIBRATION, ON_BUILTIN_TEXT
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.blocks import text_batches, token_count
from mqtui.engine.model.runner import Runner, cannot_calibrate
from mqtui.engine.model.step import Step
from mqtui.engine.model.storage import choose_storage
from mqtui.engine.model.trace import Residual
from mqtui.engine.quantize import awq
from mqtui.engine.quantize.quantizer import Quantizer, is_weighted
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.plan.memory import Footprint
from mqtui.plan.plan import Plan
from mqtui.plan.workload import gradient_rows, saving_interval
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui.text import counted, names_text

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def calibrate(plan: Plan, reader: Reader, output: Output, work_folder: Path, context: RunContext) -> None:
    """Write the calibrated modules, static scales and AWQ-folded tensors, committing block by block.

    Each of the `ranks` runs its share of the text. Only rank 0's `output` learns what is done.
    """
    if CALIBRATION in output.done:
        return
    emit, ranks = context.emit, context.ranks
    if ranks.count > 1:
        work_folder = work_folder.with_name(f"{work_folder.name}-rank-{ranks.rank}-of-{ranks.count}")
    sink = Sink(output, ranks)
    with closing(_Pass(plan, reader, sink, work_folder, context)) as calibration:
        total = calibration.step_count
        finished = next((index for index in range(total) if _key(index) not in output.done), total)
        start = max(
            (index for index in range(finished + 1) if _state_path(work_folder, index).exists()), default=0
        )
        state = PassState.load(_state_path(work_folder, start))
        if set(ranks.gather(state and start)) != {start} or state is None:
            if finished:
                cause = "The calibration's saved state is damaged, or is for another number of ranks"
                emit(Note(message=f"{cause}, so it starts again from the first block.", severity="warning"))
            shutil.rmtree(work_folder, ignore_errors=True)
            start, state = 0, _first_state(plan, reader, sink, output, context)
            state.save(_state_path(work_folder, 0))

        token_counts = ranks.gather(token_count(state.batches))
        spread = f", over {ranks.count} ranks" if ranks.count > 1 else ""
        emit(Stage(message=f"Calibrating on {counted(sum(token_counts), 'token')}{spread}"))
        interval = saving_interval(
            total, sum(token_counts) * calibration.runner.token_bytes, plan.tensor_bytes
        )
        state, saved = calibration.prepare(state, start), start
        for index in range(start, total):
            emit(Progress(label="Calibrating", done=index, total=total, unit="blocks"))
            state = calibration.run_step(index, state)
            # The state is durable before the journal points at it, and the one before outlives that.
            if saves := (index + 1) % interval == 0 and index + 1 < total:
                state.save(_state_path(work_folder, index + 1))
            sink.commit(_key(index))
            if saves:
                _state_path(work_folder, saved).unlink()
                saved = index + 1
        emit(Progress(label="Calibrating", done=total, total=total, unit="blocks"))
        _report(state, calibration.unreached, emit)
    sink.commit(CALIBRATION)
    shutil.rmtree(work_folder, ignore_errors=True)
    del state
    release_memory(reader.device)


def _first_state(plan: Plan, reader: Reader, sink: Sink, output: Output, context: RunContext) -> PassState:
    checkpoint, settings, ranks = plan.checkpoint, plan.preset.calibration, sink.ranks
    if ON_BUILTIN_TEXT in output.done:
        settings = settings.on_builtin_text()
    settings = affordable(checkpoint, settings, context)
    if settings.is_builtin:
        sink.commit(ON_BUILTIN_TEXT)
    tokens = load_tokens(reader, settings, context, plan.preset.folder)
    # With more ranks than rows, some rows count twice.
    own = ranks.share(tokens[torch.arange(max(len(tokens), ranks.count)) % len(tokens)])
    return PassState.start(own, Footprint.of(checkpoint), reader.device)


class _Pass:
    def __init__(self, plan: Plan, reader: Reader, sink: Sink, folder: Path, context: RunContext) -> None:
        self._folder, self._context = folder, context
        self._plan, self._reader, self._sink, self._ranks = plan, reader, sink, sink.ranks
        self.runner = Runner.for_steps(reader, context.trust_remote_code, to_generate=False)
        self._streamed = self.runner.weights
        entries = plan.entry_of
        linears = {name: linear for name, linear in self._streamed.linears().items() if name in entries}
        self._linears = [self._within(index, linears) for index in range(len(self.runner.text_path))]
        attention = {name: self._streamed.attention(name) for name in plan.cached_attention}
        self._attention = [self._within(index, attention) for index in range(len(self.runner.text_path))]

        if any(getattr(module, "is_kv_shared_layer", False) for module in attention.values()):
            reason = "has layers that read other layers' keys and values"
            raise cannot_calibrate(
                plan.checkpoint, f"{reason}, where kv_cache needs a scale", "Remove kv_cache."
            )
        self._embedding = calibrated_embedding(plan, self._streamed) if self.runner.head else {}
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
        guided = [
            {
                name: linear
                for name, linear in step.items()
                if entries[name].rounding == "guided" and not is_expert(plan, name)
            }
            for step in self._linears[:-1]
        ]
        self._guides = Guides([*guided, {}], folder, self._ranks)
        if any(guided) and self.runner.head is None:
            reason = "predicts no tokens whose gradient could guide the rounding"
            raise cannot_calibrate(plan.checkpoint, reason, 'Use method = "gptq".')

    def close(self) -> None:
        self.runner.release()

    def prepare(self, state: PassState, start: int) -> PassState:
        """Make ready for the steps from `start` on. That includes the backward pass, if they need one."""
        ranks, runner = self._ranks, self.runner
        runner.storage = choose_storage(
            self._plan.checkpoint, token_count(state.batches), self._folder, self._context
        )
        runner.load_stem()
        embeddings = self._embedding if start == 0 else {}
        if not (embeddings or self._guides.are_missing(range(start, self.step_count))):
            return state
        seed = self._plan.preset.calibration.seed + ranks.rank
        tokens = torch.cat([batch["input_ids"] for batch in state.batches])
        tokens = tokens[: gradient_rows(len(tokens), tokens.shape[1], ranks.count)]
        while True:
            with Attempt(last=state.batch_rows == 1):
                at_input = self._guides.take(
                    runner, text_batches(tokens, state.batch_rows), seed, self._context.emit
                )
                break
            state = self._halved(state)
        for name in embeddings:
            self._embedding_inputs[name] = as_input(name, at_input, ranks, runner.device, runner.storage)
        return state

    def _halved(self, state: PassState) -> PassState:
        release_memory(self._reader.device)
        state = state.halved()
        message = f"Memory ran out, so calibration goes on in batches of {state.batch_rows}."
        self._context.emit(Note(message=message))
        return state

    def _within(self, index: int, modules: Mapping[str, M | None]) -> dict[str, M]:
        inside = set(self.runner.text_path[index].modules())
        return {name: module for name, module in modules.items() if module is not None and module in inside}

    def _by_gptq(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._plan.entry_of[name].rounding in SWEEPING_METHODS]

    def run_step(self, index: int, before: PassState) -> PassState:
        """Calibrate one block, or the head, in smaller batches if memory runs out."""
        while True:
            # A rank cannot start again alone: the others wait for it in the middle of the block.
            with Attempt(last=before.batch_rows == 1 or self._ranks.count > 1):
                state = replace(before)
                self._advance(index, state)
                return state
            self._sink.abandon()
            before = self._halved(before)

    def _advance(self, index: int, state: PassState) -> None:
        plan, linears = self._plan, self._linears[index]
        with self.runner.loaded(index), ExitStack() as stack:
            require_finite_weights(plan.checkpoint, linears)
            step = self.runner.step(index, state.batches, state.original)
            rescaled = self._smooth(step, linears, state)
            streams = self._streams(step, linears)
            seen = self._measure(index, step, state, streams)
            state.idle += tuple(
                name for name in linears if plan.entry_of[name].needs_calibration and name not in seen
            )

            guides, installs = self._guides.of_block(index), index <= self._last_gptq
            encoder = Encoder(plan, self._reader, self._sink, linears, rescaled, guides, installs)
            by_gptq = {name for name in self._by_gptq(linears) if name in seen}
            calibrated = {name for name in linears if plan.entry_of[name].is_calibrated}
            encoder.search(
                {
                    name: seen[name].importance()
                    if is_weighted(plan.entry_of[name]) and name in seen
                    else None
                    for name in linears
                    if name not in by_gptq and (name in calibrated or name in rescaled)
                }
            )
            if embeds := index == 0 and bool(self._embedding):
                stack.enter_context(self._embedding_quantized())
            if index > self._last_gptq or not (calibrated or rescaled or state.quantized or embeds):
                return
            if state.quantized:
                first_step, step = step, self.runner.step(index, state.batches, state.quantized)
                step.output_projections = first_step.output_projections if by_gptq else {}
            if by_gptq:
                encoder.gptq(by_gptq, seen, step, streams)
            state.quantized = step.outputs() if index < self._last_gptq else None

    @contextmanager
    def _embedding_quantized(self) -> Iterator[None]:
        """Meanwhile the first block runs on the quantized embedding, so that GPTQ can make up for it."""
        ((name, embedding),) = self._embedding.items()
        original = embedding.weight  # a tied head still needs it
        require_finite_weights(self._plan.checkpoint, self._embedding)
        encoder = Encoder(self._plan, self._reader, self._sink, self._embedding, (), {}, self._last_gptq >= 0)
        try:
            encoder.alone(name, self._embedding_inputs[name])
            yield
        finally:
            embedding.weight = original
        self._embedding_inputs.clear()

    def _streams(self, step: Step, linears: Mapping[str, nn.Linear]) -> dict[str, Residual]:
        """Of the sweeping layers that, as every rank sees it, add their output to the residual stream."""
        plain = [name for name in self._by_gptq(linears) if type(linears[name]) is nn.Linear]
        found = {name: step.output_projections.get(linears[name]) for name in plain}
        own = {name: layer.residual for name, layer in found.items() if layer and layer.residual}
        return {name: own[name] for name in set(own).intersection(*self._ranks.gather(set(own)))}

    def _measure(
        self, index: int, step: Step, state: PassState, streams: Mapping[str, Residual]
    ) -> dict[str, LayerInput]:
        """Run the step unquantized, and write the static scales that follow from that."""
        plan, linears, attention = self._plan, self._linears[index], self._attention[index]
        watched = {name: linear for name, linear in linears.items() if plan.entry_of[name].needs_calibration}
        keep = {name for name in self._by_gptq(linears) if not is_expert(plan, name)}
        is_head = step.module is self.runner.head
        # Where a layer narrows its input to the model's width, its outputs give the drift in fewer products.
        width = getattr(self._streamed.model.config.get_text_config(), "hidden_size", None)
        plain = {name: linears[name] for name in keep if type(linears[name]) is nn.Linear}
        narrowing = {name for name, layer in plain.items() if layer.in_features > layer.out_features == width}
        by_output = narrowing | streams.keys()
        with (
            observing(
                watched,
                keep - by_output,
                is_head,
                keep_outputs=by_output,
                streams=streams,
                storage=step.storage,
                ranks=self._ranks,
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
        if not planned or not step.call(0):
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
        with observing(watched, keep=watched, storage=step.storage, ranks=self._ranks) as seen:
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
