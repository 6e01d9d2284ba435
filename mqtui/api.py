"""The functions that `mqtui` exports. `progress` is called with each event, on any of the job's threads."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.checkpoint import open_checkpoint as open_checkpoint
from mqtui.errors import InputError
from mqtui.events import Emit, Note, discard
from mqtui.fit.budget import Budget, parse_size
from mqtui.fit.options import FitOptions
from mqtui.jobs.compare import CompareRequest
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.recommend import aimed
from mqtui.jobs.smoke import SmokeRequest
from mqtui.plan import plan as planning
from mqtui.plan.plan import Plan
from mqtui.preset.files import load_preset as load_preset
from mqtui.preset.model import Preset, expand
from mqtui.text import excerpt
from mqtui.verification.checks import verify as verify

__version__ = version("mqtui")


def resolve(checkpoint: Checkpoint, preset: Preset) -> Plan:
    """Apply a preset, with any adapter that it names. What is wrong with the plan is in its `problems`."""
    return planning.resolve(checkpoint.adapted(preset.adapter, preset.folder), preset)


def run(
    plan: Plan,
    output: str | Path | None = None,
    *,
    device: str = "auto",
    force: bool = False,
    smoke: bool = True,
    trust_remote_code: bool = False,
    progress: Emit | None = None,
) -> dict[str, Any]:
    """Quantize, verify and smoke-test. Returns what `mqtui run --json` prints."""
    request = QuantizeRequest.of(
        plan, output, device=device, force=force, smoke=smoke, trust_remote_code=trust_remote_code
    )
    return request.run(progress or discard).model_dump()


def fit(
    source: Checkpoint | str | Path,
    *,
    size: int | str | None = None,
    bits: float | None = None,
    base: Preset | None = None,
    schemes: Sequence[str] = (),
    effort: str = "auto",
    weights_only: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Emit | None = None,
    container: str | None = None,
) -> Plan:
    """The plan that loses least within a size (bytes, or as "4.5GB"), some bits or the base's `[serve]`."""
    from mqtui.fit.serving import has_target  # imports NumPy
    from mqtui.jobs.fitting import FitFlow

    base, emit = base or Preset(), progress or discard
    base = aimed(base, container, schemes=_texts(schemes))
    budget = Budget(parse_size(size) if isinstance(size, str) else size and int(size), bits)
    if None not in (size, bits) or (budget == Budget() and not has_target(base)):
        remedy = "Give either size or bits, or a base preset whose [serve] names a GPU."
        raise InputError("A fit needs exactly one budget.", remedy, code="bad-budget")
    try:
        options = FitOptions.model_validate(
            {"schemes": _texts(schemes), "effort": effort, "weights_only": weights_only}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{fault['loc'][0]} cannot be {excerpt(fault['input'])}."
        raise InputError(cause, f"{fault['msg']}.", code="usage") from None
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source)
    flow = FitFlow.of(checkpoint, base, options, budget, device=device, trust_remote_code=trust_remote_code)
    flow.run(emit)
    for problem in flow.notes():
        emit(Note.of(problem))
    return flow.best


def smoke(
    source: str | Path,
    *,
    against: str | Path | None = None,
    prompts: Sequence[str] | None = None,
    max_new_tokens: int | None = None,
    max_kl: float | None = None,
    text: str | Path | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Emit | None = None,
) -> dict[str, Any]:
    """Generate, and compare with the original. Returns what `mqtui smoke --json` prints."""
    request = SmokeRequest(
        model=str(source),
        against=None if against is None else str(against),
        prompts=None if prompts is None else _texts(prompts),
        max_new_tokens=max_new_tokens,
        max_kl=max_kl,
        text=None if text is None else expand(text),
        device=device,
        trust_remote_code=trust_remote_code,
    )
    return request.run(progress or discard).model_dump()


def compare(
    *candidates: str | Path,
    against: str | Path | None = None,
    data: Sequence[str | Path] = (),
    tokens: int | None = None,
    tasks: Sequence[str] = (),
    report: str | Path | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Emit | None = None,
    max_kl: float | None = None,
) -> dict[str, Any]:
    """Score checkpoints against their original. Returns what `mqtui compare --json` prints."""
    if not candidates:
        raise InputError("There is nothing to compare.", "Name one or more checkpoints.", code="usage")
    request = CompareRequest(
        candidates=_texts(candidates),
        against=None if against is None else str(against),
        data=_texts(data),
        tokens=tokens,
        max_kl=max_kl,
        tasks=_texts(tasks),
        reports=() if report is None else (expand(report),),
        device=device,
        trust_remote_code=trust_remote_code,
    )
    return request.run(progress or discard).model_dump()


def _texts(given: str | Path | Sequence[str | Path]) -> tuple[str, ...]:
    """A text alone is one item, not a sequence of letters."""
    return (str(given),) if isinstance(given, str | Path) else tuple(map(str, given))
