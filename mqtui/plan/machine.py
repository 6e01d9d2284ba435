"""The memory and speed of this machine, found without importing torch."""

import math
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

from mqtui.runtimes.gpus import Gpu, installed_gpus

_CGROUP = Path("/sys/fs/cgroup")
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
# torch's rates for one core, measured on Zen 5. Without AVX-512, a core is taken to be two thirds as fast.
_CORE_BF16_FLOPS, _CORE_FP32_FLOPS, _CORE_BYTES_PER_S = 200e9, 55e9, 8e9
_MOST_CPU_BYTES_PER_S = 100e9
_IDLE_SHARE = 0.8  # of the host's memory is free when no large program runs


class Machine(NamedTuple):
    free_bytes: int
    total_bytes: int
    gpu: Gpu | None = None
    """The GPU that a job would run the model on."""
    trusts_code: bool = False
    """Whether a job may run the code that comes with a model."""

    def idle(self) -> "Machine":
        """The machine whatever else runs on it at this moment, so that it always makes the same choice."""
        return self._replace(free_bytes=int(_IDLE_SHARE * self.total_bytes))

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


def this_machine(device: str = "auto", trusts_code: bool = False) -> Machine:
    """`device` is the job's option. For a GPU that is not NVIDIA's, the CPU's figures are returned."""
    host = psutil.virtual_memory()
    memory = within_container(host.available, host.total)
    named = re.match(r"(?:auto|all|cuda)(?::(\d{1,4}))?", device.strip().lower())
    gpus = installed_gpus() if named else ()
    gpus = () if gpus and version("torch").endswith("+cpu") else gpus
    index = int(named[1] or 0) if named else 0
    return Machine(*memory, gpus[index] if index < len(gpus) else None, trusts_code)


def within_container(free_bytes: int, total_bytes: int) -> tuple[int, int]:
    """The host's free and total memory, less what a container's limit withholds."""
    limit = _cgroup_number(r"\d+", "memory.max", "memory/memory.limit_in_bytes")
    if not limit or limit >= total_bytes:
        return free_bytes, total_bytes
    used_bytes = _cgroup_number(
        r"(?m)(?:(?<=^anon )|(?<=^total_rss ))\d+", "memory.stat", "memory/memory.stat"
    )
    return min(free_bytes, max(0, limit - used_bytes)), limit


def _container_cores() -> float:
    quota = _cgroup_number(r"^\d+", "cpu.max", "cpu/cpu.cfs_quota_us")
    period = _cgroup_number(r"\d+$", "cpu.max", "cpu/cpu.cfs_period_us")
    return quota / period if quota and period else math.inf


def _cgroup_number(pattern: str, *files: str) -> int:
    """The number in the file of cgroups version 2, or else of version 1. It is 0 if there is none."""
    for file in files:
        with suppress(OSError):
            found = re.search(pattern, (_CGROUP / file).read_text())
            return int(found[0]) if found else 0
    return 0


@cache
def _cpu_flags() -> frozenset[str]:
    with suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def has_bf16_products() -> bool:
    return any(flag.endswith("bf16") for flag in _cpu_flags())


@cache
def _cpu_speed() -> Speed:
    """From the cores and their instructions. A timing would vary, and the choice of method with it."""
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable, _container_cores())
    wide_cores = cores * (1 if "avx512f" in _cpu_flags() else 2 / 3)
    flops = wide_cores * (_CORE_BF16_FLOPS if has_bf16_products() else _CORE_FP32_FLOPS)
    bytes_per_s = min(cores * _CORE_BYTES_PER_S, _MOST_CPU_BYTES_PER_S)
    return Speed(flops, wide_cores * _CORE_FP32_FLOPS, bytes_per_s, 8e-6)
