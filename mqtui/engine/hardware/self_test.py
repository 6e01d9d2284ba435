"""Compile and check a plan's kernels on its hardware, before any weight is downloaded."""

import torch

from mqtui.engine.hardware.devices import Hardware, selected
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.plan.entries import ModulePlan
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


def _encoded_dtype(entry: ModulePlan) -> torch.dtype:
    dtype = entry.module.main_tensor.dtype
    is_widened = entry.module.scheme or Needs.HESSIAN in entry.needs or dtype not in ("BF16", "F16")
    return torch.float32 if is_widened else DTYPES[dtype]
