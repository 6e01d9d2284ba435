"""The memory and speed of this machine, found without importing torch."""

import re
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

from mqtui.runtimes.gpus import Gpu, installed_gpus

_GPU_CONTEXT_BYTES = 1_000_000_000  # the driver's, with the libraries' code and workspaces


class Speed(NamedTuple):
    flops: float
    """The rate of matrix products in a 16-bit model."""
    fp32_flops: float
    memory_bytes_per_s: float
    operation_s: float
    """The least time that one torch operation takes."""


# By compute capability, a middling card's dense 16-bit TFLOPS, its fp32 TFLOPS and its TB/s, after NVIDIA's
# data sheets. _GPU_EFFICIENCY, the share of them that a job reaches, has not been measured.
_GPU_RATES = {
    0.0: (8, 8, 0.32),  # without bfloat16 instructions
    8.0: (312, 19, 1.55),
    8.6: (70, 30, 0.8),
    8.9: (120, 50, 0.8),
    9.0: (990, 60, 3.35),
    10.0: (2250, 75, 8.0),
    12.0: (130, 55, 1.0),
}
_GPU_EFFICIENCY = 0.5
_LAUNCH_S = 10e-6


class Machine(NamedTuple):
    free_bytes: int
    total_bytes: int
    gpu: Gpu | None = None
    """The GPU that a job would run the model on."""

    @property
    def device_name(self) -> str:
        return f"the {self.gpu.name}" if self.gpu else "cpu"

    @property
    def device_total_bytes(self) -> int:
        return self.gpu.memory_bytes if self.gpu else self.total_bytes

    @property
    def device_free_bytes(self) -> int:
        return self.gpu.memory_bytes - _GPU_CONTEXT_BYTES if self.gpu else self.free_bytes

    def speed(self) -> Speed:
        if not self.gpu:
            return _cpu_speed()
        rates = _GPU_RATES[max(known for known in _GPU_RATES if known <= (self.gpu.capability or 0))]
        flops, fp32_flops, bytes_per_s = (_GPU_EFFICIENCY * 1e12 * rate for rate in rates)
        return Speed(flops, fp32_flops, bytes_per_s, _LAUNCH_S)


def this_machine(device: str = "auto") -> Machine:
    """`device` is the job's option. For a GPU that is not NVIDIA's, the CPU's figures are returned."""
    memory = psutil.virtual_memory()
    named = re.match(r"(?:auto|all|cuda)(?::(\d{1,4}))?", device.strip().lower())
    gpus = installed_gpus() if named and not version("torch").endswith("+cpu") else ()
    index = int(named[1] or 0) if named else 0
    return Machine(memory.available, memory.total, gpus[index] if index < len(gpus) else None)


def has_bf16_products() -> bool:
    with suppress(OSError):
        return bool(re.search(r"[ _]bf16\b", Path("/proc/cpuinfo").read_text()))
    return False


@cache
def _cpu_speed() -> Speed:
    """Estimate the CPU's speed from a hundredth of a second of NumPy's matrix products.

    They are too small to be spread over threads, and are timed by this thread's own clock, so that other
    programs do not sway the result.
    """
    import numpy as np

    matrices, timings = np.ones((32, 64, 64), np.float32), []
    for _ in range(30):
        started = time.thread_time()
        matrices @ matrices
        timings.append(time.thread_time() - started)
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable)
    operations = 2 * 64 * matrices.size
    peak = cores * operations / max(min(timings), 1e-5)
    # The factors are torch's rates relative to NumPy's, measured on two cores of Zen 5.
    fp32_flops = 0.55 * peak
    return Speed(2.2 * peak if has_bf16_products() else fp32_flops, fp32_flops, min(peak / 12, 1e11), 8e-6)
