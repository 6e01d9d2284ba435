"""Small experts of one shape, stacked into one matrix so that one call and one copy serve many.

Rows are quantized independently, so a stack gives the same bytes as its modules one by one.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.quantizer import Quantizer, naming_non_finite
from mqtui.engine.tasks import Compute, Task, row_unit
from mqtui.plan.entries import Entry
from mqtui_kernels.codec import NonFiniteError, Quantized

STACK_BYTES = {"cuda": 64 << 20, "cpu": 2 << 20}
"""By kind of device. A CPU's stacks must stay in its cache."""


def stack_tasks(tasks: list[Task], limit_bytes: int) -> Iterator[list[Task]]:
    """Every task once: with its like where that is possible, otherwise alone."""
    stacks: dict[Entry, list[Task]] = {}
    for task in tasks:
        if not (isinstance(task, Compute) and 0 < 2 * task.size_bytes <= limit_bytes and _can_stack(task)):
            yield [task]
            continue
        stack = stacks.setdefault(task.entry, [])
        stack.append(task)
        if (len(stack) + 1) * task.size_bytes > limit_bytes:
            yield stacks.pop(task.entry)
    yield from stacks.values()


def _can_stack(task: Compute) -> bool:
    """A whole module, none of whose scales or packed zero points would reach into its neighbour."""
    entry, height = task.entry, task.module.shape[0]
    if entry.action != "quantize" or not entry.scheme or entry.transcoded or len(task.rows) != height:
        return False
    has_own_scale = entry.scheme.has_global_scale or entry.scheme.strategy == "tensor"
    return not has_own_scale and height % row_unit(entry.scheme) == 0


def encode_stack(reader: Reader, tasks: list[Compute]) -> tuple[Quantized, list[tuple[float, float]]]:
    """The quantized stack, and each module's squared error and squared norm."""
    entry, count = tasks[0].entry, len(tasks)
    quantizer = Quantizer.planned(entry, reader.backend)
    weight = reader.stack([task.module for task in tasks])
    try:
        whole = quantizer.encode(weight).quantized
    except NonFiniteError:
        for task, part in zip(tasks, weight.chunk(count), strict=True):
            with naming_non_finite(task.module):
                reader.backend.amax(part)
        raise
    error = quantizer.decode(whole, weight.shape[1]).sub_(weight)
    errors, norms = _squared_norms(error, count), _squared_norms(weight, count)
    return whole, list(zip(errors, norms, strict=True))


def _squared_norms(stack: Tensor, count: int) -> list[float]:
    rows: Tensor = torch.linalg.vector_norm(stack, dim=1, dtype=torch.float32)
    return rows.cpu().double().square().view(count, -1).sum(1).tolist()
