"""A quantization job's options and its result. Importing this does not import torch."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mqtui.verification.figures import QuantizedWeights, SmokeResult
from mqtui.verification.manifest import SpotCheck

Status = Literal["done", "already done", "failed"]


class JobOptions(BaseModel, frozen=True):
    """How a plan is run. None of this belongs in a preset."""

    output: Path
    device: str = "auto"
    backend: str = "auto"
    force: bool = False
    smoke: bool = True
    drop_source: bool = False
    trust_remote_code: bool = False


class OutputSummary(BaseModel, frozen=True, extra="allow"):
    """The other keys are those of a plan's `output`."""

    path: str
    size_bytes: int
    bits_per_weight: float


class WorstError(BaseModel, frozen=True):
    module: str
    relative_error: float


class QuantizeResult(BaseModel, frozen=True):
    """What `mqtui run --json` prints. `source`, `runtimes` and `problems` are as in a plan's JSON."""

    status: Status
    source: dict[str, Any]
    output: OutputSummary
    backend: str
    devices: list[str]
    ranks: int
    elapsed_s: float
    runtimes: dict[str, Any]
    problems: list[dict[str, Any]]
    command: str | None = None
    """It serves the output."""
    ollama_command: str | None = None
    weights: QuantizedWeights = QuantizedWeights()
    worst_error: WorstError | None = None
    smoke: SmokeResult | None = None
    spot_check: SpotCheck | None = None
