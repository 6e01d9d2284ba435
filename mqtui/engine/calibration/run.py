"""The calibration pass: one walk through the model serves every group of the plan."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from mqtui.engine.calibration.calibrator import Calibrator
from mqtui.engine.calibration.data import affordable, load_tokens
from mqtui.engine.calibration.sink import Sink
from mqtui.engine.calibration.state import PassState
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import release_memory
from mqtui.engine.io.journal import CALIBRATION, ON_BUILTIN_TEXT
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.blocks import token_count
from mqtui.engine.steps import CALIBRATING
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.plan.memory import Footprint
from mqtui.plan.plan import Plan
from mqtui.plan.workload import saving_interval
from mqtui.text import counted, names_text


@torch.no_grad()
def calibrate(plan: Plan, reader: Reader, output: Output, work_folder: Path, context: RunContext) -> None:
    """Write the calibrated modules, static scales and transformed tensors, committing block by block.

    Each of the `ranks` runs its share of the text. Only rank 0's `output` learns what is done.
    """
    if CALIBRATION in output.done:
        return
    emit, ranks = context.emit, context.ranks
    if ranks.count > 1:
        work_folder = work_folder.with_name(f"{work_folder.name}-rank-{ranks.rank}-of-{ranks.count}")
    sink = Sink(output, ranks)
    with closing(Calibrator(plan, reader, sink, work_folder, context)) as calibration:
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
            emit(Progress(label=CALIBRATING, done=index, total=total, unit="blocks"))
            state = calibration.run_step(index, state)
            # The state is durable before the journal points at it, and the one before outlives that.
            if saves := (index + 1) % interval == 0 and index + 1 < total:
                state.save(_state_path(work_folder, index + 1))
            sink.commit(_key(index))
            if saves:
                _state_path(work_folder, saved).unlink()
                saved = index + 1
        emit(Progress(label=CALIBRATING, done=total, total=total, unit="blocks"))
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


def _key(index: int) -> str:
    return f"{CALIBRATION} step {index}"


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
