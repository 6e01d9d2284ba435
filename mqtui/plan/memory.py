"""The memory that running a model takes, estimated from headers, and what else a plan needs of a machine."""

from dataclasses import dataclass
from math import prod
from typing import Self

import psutil

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.errors import Problem
from mqtui.formats.tensors import tensor_bytes
from mqtui.plan.plan import Plan
from mqtui.preset.files import CALIBRATION_SUFFIXES
from mqtui.text import size_text

STREAMING_MEMORY_BYTES = 1_000_000_000
PAGED_TOKENS = 64
"""The length of the passages that a model writes when it does not fit memory."""
_LOADING = 1.3  # some weights exist twice while they are decoded


@dataclass(frozen=True)
class Footprint:
    """Rough, and on the safe side: every layer counts as full attention."""

    dense_bytes: int
    stored_bytes: int
    block_bytes: int
    cache_token_bytes: int
    """The keys and values of one token in all layers, with the copies that one layer makes of its own."""
    block_token_bytes: int
    """What one token takes on its way through one block, with the fp32 copies that observers make."""
    logits_bytes: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        config = text_config(checkpoint.config)

        def size(key: str, default: int) -> int:
            value = config.get(key)
            return value if isinstance(value, int) and value > 0 else default

        shapes = [module.shape for module in checkpoint.modules.values()]
        widths = [shape[-1] for shape in shapes if len(shape) > 1] or [1]
        hidden, layers = size("hidden_size", min(widths)), max(checkpoint.layer_count, 1)
        heads = size("num_attention_heads", 1)
        cached = 2 * size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
        dense_bytes = tensor_bytes(checkpoint.float_dtype, [sum(map(prod, shapes))])
        return cls(
            dense_bytes=dense_bytes,
            stored_bytes=checkpoint.size_bytes,
            block_bytes=dense_bytes // layers,
            cache_token_bytes=tensor_bytes(checkpoint.float_dtype, [(layers + 1) * cached + 2 * hidden]),
            block_token_bytes=4 * (6 * hidden + 4 * max(widths)),
            logits_bytes=4 * size("vocab_size", 1),
        )

    def running_bytes(self, *, packed: bool = False) -> int:
        """The whole model on a short text. `packed` weights stay as they are stored."""
        return int((self.stored_bytes if packed else self.dense_bytes) * _LOADING)

    def generated_row_bytes(self, length: int) -> int:
        """The cache of one sequence, its newest token, and its logits as they are drawn from."""
        return length * self.cache_token_bytes + self.block_token_bytes + 4 * self.logits_bytes


def samples_itself(plan: Plan) -> bool:
    return plan.needs_calibration and plan.preset.calibration.is_sampled


def check_self_sampling(checkpoint: Checkpoint, device: str, room_bytes: int) -> list[Problem]:
    """Writing calibration text is quick with the whole model on one device; off the CPU, as it is stored."""
    needed = Footprint.of(checkpoint).running_bytes(packed=device != "cpu")
    if needed <= room_bytes:
        return []
    return [
        Problem(
            "warning",
            f"The model needs {size_text(needed)} and {device} has {size_text(room_bytes)}. To sample its "
            f"own calibration text there, most of it is read again {PAGED_TOKENS} times or more.",
            'Give a file to save that time: [calibration] data = "text.txt".',
            code="no-memory-to-sample",
            where="calibration.data",
        )
    ]


def check_machine(plan: Plan) -> list[Problem]:
    """What a plan needs beside disk space. Only the engine knows a GPU's memory, and checks that itself."""
    data = plan.preset.calibration.data
    path = plan.preset.locate(data)
    if plan.needs_calibration and data.lower().endswith(CALIBRATION_SUFFIXES) and not path.is_file():
        cause, remedy = f"The calibration file {path} does not exist.", "Paths start at the preset's folder."
        return [Problem("error", cause, remedy, code="calibration-file-missing", where=str(path))]
    memory = psutil.virtual_memory()
    if samples_itself(plan) and (short := check_self_sampling(plan.checkpoint, "cpu", memory.total)):
        return short
    if memory.available < STREAMING_MEMORY_BYTES:
        needed, free = size_text(STREAMING_MEMORY_BYTES), size_text(memory.available)
        cause = f"The job may need {needed} of memory and {free} is free."
        return [Problem("warning", cause, "Close other programs.", code="little-memory")]
    return []
