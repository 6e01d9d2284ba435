"""The memory that a plan needs, and whether this machine has it."""

from math import prod

import psutil

from mqtui.errors import Problem
from mqtui.plan.plan import Plan
from mqtui.preset.files import CALIBRATION_SUFFIXES
from mqtui.text import size_text

STREAMING_MEMORY_BYTES = 1_000_000_000


def dense_bytes(plan: Plan) -> int:
    """The memory that the whole model takes with two bytes a weight."""
    return 2 * sum(
        prod(entry.module.shape) * len(entry.modules) for entry in plan.entries if entry.tensor_count
    )


def check_machine(plan: Plan) -> list[Problem]:
    """What a plan needs beside disk space: memory, and any calibration file."""
    data = plan.preset.calibration.data
    path = plan.preset.locate(data)
    if plan.needs_calibration and data.lower().endswith(CALIBRATION_SUFFIXES) and not path.is_file():
        return [
            Problem(
                "error", f"The calibration file {path} does not exist. Paths start at the preset's folder."
            )
        ]
    memory = psutil.virtual_memory()
    if plan.needs_calibration and plan.preset.calibration.data == "self" and dense_bytes(plan) > memory.total:
        message = (
            f"To sample its own calibration text the model needs {size_text(dense_bytes(plan))}, "
            f'and this machine has {size_text(memory.total)}. Give a file: [calibration] data = "text.txt".'
        )
        return [Problem("error", message)]
    if memory.available < STREAMING_MEMORY_BYTES:
        needed, free = size_text(STREAMING_MEMORY_BYTES), size_text(memory.available)
        return [
            Problem(
                "warning", f"The job may need {needed} of memory and {free} is free. Close other programs."
            )
        ]
    return []
