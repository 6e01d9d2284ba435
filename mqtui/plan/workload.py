"""How calibration is cut to fit a machine. The engine follows these rules, and `cost.py` prices them."""

from collections.abc import Collection
from itertools import count
from math import ceil, comb

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.errors import InputError, Problem
from mqtui.plan.memory import Footprint
from mqtui.plan.runnable import writes_text
from mqtui.preset.model import Calibration
from mqtui.runtimes.serving.architecture import size_in
from mqtui.text import size_text

SOLVED_WEIGHTS = 2**26
"""The most weights that GPTQ rounds at once. It holds about four fp32 copies of them."""
EXPERT_HESSIAN_BYTES = 2_500_000_000
"""The most memory for experts' Hessians in one pass over a block. Factoring takes as much again."""
HELD_STATES = 11
"""How many copies of the text's hidden states GPTQ holds at once."""
CHECKPOINTS_IN_MEMORY = 14
"""The blocks' inputs that a backward pass may keep. On half the text, it then holds less than GPTQ does."""
BUILTIN_TOKENS = 80_000
"""The approximate length of the built-in text."""

# Each of these has the value for a CPU under True, and for a GPU under False.
_TEXT_SHAPES = {True: (64, 256), False: (128, 1024)}
_MOST_BATCH_TOKENS = {True: 2048, False: 8192}
_MOST_LOGITS = {True: 2**23, False: 2**27}
_MOST_SAMPLED_ROWS = {True: 128, False: 256}
_SAMPLING_SHARE = {True: 0.7, False: 0.9}  # of all the device's memory

_BATCH_SHARE = 0.3  # of what the weights leave free; the rest is for Hessians and the solver
_CACHE_SHARE = 0.7  # of the same, for sampling
_HOST_SHARE = 0.5  # of the host's free memory, for activations
_FEWEST_SAMPLED_ROWS = 16  # every token of a batch reads all the weights, so smaller ones take too long
_FEWEST_GRADIENT_TOKENS = 8192
_MOST_CHECKPOINT_DISK_BYTES = 5_000_000_000
_FREE_STATE_BYTES = 250_000_000  # writing this much takes too little time to avoid
# `guided` has a block-diagonal output-side Hessian. Larger blocks of rows are better, but take more disk.
_GUIDE_ROWS = (1536, 1024, 512, 256)
_MOST_GUIDE_NUMBERS = 2**32


def text_shape(checkpoint: Checkpoint, settings: Calibration, on_cpu: bool) -> tuple[int, int]:
    samples, length = _TEXT_SHAPES[on_cpu]
    context = size_in(text_config(checkpoint.config), "max_position_embeddings", "n_positions")
    if context and (settings.sequence_length or 0) > context:
        raise InputError(
            f"sequence_length = {settings.sequence_length} is past the model's {context:,} positions.",
            "Lower it.",
            code="sequence-too-long",
            where="calibration.sequence_length",
            options=("sequence_length",),
        )
    return settings.samples or samples, settings.sequence_length or min(length, context or length)


def check_self_sampling(
    checkpoint: Checkpoint, shape: tuple[int, int], device: str, total_bytes: int
) -> list[Problem]:
    """Say why the built-in text stands in for the model's own, if it does.

    Sampling needs the whole model on the device. Otherwise every token would read it from disk.
    This goes by all the device's memory and not by what is free, so that a machine always chooses alike.
    """
    remedy = 'Text like its real input may do better: [calibration] data = "text.txt".'
    if not writes_text(checkpoint):
        cause = "The model writes no text of its own, so it is calibrated on mqtui's built-in text."
        return [Problem("note", cause, remedy, code="cannot-self-sample", where="calibration.data")]
    footprint, on_cpu, (samples, length) = Footprint.of(checkpoint), device == "cpu", shape
    cache_bytes = min(samples, _FEWEST_SAMPLED_ROWS) * footprint.generated_row_bytes(length)
    needed = ceil((footprint.resident_bytes(packed=not on_cpu) + cache_bytes) / _SAMPLING_SHARE[on_cpu])
    if needed <= total_bytes:
        return []
    cause = (
        f"To write its own calibration text the model needs {size_text(needed)}, and {device} has "
        f"{size_text(total_bytes)}. It is calibrated on mqtui's built-in text instead."
    )
    return [Problem("note", cause, code="no-memory-to-sample", where="calibration.data")]


