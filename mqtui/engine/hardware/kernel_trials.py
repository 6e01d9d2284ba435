"""Every format on one back end and device: whether it agrees with the reference, and how fast it is."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from mqtui.engine.hardware.checked import CheckedBackend
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.hardware.report import KernelReport
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.errors import JobError, Problem
from mqtui.events import discard
from mqtui.formats.format import Format
from mqtui.formats.schemes import Scheme, make_scheme
from mqtui.preset.model import Group
from mqtui_kernels.spot_check import sample_weight

_COLUMNS = 4096
_ROWS = {"triton": 16384, "cpu": 1024, "reference": 128}  # enough to outweigh a call's fixed cost
_TIMED_S = 0.1
_N_CANDIDATES = Group.model_fields["n_candidates"].default


def try_format(format: Format, backend: str, device: torch.device) -> tuple[KernelReport, list[Problem]]:
    report = partial(KernelReport, backend=backend, device=str(device), format=format.name)
    hardware = Hardware((str(device),), CheckedBackend([backend], str(device), discard))
    quantizers = [
        Quantizer.trial(scheme, (_ROWS[backend], _COLUMNS), "BF16", _N_CANDIDATES, hardware.backend)
        for scheme in _schemes(format)
    ]
    try:
        with hardware.in_use("Stop the programs that hold it."):
            for quantizer in quantizers:
                _check(quantizer, device)
            weight = torch.randn(_ROWS[backend], _COLUMNS, device=device).mul_(0.02).bfloat16()
            copy, scales = torch.empty_like(weight), quantizers[0].matrix_scales(lambda: [weight])
            rate = _rate(lambda: quantizers[0].encode(weight, scales=scales), weight)
            copy_rate = _rate(lambda: copy.copy_(weight), weight)
    except JobError as error:
        return report(), list(error.problems)
    return report(agrees=True, gb_per_s=rate, copy_gb_per_s=copy_rate), []


def _schemes(format: Format) -> Iterator[Scheme]:
    """One for each way that the format's weights are stored."""
    schemes = [
        make_scheme(format.name, activation_bits, strategy, symmetric=symmetric)
        for activation_bits, strategies in format.strategies.items()
        for strategy, symmetric in product(strategies, (True, False))
        if symmetric or (format.is_integer and activation_bits == 16 and not format.scale_type)
    ]
    yield from {(scheme.weights_only, scheme.storage): scheme for scheme in schemes}.values()


def _check(quantizer: Quantizer, device: torch.device) -> None:
    """The back end raises at the first result that is not the reference's."""
    weight = sample_weight(quantizer.codec, torch.bfloat16).to(device)
    scales = quantizer.matrix_scales(lambda: [weight])
    quantizer.encode(weight, weight[0].float().square(), scales)
    quantizer.encode(weight, None, scales)
    plain = quantizer.backend.encode(weight, quantizer.codec, **scales._asdict())
    quantizer.decode(plain.quantized, weight.shape[1], torch.bfloat16)


def _rate(work: Callable[[], object], weight: Tensor) -> float:
    times_s: list[float] = []
    while len(times_s) < 3 or sum(times_s) < _TIMED_S:
        start = time.perf_counter()
        work()
        torch.get_device_module(weight.device).synchronize()
        times_s.append(time.perf_counter() - start)
    return float(f"{weight.nbytes / min(times_s) / 1e9:.3g}")
