"""Try a plan on its hardware before any weight is downloaded."""

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.direct.encoder import BACKEND, Encoder
from mqtui.engine.hardware.devices import Hardware
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan


def rehearse(plan: Plan, hardware: Hardware) -> None:
    """Compile and check the kernel of each scheme."""
    entries = [entry for entry in plan.entries if entry.action == "quantize" and not entry.transcoded]
    if hardware.backend.name == BACKEND and not (plan.needs_calibration or plan.checkpoint.adapter):
        encoders = {entry: Encoder.of(entry) for entry in entries}
        for encoder in dict.fromkeys(filter(None, encoders.values())):
            encoder.rehearse(hardware.backend)
        entries = [entry for entry in entries if not encoders[entry]]
    if entries:
        from mqtui.engine.hardware.tensor_rehearsal import rehearse_with_tensors

        rehearse_with_tensors(entries, hardware)


def reads_fp8(checkpoint: Checkpoint) -> bool:
    """Whether decoding or running it takes 8-bit floats."""
    schemes = {cohort[0].scheme for cohort in checkpoint.cohorts}
    return bool(checkpoint.declared.kv_cache) or any(map(_is_float, schemes))


def writes_fp8(plan: Plan) -> bool:
    return bool(plan.cached_attention) or any(_is_float(entry.scheme) for entry in plan.entries)


def _is_float(scheme: Scheme | None) -> bool:
    """The 4-bit floats count too, for their scales."""
    if scheme is None:
        return False
    return not scheme.is_integer or bool(scheme.activations and scheme.activations.type == "float")
