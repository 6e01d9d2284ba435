"""Compile and check the kernels that a job calls with tensors."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from mqtui.engine.hardware.devices import Hardware, selected
from mqtui.engine.quantize.quantizer import Quantizer, is_weighted
from mqtui.plan.entries import Entry
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui_kernels.spot_check import sample_weight

_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def rehearse_with_tensors(entries: Iterable[Entry], hardware: Hardware) -> None:
    kernels = dict.fromkeys(
        (
            Quantizer.planned(entry, hardware.backend),
            _encoded_dtype(entry),
            is_weighted(entry),
        )
        for entry in entries
    )
    with selected(hardware.device):
        for quantizer, dtype, weighted in kernels:
            scales = quantizer.matrix_scales(partial(_made_up, quantizer, dtype, hardware.device))
            options = {"n_candidates": quantizer.n_candidates, **scales._asdict()}
            hardware.backend.rehearse(quantizer.codec, dtype, hardware.device, weighted, **options)


def _made_up(quantizer: Quantizer, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [sample_weight(quantizer.codec, dtype).to(device)]


def _encoded_dtype(entry: Entry) -> torch.dtype:
    if entry.module.scheme or entry.rounding in SWEEPING_METHODS:
        return torch.float32
    return _HALF_DTYPES.get(entry.module.main_tensor.dtype, torch.float32)
