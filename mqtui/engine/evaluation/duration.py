"""How long measuring will take, from its matrix products and this device's speed at one."""

import time

import torch

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config

# Both were fitted on SmolLM2-135M-Instruct on a CPU.
_EFFICIENCY = 0.5
"""The share of the device's peak that a whole forward pass reaches."""
_TRIAL_OPERATIONS = 400
"""What trying one candidate on one weight costs, in a product's operations."""


def estimate_s(
    checkpoint: Checkpoint, passes: float, tokens: int, trials: int, device: torch.device
) -> float:
    """`passes` counts forward passes' worth of work, and `trials` the weights times their candidates."""
    operations = 2 * _active_weights(checkpoint) * tokens * passes / _EFFICIENCY + _TRIAL_OPERATIONS * trials
    return operations / _operations_per_s(device)


def duration_text(elapsed_s: float) -> str:
    if elapsed_s < 45:
        return "under a minute"
    return (
        f"about {elapsed_s / 3600:.1f} h"
        if elapsed_s > 5400
        else f"about {max(1, round(elapsed_s / 60))} min"
    )


def _active_weights(checkpoint: Checkpoint) -> float:
    """Those that one token is multiplied by."""
    chosen, total = text_config(checkpoint.config).get("num_experts_per_tok") or 1, 0.0
    for cohort in checkpoint.cohorts:
        first = cohort[0]
        if (
            first.kind == "linear"
            and len(first.shape) == 2
            and not first.place.mtp
            and first.role != "vision"
        ):
            count = min(chosen, len(cohort)) if first.role == "moe.routed" else len(cohort)
            total += first.shape[0] * first.shape[1] * count
    return total


def _operations_per_s(device: torch.device) -> float:
    size, dtype = (768, torch.float32) if device.type == "cpu" else (4096, torch.bfloat16)
    matrix, timings = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(4):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])  # waits for a GPU
        timings.append(time.perf_counter() - started)
    return 2 * size**3 / min(timings)
