"""Calibration: one pass through a vision tower and one through the text's blocks serve the whole plan."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.tasks import takes_images
from mqtui.engine.calibration.calibrator import Calibrator
from mqtui.engine.calibration.data import affordable, encoded_images, load_samples, tower_rows
from mqtui.engine.calibration.rows import Samples
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.calibration.state import PassState
from mqtui.engine.calibration.static_scales import unmeasured
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import release_memory
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.io.journal import CALIBRATION, ON_BUILTIN_TEXT, TOWER_ON
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.blocks import token_count
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.tower import TowerRunner
from mqtui.engine.steps import CALIBRATING
from mqtui.errors import MqtuiError
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.plan.entries import ModulePlan
from mqtui.plan.memory import Footprint
from mqtui.plan.plan import Plan
from mqtui.plan.workload import saving_interval
from mqtui.text import counted, names_text

_LEAST_TOWER_INTERVAL = 8  # blocks; its state holds the pixels too


@torch.no_grad()
def calibrate(plan: Plan, reader: Reader, output: Output, work_folder: Path, context: RunContext) -> None:
    """Write the calibrated modules, static scales and transformed tensors, committing block by block.

    Each of the `ranks` runs its share of the text. Only rank 0's `output` learns what is done.
    """
    if CALIBRATION in output.done:
        return
    ranks = context.ranks
    if ranks.count > 1:
        work_folder = work_folder.with_name(f"{work_folder.name}-rank-{ranks.rank}-of-{ranks.count}")
    passes = _Passes(plan, reader, output, work_folder, context)
    tower = [entry for entry in plan.entries if entry.needs_calibration and entry.module.role == "vision"]
    if tower and output.done.keys().isdisjoint(TOWER_ON.values()):
        passes.sink.commit(TOWER_ON[passes.through_tower(tower)])
        release_memory(reader.device)
    passes.through_text()
    passes.sink.commit(CALIBRATION)
    shutil.rmtree(work_folder, ignore_errors=True)
    release_memory(reader.device)


class _Passes:
    """The vision tower and the text each have one. The text's gets images from the original tower."""

    def __init__(self, plan: Plan, reader: Reader, output: Output, folder: Path, context: RunContext) -> None:
        self._plan, self._reader, self._done, self._folder = plan, reader, output.done, folder
        self._context, self._settings, self.sink = (
            context,
            plan.preset.calibration,
            Sink(output, context.ranks),
        )

    @cached_property
    def _samples(self) -> Samples:
        settings = self._settings.on_builtin_text() if ON_BUILTIN_TEXT in self._done else self._settings
        settings = affordable(self._plan.checkpoint, settings, self._context)
        if settings.is_builtin:
            self.sink.commit(ON_BUILTIN_TEXT)
        return load_samples(self._reader, settings, self._context, self._plan.preset.folder)

    def through_tower(self, entries: list[ModulePlan]) -> str:
        """Returns the kind of images that it got."""
        reader, settings, context = self._reader, self._settings, self._context
        has_data = settings.names_data
        given = self._samples.images if has_data else []
        if not given and (static := next((entry for entry in entries if entry.measured_scale), None)):
            raise unmeasured(static.module.name)
        if not (given or takes_images(reader.checkpoint)):  # the plan has said so
            return "no"
        try:
            rows = tower_rows(reader, given, settings, context)
            runner = TowerRunner.for_steps(reader, context.trust_remote_code)
            with runner:
                next(runner.encoded(rows))
        except MqtuiError as error:
            if given:
                raise
            message = f"The vision tower is rounded by the mse method. {error.problems[0].cause}"
            context.emit(Note(message=message, severity="warning"))
            return "no"
        if has_data and not given:
            message = (
                "The vision tower is calibrated on pictures that mqtui draws, since the data has no images."
            )
            context.emit(Note(message=message))
        own = [rows[at] for at in _share(len(rows), context.ranks).tolist()]
        self._walk(runner, "tower step", self._folder / "tower", lambda: PassState(own))
        return "given" if given else "drawn"

    def through_text(self) -> None:
        reader, context = self._reader, self._context

        def first_state() -> PassState:
            tokens, images = self._samples
            own = _share(len(tokens) + len(images), context.ranks)
            shown = [images[at - len(tokens)] for at in own.tolist() if at >= len(tokens)]
            shown = encoded_images(reader, shown, context)
            del self._samples  # pixels take much memory
            return PassState.start(
                tokens[own[own < len(tokens)]], shown, Footprint.of(reader.checkpoint), reader.device
            )

        runner = Runner.for_steps(reader, context.trust_remote_code, to_generate=False)
        self._walk(runner, "step", self._folder, first_state)

    def _walk(self, runner: Runner, name: str, folder: Path, first_state: Callable[[], PassState]) -> None:
        """Go through the runner's steps, from the last that was saved."""
        emit, ranks, is_tower = self._context.emit, self._context.ranks, isinstance(runner, TowerRunner)
        with closing(Calibrator(self._plan, runner, self.sink, folder, self._context)) as calibration:
            total = calibration.step_count
            keys = [f"{CALIBRATION} {name} {index}" for index in range(total)]
            finished = next((index for index in range(total) if keys[index] not in self._done), total)
            start = max((at for at in range(finished + 1) if _state_path(folder, at).exists()), default=0)
            state = PassState.load(_state_path(folder, start))
            if set(ranks.gather(state and start)) != {start} or state is None:
                if finished:
                    cause = "The calibration's saved state is damaged, or is for another number of ranks"
                    emit(
                        Note(message=f"{cause}, so it starts again from the first block.", severity="warning")
                    )
                shutil.rmtree(folder, ignore_errors=True)
                start, state = 0, first_state() if total else PassState([])
                state.save(_state_path(folder, 0))

            tokens = sum(ranks.gather(token_count(state.batches)))
            if is_tower:
                amount = f"the vision tower on {counted(sum(ranks.gather(len(state.batches))), 'chat')}"
            else:
                amount = f"on {counted(tokens, 'token')}"
            if total:
                emit(
                    Stage(message=f"Calibrating {amount}" + f", over {ranks.count} ranks" * (ranks.count > 1))
                )
                state = calibration.prepare(state, start)
            interval = saving_interval(total, tokens * runner.token_bytes, self._plan.tensor_bytes)
            interval = max(interval, _LEAST_TOWER_INTERVAL * is_tower)
            label, saved = "Calibrating the vision tower" if is_tower else CALIBRATING, start
            for index in range(start, total):
                emit(Progress(label=label, done=index, total=total, unit="blocks"))
                state = calibration.run_step(index, state)
                # The state is durable before the journal points at it, and the one before outlives that.
                if saves := (index + 1) % interval == 0 and index + 1 < total:
                    state.save(_state_path(folder, index + 1))
                self.sink.commit(keys[index])
                if saves:
                    _state_path(folder, saved).unlink()
                    saved = index + 1
            emit(Progress(label=label, done=total, total=total, unit="blocks"))
            _report(state, calibration.unreached, emit)


def _share(count: int, ranks: Ranks) -> Tensor:
    """The numbers of this rank's rows. With more ranks than rows, some rows count twice."""
    return ranks.share(torch.arange(max(count, ranks.count)) % count)


def _state_path(folder: Path, index: int) -> Path:
    return folder / f"before-step-{index}.pt"


def _report(state: PassState, unreached: list[str], emit: Emit) -> None:
    findings: list[tuple[Sequence[str], str]] = [
        (
            state.idle,
            "No calibration token reached {}. They use the mse method, and their layer's activation scales. "
            "More samples, or more varied text, would reach them.",
        ),
        (unreached, "Calibration cannot observe {} as linear layers, so they use the mse method."),
    ]
    for transform in dict(state.untransformed):
        message = (
            f"{transform.upper()} left {{}} as they are, because changing them would change this model's "
            "output. The modules that they feed were rounded without it."
        )
        findings.append(([name for own, name in state.untransformed if own == transform], message))
    for names, message in findings:
        if names:
            emit(Note(message=message.format(names_text(names)), severity="warning"))
