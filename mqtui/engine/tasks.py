"""A plan cut into tasks of a few megabytes, and those into batches: the unit of resuming and of sharing.

The cut depends on the plan alone, so any number of threads, ranks and restarts gives the same bytes.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from math import lcm, prod
from typing import NamedTuple

from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.formats.schemes import Scheme
from mqtui.plan.entries import ModulePlan, output_name
from mqtui.plan.plan import Plan

TASK_BYTES = 8 << 20  # large enough to hide Python's overhead, small enough to stay in the cache
BATCH_BYTES = 256 << 20  # at most three are under way, which bounds what a crash loses


class Copy(NamedTuple):
    tensor: TensorInfo
    start_byte: int
    size_bytes: int


class Convert(NamedTuple):
    """A small tensor, whole, that the container holds in another dtype or order."""

    module: Module
    tensor: TensorInfo
    size_bytes: int


class Compute(NamedTuple):
    entry: ModulePlan
    module: Module
    rows: range
    size_bytes: int


Task = Copy | Convert | Compute


@dataclass
class Batch:
    key: str
    tasks: list[Task] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    """The source shards that it reads."""
    size_bytes: int = 0
    """Of the source."""


def row_unit(*schemes: Scheme | None) -> int:
    """The fewest rows that hold whole blocks and whole words of packed zero points in all these schemes."""
    given = list(filter(None, schemes))
    return lcm(
        8, *(scheme.word_width for scheme in given), *(scheme.block[0] for scheme in given if scheme.block)
    )


def row_ranges(entry: ModulePlan) -> list[range]:
    """Cuts that split no block and no word of packed zero points, in the source or in the output."""
    module = entry.module
    height, width = module.shape[0], prod(module.shape[1:])
    wanted = TASK_BYTES // 2 // width
    unit = 1 if module.is_stacked else row_unit(module.scheme, entry.scheme)
    step = max(unit, wanted // unit * unit)
    return [range(start, min(start + step, height)) for start in range(0, height, step)]


def sharing_a_scale(plan: Plan, module: Module) -> list[Module]:
    """Servers keep one global or per-tensor float scale for a whole fused set.

    If its parts differ, they decode NVFP4 wrongly, and round FP8 a second time.
    """
    entry = plan.entry_of[module.name]
    scheme = entry.scheme
    if not scheme or not (scheme.has_global_scale or (scheme.strategy == "tensor" and not scheme.is_integer)):
        return [module]
    siblings = ((other, plan.entry_of[other.name]) for other in plan.checkpoint.fused_set(module))
    if scheme.has_global_scale:
        return [other for other, own in siblings if own.format == entry.format]
    rounded = [other for other, own in siblings if own.scheme == scheme and own.action == "quantize"]
    return rounded if module in rounded else [module]


def runs_of(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    """Neighbours that together are no larger than a task may be. A module's second part starts a run."""
    run: list[Task] = []
    run_bytes = 0
    for task in tasks:
        if run and (
            run_bytes + task.size_bytes > TASK_BYTES or (isinstance(task, Compute) and task.rows.start)
        ):
            yield run
            run, run_bytes = [], 0
        run.append(task)
        run_bytes += task.size_bytes
    if run:
        yield run


def make_batches(plan: Plan, written: Collection[str]) -> list[Batch]:
    """Everything that is not `written` yet, in the order of the source's bytes."""
    batches: list[Batch] = []
    last_file = None
    for file, _, tasks, files in sorted(_work(plan, written), key=lambda work: work[:2]):
        for task in tasks:
            if file != last_file or (batches[-1].size_bytes >= BATCH_BYTES and _can_start_batch(task)):
                batches.append(Batch(f"batch {len(batches):07}"))
                last_file = file
            batches[-1].tasks.append(task)
            batches[-1].files |= files
            batches[-1].size_bytes += task.size_bytes
    return batches


def _can_start_batch(task: Task) -> bool:
    """Back ends may settle on different scales for a tensor, and a job may resume on another one."""
    scheme = task.entry.scheme if isinstance(task, Compute) and task.rows.start else None
    return not (scheme and scheme.strategy == "tensor")


def _work(plan: Plan, written: Collection[str]) -> Iterator[tuple[str, int, list[Task], set[str]]]:
    for entry in plan.entries:
        cuts = row_ranges(entry) if entry.outputs else []
        size_bytes = entry.module.size_bytes or entry.module.main_tensor.size_bytes
        for module in entry.modules:
            for tensor in map(module.tensors.__getitem__, entry.carried):
                if tensor.name not in written:
                    starts = range(0, tensor.size_bytes, TASK_BYTES)
                    copies: list[Task] = [
                        Copy(tensor, at, min(TASK_BYTES, tensor.size_bytes - at)) for at in starts
                    ]
                    copies = [Convert(module, tensor, tensor.size_bytes)] if entry.carried_dtype else copies
                    yield tensor.file, tensor.offset, copies, plan.checkpoint.files_of(tensor)
            if not cuts:
                continue
            own = cuts
            if written and output_name(module, next(iter(entry.outputs))) in written:
                needs_bias = "bias" in entry.outputs and output_name(module, "bias") not in written
                own = [range(0)] if needs_bias else []
            tasks: list[Task] = [
                Compute(entry, module, rows, size_bytes * len(rows) // module.shape[0]) for rows in own
            ]
            read = sharing_a_scale(plan, module)
            tensors = (tensor for source in read for tensor in source.tensors.values())
            files = set().union(*map(plan.checkpoint.files_of, tensors))
            yield module.main_tensor.file, module.main_tensor.offset, tasks, files


def share(batches: list[Batch], rank: int, rank_count: int) -> list[Batch]:
    """A rank's part: consecutive batches, so that it needs few of the source's shards."""
    total = sum(batch.size_bytes for batch in batches) + 1
    own, position = [], 0
    for batch in batches:
        if (position + batch.size_bytes // 2) * rank_count // total == rank:
            own.append(batch)
        position += batch.size_bytes
    return own
