"""mqtui's Python API: what this module exports. Everything in its sub-packages is internal."""

from pathlib import Path
from typing import Any

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import load_preset
from mqtui.verification.checks import verify

__all__ = [
    "InputError",
    "JobError",
    "MqtuiError",
    "load_preset",
    "open_checkpoint",
    "resolve",
    "run",
    "verify",
]


def run(
    plan: Plan,
    output: str | Path | None = None,
    *,
    device: str = "auto",
    force: bool = False,
    smoke: bool = True,
) -> dict[str, Any]:
    """Quantize, verify and smoke-test. Returns what `mqtui run --json` prints."""
    from mqtui.engine.job import Options, run_job  # imports torch, which planning must not

    return run_job(plan, Options(output=output, device=device, force=force, smoke=smoke))
