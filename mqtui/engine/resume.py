"""Which of an interrupted job's work still stands: its bytes are as written, and its source is as read."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from xxhash import xxh3_64_intdigest

from mqtui.checkpoint.digests import SourceChanges, compare_with_now
from mqtui.engine.io.files import read_pieces
from mqtui.engine.io.journal import CALIBRATION, Extent, FinishedWork, Record, read_journals, replace_journals
from mqtui.engine.io.output import prepare_shards
from mqtui.engine.io.workspace import Workspace
from mqtui.engine.tasks import Batch, Convert, Copy, make_batches
from mqtui.events import Emit, Note, Progress
from mqtui.plan.entries import output_name
from mqtui.plan.plan import Plan
from mqtui.text import names_text


def recover(plan: Plan, workspace: Workspace, fingerprint: str, emit: Emit) -> FinishedWork | None:
    """The work to go on from; or none, and then the work folder is gone."""
    if workspace.holds(fingerprint):
        work = read_journals(workspace.folder)
        source = compare_with_now(plan.checkpoint.source, work.read)
        if not (source.changed or (source.unknown and plan.needs_calibration)):
            return _repaired(plan, workspace, work, source, emit)
    if workspace.folder.exists():
        emit(Note(message="Starting afresh: the preset, source or version has changed."))
        workspace.discard()
    return None


def pending_batches(plan: Plan, done: dict[str, Record]) -> tuple[list[Batch], int]:
    """What is left to stream, and the source bytes of what is not."""
    batches = make_batches(plan, _calibrated(done))
    done_bytes = sum(batch.size_bytes for batch in batches if batch.key in done)
    return [batch for batch in batches if batch.key not in done], done_bytes


def _repaired(
    plan: Plan, workspace: Workspace, work: FinishedWork, source: SourceChanges, emit: Emit
) -> FinishedWork:
    emit(Note(message=f"Resuming the interrupted job in {workspace.folder}."))
    prepare_shards(plan, workspace.checkpoint)
    sound = dict(_sound_extents(workspace.checkpoint, work.written, emit))
    damaged = {name for extent in work.written.keys() - sound.keys() for name in _tensors_in(plan, extent)}
    if damaged:
        message = f"Finished work is damaged, so it is done again: {names_text(sorted(damaged))}."
        emit(Note(message=message, severity="warning"))
    work = FinishedWork(
        _unaffected(plan, work.done, damaged, source.unknown), sound, list(source.same.values())
    )
    replace_journals(workspace.folder, work)
    return work


def _tensors_in(plan: Plan, extent: Extent) -> list[str]:
    (tensors,) = (shard.tensors for shard in plan.shards if shard.file == extent.file)
    first = bisect_right(tensors, extent.offset, key=attrgetter("offset")) - 1
    stop = bisect_left(tensors, extent.offset + extent.size_bytes, key=attrgetter("offset"))
    return [tensor.name for tensor in tensors[first:stop] if tensor.size_bytes]


def _sound_extents(folder: Path, written: dict[Extent, int], emit: Emit) -> Iterator[tuple[Extent, int]]:
    total_bytes, done_bytes = sum(extent.size_bytes for extent in written), 0
    for extent, expected in written.items():
        data = memoryview(bytearray(extent.size_bytes))
        read_pieces(folder / extent.file, [(extent.offset, data)])
        if xxh3_64_intdigest(data) == expected:
            yield extent, expected
        reported, done_bytes = done_bytes, done_bytes + len(data)
        if 100 * done_bytes // total_bytes > 100 * reported // total_bytes:
            emit(Progress(label="Checking finished work", done=done_bytes, total=total_bytes))


def _unaffected(
    plan: Plan, done: dict[str, Record], damaged: set[str], touched: set[str]
) -> dict[str, Record]:
    """The work that wrote none of these tensors and read none of these files."""
    calibrated = _calibrated(done)
    if damaged & calibrated:  # each block builds on those before, and the batches on what all of them wrote
        return {}
    kept = {key: record for key, record in done.items() if key.startswith(CALIBRATION)}
    if plan.needs_calibration and CALIBRATION not in done:
        return kept
    unexplained = set(damaged)
    for batch in make_batches(plan, calibrated):
        faulty = damaged and damaged.intersection(_outputs(batch))
        unexplained -= faulty
        if batch.key in done and not faulty and not batch.files & touched:
            kept[batch.key] = done[batch.key]
    return {} if unexplained else kept


def _calibrated(done: dict[str, Record]) -> set[str]:
    return {name for record in done.values() for name in record.tensors}


def _outputs(batch: Batch) -> Iterator[str]:
    for task in batch.tasks:
        if isinstance(task, Copy | Convert):
            yield task.tensor.name
        else:
            yield from (output_name(task.module, parameter) for parameter in task.entry.outputs)
