"""Inspect the code that the kernels compile to. Needs no GPU.

    python benchmarks/kernel_builds.py [--targets sm_90 gfx942 cpu] [--formats nvfp4] [--json]

Exits 1 if a GPU kernel spills registers or moves weights less than 128 bits at a time, or if a CPU kernel
does any fp32 arithmetic outside vectors. The two-sided LDLQ starts at any row and waits for arithmetic, not
for memory, so its loads may be narrow.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from kernel_formats import FORMATS, OPERATIONS, prepare

from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import NonFiniteError
from mqtui_kernels.ldlq import PANEL, TWO_SIDED_PANEL, Panel

PANELS = ("ldlq", "two-sided")
GPU_TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class GpuBuild:
    registers: int
    spilled_bytes: int
    access_bits: int  # the widest load of an encoder, or store of a decoder
    least_access_bits: int

    @property
    def ok(self) -> bool:
        return self.spilled_bytes == 0 and self.access_bits >= self.least_access_bits


@dataclass(frozen=True)
class CpuBuild:
    vector_instructions: int
    scalar_instructions: int

    @property
    def ok(self) -> bool:
        return self.vector_instructions > 0 and self.scalar_instructions == 0


def intercept(backend: Backend, launcher: str, format_name: str, operation: str) -> list[tuple[Any, ...]]:
    """The arguments of each launch, so that what is inspected is what would have run."""
    if operation in PANELS:
        width = PANEL if operation == "ldlq" else TWO_SIDED_PANEL
        tile, groups = torch.ones(1, width, width), torch.zeros(1, width, dtype=torch.int64)
        tensors = tile, tile, tile, groups, tile, tile, None if operation == "ldlq" else tile
        run = partial(backend.round_panel, Panel(FORMATS[format_name].element, *tensors))
    else:
        run = prepare(backend, format_name, operation, torch.ones(128, 4096, dtype=torch.bfloat16))
    with mock.patch(launcher) as launch, suppress(NonFiniteError):  # nothing has filled in the sums
        run()
    return [call.args for call in launch.call_args_list]


def build_for_gpu(target: str, format_name: str, operation: str) -> list[GpuBuild]:
    import triton
    from triton.backends.compiler import GPUTarget

    from mqtui_kernels.gpu import backend as gpu

    # Triton compiles for whatever its driver reports, and caches by device.
    driver = mock.Mock()
    driver.get_current_device.return_value = target
    driver.get_current_target.return_value = GPUTarget(*GPU_TARGETS[target])
    triton.runtime.driver.set_active(driver)
    with mock.patch("torch.cuda.is_available", return_value=True):
        backend = gpu.TritonBackend()
    launches = intercept(backend, "mqtui_kernels.gpu.backend._launch", format_name, operation)
    return [build_launch(target, operation, *launch) for launch in launches]


def build_launch(
    target: str, operation: str, kernel: Any, variant: Any, grid: Any, *arguments: Any
) -> GpuBuild:
    import triton

    from mqtui_kernels.gpu import backend as gpu

    with mock.patch("torch.version.hip", GPU_TARGETS[target][0] == "hip"):
        code = kernel.warmup(*arguments, variant, grid=grid, **gpu.launch_options(variant)).asm
    least_bits = 32 if operation == "two-sided" else 128
    if "amdgcn" in code:
        access = "store" if operation == "decode" else "load"
        words = re.findall(rf"(?:global|buffer)_{access}_dwordx(\d)", code["amdgcn"])
        registers = number(r"\.vgpr_count:\s+(\d+)", code["amdgcn"])
        spilled_bytes = number(r"\.private_segment_fixed_size:\s+(\d+)", code["amdgcn"])
        return GpuBuild(registers, spilled_bytes, 32 * max(map(int, words), default=1), least_bits)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(code["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    access = "st" if operation == "decode" else "ld"
    vectors = re.findall(rf"{access}\.global\S*\.v(\d)\.[bf](\d+)", code["ptx"])
    access_bits = max((int(count) * int(bits) for count, bits in vectors), default=32)
    return GpuBuild(number(r"REG:(\d+)", usage), number(r"STACK:(\d+)", usage), access_bits, least_bits)


def build_for_cpu(format_name: str, operation: str) -> list[CpuBuild]:
    from mqtui_kernels.cpu import backend as cpu
    from mqtui_kernels.cpu import native

    launcher, builds = "mqtui_kernels.cpu.backend.launch", []
    for body, variant, *arguments in intercept(cpu.CpuBackend(), launcher, format_name, operation):
        code = str(native.optimised(body, variant, tuple(arguments)))  # the same on x86 and Arm
        types = re.findall(r"= f(?:add|sub|mul|div) (<\d+ x float>|float) ", code)
        builds.append(CpuBuild(len(types) - types.count("float"), types.count("float")))
    return builds


def number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    targets = ["cpu", *GPU_TARGETS]
    parser.add_argument("--targets", nargs="+", choices=targets, default=targets)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    operations = [*OPERATIONS, *PANELS]
    parser.add_argument("--operations", nargs="+", choices=operations, default=operations)
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    options = parser.parse_args()
    all_ok = True
    for target, name, operation in product(options.targets, options.formats, options.operations):
        builds = build_for_cpu(name, operation) if target == "cpu" else build_for_gpu(target, name, operation)
        all_ok &= bool(builds) and all(build.ok for build in builds)
        for build in builds:
            if options.json:
                print(json.dumps({"target": target, "format": name, "operation": operation, **asdict(build)}))
            else:
                print(
                    f"{target:7} {name:13} {operation:9} {build} {'' if build.ok else 'FAILED'}", flush=True
                )
    return 0 if all_ok else 1


if __name__ == "__main__":
    sys.exit(main())
