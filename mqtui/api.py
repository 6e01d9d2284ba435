"""The functions that `mqtui` exports."""

from pathlib import Path
from typing import Any

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import load_preset
from mqtui.verification.checks import verify

__all__ = ["load_preset", "open_checkpoint", "resolve", "run", "verify"]


def run(
    plan: Plan,
    output: str | Path | None = None,
    *,
    device: str = "auto",
    force: bool = False,
    smoke: bool = True,
) -> dict[str, Any]:
    """Quantize, verify and smoke-test. Returns what `mqtui run --json` prints."""
    return QuantizeRequest.of(plan, output, device=device, force=force, smoke=smoke).run()
