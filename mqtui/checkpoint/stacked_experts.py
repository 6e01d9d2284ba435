"""Stacked (3-D) expert weights, and the per-expert modules that they split into."""

import re
from collections.abc import Mapping

from mqtui.checkpoint.families import is_interleaved
from mqtui.checkpoint.module import Module, Slice

STACKED_TENSOR = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(?:_(\w+))?")
"""These have no `.weight` suffix. Their other tensors end in `_bias`, `_blocks` and `_scales`."""

_PAIRS = ((".experts.gate_up_proj", ".experts.down_proj"), (".input_linear", ".output_linear"))


def is_stacked_name(name: str) -> bool:
    return any(name.endswith(pair) for pair in _PAIRS) and "shared" not in name


def unstack(stacked: Module, modules: Mapping[str, Module], model_type: str) -> list[tuple[Module, ...]]:
    """One tuple of experts for each projection in the stacked tensor; nothing if its layout is ambiguous."""
    pair = next(pair for pair in _PAIRS if stacked.name.endswith(pair))
    parent = stacked.name.removesuffix(pair[0]).removesuffix(pair[1])
    gate_up, down = modules.get(parent + pair[0]), modules.get(parent + pair[1])
    interleaved = is_interleaved(model_type)
    if not (gate_up and down and gate_up.is_stacked and down.is_stacked) or interleaved is None:
        return []
    # The two stacked tensors together settle the orientation: [2I, H] with [H, I], or [H, 2I] with [I, H].
    (count, first, second), down_shape = gate_up.shape, down.shape
    if down_shape == (count, second, first / 2):
        transposed, hidden, width = False, second, first // 2
    elif down_shape == (count, second / 2, first):
        transposed, hidden, width = True, first, second // 2
    else:
        return []
    if stacked is down:
        projections = {"down_proj": range(hidden)}
    elif interleaved:
        projections = {"gate_proj": range(0, 2 * width, 2), "up_proj": range(1, 2 * width, 2)}
    else:
        projections = {"gate_proj": range(width), "up_proj": range(width, 2 * width)}
    stored = stacked.stored._replace(shape=(hidden, width) if stacked is down else (width, hidden))
    return [
        tuple(
            Module(
                f"{parent}.experts.{expert}.{leaf}",
                stacked.tensors,
                stored,
                stacked.place,
                Slice(stacked, expert, rows, transposed),
            )
            for expert in range(count)
        )
        for leaf, rows in projections.items()
    ]
