"""Compile and check a plan's kernels on its hardware, before any weight is downloaded."""

import torch

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.hardware.devices import Hardware, selected
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.formats.schemes import Scheme
from mqtui.plan.entries import Entry
from mqtui.plan.plan import Plan
from mqtui.preset.methods import Needs
from mqtui_kernels.spot_check import sample_weight


def self_test(plan: Plan, hardware: Hardware) -> None:
    kernels = dict.fromkeys(
        (Quantizer.planned(entry, hardware.backend), _encoded_dtype(entry), Needs.IMPORTANCE in entry.needs)
        for entry in plan.entries
        if entry.action == "quantize" and not entry.transcoded
    )
    with selected(hardware.device):
        for quantizer, dtype, weighted in kernels:
            weight = sample_weight(quantizer.codec, dtype).to(hardware.device)
            quantizer.encode(weight, weight[0].float().square() if weighted else None)
    hardware.backend.forget()


def _encoded_dtype(entry: Entry) -> torch.dtype:
    dtype = entry.module.main_tensor.dtype
    is_widened = entry.module.scheme or Needs.HESSIAN in entry.needs or dtype not in ("BF16", "F16")
    return torch.float32 if is_widened else DTYPES[dtype]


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
