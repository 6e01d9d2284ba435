"""Try a plan on its hardware before any weight is downloaded."""

from functools import partial

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.hardware.devices import Hardware, selected
from mqtui.engine.hardware.memory import memory_of
from mqtui.engine.quantize.quantizer import Quantizer, is_weighted
from mqtui.errors import require_no_errors
from mqtui.formats.schemes import Scheme
from mqtui.plan.entries import Entry
from mqtui.plan.memory import check_self_sampling, samples_itself
from mqtui.plan.plan import Plan
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui_kernels.spot_check import sample_weight

_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def rehearse(plan: Plan, hardware: Hardware) -> None:
    """Check that the device has room, then compile and check the kernel of each scheme."""
    if samples_itself(plan):
        total_bytes = memory_of(hardware.device).total_bytes
        require_no_errors(check_self_sampling(plan.checkpoint, str(hardware.device), total_bytes))
    kernels = dict.fromkeys(
        (
            Quantizer.planned(entry, hardware.backend),
            _encoded_dtype(entry),
            is_weighted(entry),
        )
        for entry in plan.entries
        if entry.action == "quantize" and not entry.transcoded
    )
    with selected(hardware.device):
        for quantizer, dtype, weighted in kernels:
            scales = quantizer.matrix_scales(partial(_made_up, quantizer, dtype, hardware.device))
            options = {"n_candidates": quantizer.n_candidates, **scales._asdict()}
            hardware.backend.rehearse(quantizer.codec, dtype, hardware.device, weighted, **options)


def _made_up(quantizer: Quantizer, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [sample_weight(quantizer.codec, dtype).to(device)]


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


def _encoded_dtype(entry: Entry) -> torch.dtype:
    if entry.module.scheme or entry.rounding in SWEEPING_METHODS:
        return torch.float32
    return _HALF_DTYPES.get(entry.module.main_tensor.dtype, torch.float32)
