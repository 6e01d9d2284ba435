"""Calibrate a model one block at a time: transform it, measure its inputs, and quantize it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

from torch import nn

from mqtui.engine.calibration.block_quantizer import BlockQuantizer, is_expert, require_finite_weights
from mqtui.engine.calibration.embedding import HeadInputs, as_input, calibrated_embedding
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.calibration.output_hessians import OutputHessians
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.calibration.state import PassState
from mqtui.engine.calibration.static_scales import cache_scales, input_scales, observing_caches, unmeasured
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.model.blocks import first_rows, token_count
from mqtui.engine.model.runner import Runner, cannot_calibrate
from mqtui.engine.model.step import Step
from mqtui.engine.model.storage import choose_storage
from mqtui.engine.model.tower import TowerRunner
from mqtui.engine.model.trace import Residual
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.transforms.block import LoadedBlock, Work
from mqtui.events import Note
from mqtui.plan.plan import Plan
from mqtui.plan.workload import gradient_rows
from mqtui.preset.methods import TRANSFORMS, Needs

M = TypeVar("M", bound=nn.Module)


class Calibrator:
    def __init__(self, plan: Plan, runner: Runner, sink: Sink, folder: Path, context: RunContext) -> None:
        """It takes the modules of the runner's part of the model: the vision tower, or all the rest."""
        self._folder, self._context, self.runner, self._streamed = folder, context, runner, runner.weights
        self._plan, self._reader, self._sink, self._ranks = plan, runner.weights.reader, sink, sink.ranks
        is_tower = isinstance(runner, TowerRunner)
        entries = {
            name: own for name, own in plan.entry_of.items() if (own.module.role == "vision") == is_tower
        }
        linears = {name: linear for name, linear in self._streamed.linears().items() if name in entries}
        self._linears = [self._within(index, linears) for index in range(len(self.runner.text_path))]
        attention = {name: self._streamed.attention(name) for name in plan.cached_attention if not is_tower}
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
        # The plan has already warned of the MTP modules.
        self.unreached = [
            name
            for name, entry in entries.items()
            if entry.needs_calibration and name not in reached
            if not entry.module.place.mtp
        ]
        steps = list(enumerate(self._linears))
        busy = [index for index, step in steps if any(entries[name].needs_calibration for name in step)]
        busy += [index for index, step in enumerate(self._attention) if step]
        self.step_count = max(busy, default=0 if self._embedding else -1) + 1
        # Up to this block, the quantized model is run too, since a Hessian is taken on its inputs.
        self._last_solved = max(
            (index for index, step in steps if self._needing(Needs.HESSIAN, step)), default=-1
        )
        in_blocks = [self._needing(Needs.GRADIENTS, step) for step in self._linears[:-1]]
        self._output_hessians = OutputHessians([*in_blocks, {}], folder, self._ranks)
        if any(in_blocks) and self.runner.head is None:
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
        if not (embeddings or self._output_hessians.are_missing(range(start, self.step_count))):
            return state
        seed = self._plan.preset.calibration.seed + ranks.rank
        rows = sum(len(batch["input_ids"]) for batch in state.batches)
        rows = gradient_rows(rows, token_count(state.batches) // rows, ranks.count)
        is_shared = embeddings and self._plan.tied_pair
        heads = [runner.head] if is_shared and isinstance(runner.head, nn.Linear) else []
        while True:
            batches, head = first_rows(state.batches, rows), HeadInputs(runner)
            with Attempt(last=state.batch_rows == 1):
                at_input = self._output_hessians.measure(
                    runner, batches, seed, self._context.emit, dict.fromkeys(heads, head.observe)
                )
                break
            state = self._halved(state)
        for name in embeddings:
            self._embedding_inputs[name] = as_input(name, at_input, head, batches[0], runner, ranks)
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

    def _needing(self, need: Needs, linears: Mapping[str, nn.Linear]) -> dict[str, nn.Linear]:
        return {name: linear for name, linear in linears.items() if need in self._plan.entry_of[name].needs}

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
            transformed = self._transform(step, linears, state)
            residuals = self._residuals(step, linears)
            seen = self._measure(index, step, state, residuals)
            state.idle += tuple(
                name for name in linears if plan.entry_of[name].needs_calibration and name not in seen
            )

            hessians, installs = self._output_hessians.of_block(index), index <= self._last_solved
            quantizer = BlockQuantizer(
                plan, self._reader, self._sink, linears, transformed, hessians, installs
            )
            solved = self._needing(Needs.HESSIAN, linears).keys() & seen.keys()
            weighted = self._needing(Needs.IMPORTANCE, linears).keys() & seen.keys()
            changed = [name for name in linears if plan.entry_of[name].is_calibrated or name in transformed]
            quantizer.round_to_nearest(
                {
                    name: seen[name].importance() if name in weighted else None
                    for name in changed
                    if name not in solved
                }
            )
            if embeds := index == 0 and bool(self._embedding):
                stack.enter_context(self._embedding_quantized())
            if not installs or not (changed or state.quantized or embeds):
                return
            if state.quantized:
                first_step, step = step, self.runner.step(index, state.batches, state.quantized)
                step.output_projections = first_step.output_projections if solved else {}
            quantizer.sequentially(solved, seen, step, residuals)
            state.quantized = step.outputs() if index < self._last_solved else None

    @contextmanager
    def _embedding_quantized(self) -> Iterator[None]:
        """Meanwhile the first block runs on the quantized embedding, so that GPTQ can make up for it."""
        ((name, embedding),) = self._embedding.items()
        original = embedding.weight  # a tied head still needs it
        require_finite_weights(self._plan.checkpoint, self._embedding)
        quantizer = BlockQuantizer(
            self._plan, self._reader, self._sink, self._embedding, (), {}, self._last_solved >= 0
        )
        try:
            quantizer.alone(name, self._embedding_inputs[name])
            yield
        finally:
            embedding.weight = original
        self._embedding_inputs.clear()

    def _residuals(self, step: Step, linears: Mapping[str, nn.Linear]) -> dict[str, Residual]:
        """For each layer to solve whose output is added to the residual stream, if every rank finds that."""
        plain = [name for name in self._needing(Needs.HESSIAN, linears) if type(linears[name]) is nn.Linear]
        found = {name: step.output_projections.get(linears[name]) for name in plain}
        own = {name: layer.residual for name, layer in found.items() if layer and layer.residual}
        return {name: own[name] for name in set(own).intersection(*self._ranks.gather(set(own)))}

    def _measure(
        self, index: int, step: Step, state: PassState, residuals: Mapping[str, Residual]
    ) -> dict[str, LayerInput]:
        """Run the step unquantized, and write the static scales that follow from that."""
        plan, linears, attention = self._plan, self._linears[index], self._attention[index]
        watched = {name: linear for name, linear in linears.items() if plan.entry_of[name].needs_calibration}
        keep = {name for name in self._needing(Needs.HESSIAN, linears) if not is_expert(plan, name)}
        is_head = step.module is self.runner.head
        # A layer that adds to the residual stream takes its cross term from its outputs. So does one that
        # narrows its input to the model's width, since that takes fewer
        # products.
        width = getattr(self._streamed.model.config.get_text_config(), "hidden_size", None)
        plain = {name: linears[name] for name in keep if type(linears[name]) is nn.Linear}
        narrowing = {name for name, layer in plain.items() if layer.in_features > layer.out_features == width}
        by_output = narrowing | residuals.keys()
        with (
            observing(
                watched,
                keep - by_output,
                is_head,
                keep_outputs=by_output,
                residuals=residuals,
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

    def _transform(self, step: Step, linears: Mapping[str, nn.Linear], state: PassState) -> set[str]:
        """Apply the plan's transforms. Returns the quantized modules whose weights they have changed."""
        plan, tensors = self._plan, []
        quantized = {name: entry for name in linears if (entry := plan.entry_of[name]).action == "quantize"}
        for transform, planned in plan.transforms.items():
            work: Work = resolve_name(TRANSFORMS[transform].work)
            quantizers = {
                name: Quantizer.planned(entry, self._reader.backend) for name, entry in quantized.items()
            }
            done = work(planned, LoadedBlock(self._streamed, step, linears, quantizers, self._ranks))
            state.untransformed += tuple((transform, name) for name in done.skipped)
            tensors += done.tensors
        transformed = set[str]()
        for tensor in dict.fromkeys(tensors):
            if (name := tensor.removesuffix(".weight")) not in quantized:
                self._sink.write_tensor(tensor, self._streamed.parameter(tensor))
            # NVFP4's global scale follows from a whole fused set, so its other parts are encoded here too.
            if module := plan.checkpoint.selectable.get(name):
                transformed |= {name, *(sibling.name for sibling in plan.checkpoint.fused_set(module))}
        return transformed & quantized.keys()