def samples_in_fp32(footprint: Footprint, shape: tuple[int, int], total_bytes: int) -> bool:
    """Whether a CPU without 16-bit products has room to widen the weights once, and not for every token."""
    cache_bytes = min(shape[0], _MOST_SAMPLED_ROWS[True]) * footprint.generated_row_bytes(shape[1])
    return 4 * (footprint.dense_bytes + cache_bytes) < total_bytes


def sampled_rows(row_bytes: int, room_bytes: int, on_cpu: bool) -> int:
    """How many sequences are generated in one batch, in the memory that the weights leave."""
    return max(1, min(_MOST_SAMPLED_ROWS[on_cpu], int(_CACHE_SHARE * room_bytes // row_bytes)))


def batch_rows(footprint: Footprint, length: int, free_bytes: int, on_cpu: bool) -> int:
    room_bytes = _BATCH_SHARE * (free_bytes - footprint.block_bytes - footprint.embedding_bytes)
    return max(1, min(_MOST_BATCH_TOKENS[on_cpu], int(room_bytes // footprint.block_token_bytes)) // length)


def logit_positions(vocabulary: int, on_cpu: bool) -> int:
    """How many positions' logits are made at once. With too few, reading the head would take the time."""
    return 64 * max(2, _MOST_LOGITS[on_cpu] // vocabulary // 64)


def spills(footprint: Footprint, tokens: int, host_free_bytes: int) -> bool:
    """Whether activations are kept on disk instead of in memory."""
    return HELD_STATES * tokens * footprint.token_bytes > _HOST_SHARE * host_free_bytes


def gradient_rows(rows: int, length: int, rank_count: int = 1) -> int:
    """How many of a rank's rows the backward pass takes. All of them would gain under 2% of KL on SmolLM2."""
    return min(rows, max(ceil(rows / 2), ceil(_FEWEST_GRADIENT_TOKENS / length / rank_count)))


def checkpoints_go_to_disk(depth: int, state_bytes: int) -> bool:
    """Whether the backward pass writes every block's input to disk. If not, it keeps a few in memory."""
    return depth * state_bytes <= _MOST_CHECKPOINT_DISK_BYTES


def backward_schedule(depth: int, state_bytes: int) -> list[range]:
    """The steps of a backward pass through `depth` blocks and a head.

    A range of blocks is run forward from the kept input of its first, and the input of `stop` is kept. An
    empty range takes the gradient through `start`, and drops its input. This is binomial checkpointing
    (Griewank and Walther, "Revolve", 2000): it runs the fewest blocks again for the inputs that it keeps.
    """
    slots = depth if checkpoints_go_to_disk(depth, state_bytes) else CHECKPOINTS_IN_MEMORY
    kept, steps = [0], []
    for target in range(depth, -1, -1):
        while (start := kept[-1]) < target:
            left, free = target - start + 1, slots + 1 - len(kept)
            # With `free` slots and `runs` runs of each block, comb(free + runs, runs) blocks can be reversed.
            runs = next(runs for runs in count(1) if comb(free + runs, runs) >= left)
            hop = max(1, left - comb(free - 1 + runs, runs), comb(free + runs - 2, free))
            steps.append(range(start, start + hop))
            kept.append(start + hop)
        steps.append(range(kept.pop(), target))
    return steps


def saving_interval(depth: int, state_bytes: int, output_bytes: int) -> int:
    """The state is saved for resuming every so many blocks, to write no more than for the output."""
    return max(1, ceil(depth * 2 * state_bytes / max(output_bytes, _FREE_STATE_BYTES)))


def guide_rows(heights: Collection[int]) -> int:
    """The block size of the output-side Hessians, for modules with these numbers of rows."""
    fitting = (rows for rows in _GUIDE_ROWS if guide_numbers(heights, rows) <= _MOST_GUIDE_NUMBERS)
    return next(fitting, _GUIDE_ROWS[-1])


def guide_numbers(heights: Collection[int], most_rows: int) -> int:
    return sum(height * row_blocks(height, most_rows)[1] for height in heights)


def row_blocks(height: int, most_rows: int) -> tuple[int, int]:
    """How many blocks a module's rows make, and the rows in each."""
    block_count = ceil(height / most_rows)
    return block_count, ceil(height / block_count)
