"""Which devices a job runs on, and which kernels run there. Nothing falls back silently."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.hardware.checked import CheckedBackend
from mqtui.engine.hardware.memory import is_out_of_memory, release_memory
from mqtui.errors import InputError, JobError
from mqtui.events import Emit, Note, discard
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan
from mqtui.text import counted, error_text
from mqtui_kernels.backends import ALIASES
from mqtui_kernels.codec import Codec
from mqtui_kernels.spot_check import sample_weight

FAST_BACKENDS = {"cpu": "cpu", "cuda": "triton"}
"""By kind of device."""
_PROBE = Codec("int4", "bf16", 32)


class Hardware(NamedTuple):
    device_names: tuple[str, ...]
    backend: CheckedBackend

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(map(torch.device, self.device_names))

    @property
    def device(self) -> torch.device:
        """Where a model runs. Only streaming uses the others."""
        return self.devices[0]

    @property
    def description(self) -> str:
        kind = "reference" if self.backend.name == "reference" else "compiled"
        return f"{', '.join(self.device_names)} with {kind} kernels"

    @contextmanager
    def in_use(self, remedy: str, *options: str) -> Iterator[None]:
        """Work on this hardware, and leave its memory free. `remedy` says how that work can take less."""
        try:
            with selected(self.device):
                yield
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                # The CPU's allocator says "allocate"; the host can run out while a GPU does the work.
                where = str(self.device) if "out of memory" in str(error).lower() else "the host"
                cause = f"The job ran out of memory on {where}."
                raise JobError(cause, remedy, code="out-of-memory", where=where, options=options) from None
            if isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error):
                raise JobError(
                    f"The device {self.device} failed ({error_text(error)}).",
                    "Finished work is kept: run the job again, on another device if it fails again.",
                    code="device-fault",
                    where=str(self.device),
                    options=("device",),
                ) from None
            raise
        if self.device.type == "cuda":
            release_memory(self.device)


@contextmanager
def selected(device: torch.device) -> Iterator[None]:
    """Whatever names no GPU, as pinned memory and libraries' handles do not, goes to this one."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


def choose_hardware(
    device: str = "auto",
    backend: str = "auto",
    emit: Emit = discard,
    *,
    fp8: bool = False,
    local_rank: int | None = None,
) -> Hardware:
    """`device` is auto, all, or a list such as cuda:0,cuda:1. `backend` names kernels or a kind of device.

    With `fp8`, the work involves 8-bit floats. Unless a GPU is named, each `local_rank` takes its own.
    """
    backend = ALIASES.get(backend, backend)
    devices = usable_devices(device, backend, local_rank)
    first, kind = devices[0], devices[0].partition(":")[0]
    fast = FAST_BACKENDS.get(kind)
    if fp8 and kind == "mps":
        emit(Note(message=f"torch has no 8-bit floats on {first}, so this job runs on the CPU."))
        return choose_hardware("cpu", backend, emit)
    names = [*filter(None, [fast]), "reference"] if backend == "auto" else [backend]
    hardware = Hardware(devices, CheckedBackend(names, first, emit))
    if kind != "cuda":
        return hardware
    try:
        _probe(hardware)
    except JobError as error:
        if (device, backend) != ("auto", "auto"):
            raise
        emit(Note(message=f"{error.problems[0].cause} This job runs on the CPU.", severity="warning"))
        on_cpu = choose_hardware("cpu", backend, emit)
        on_cpu.backend.rejections += hardware.backend.rejections
        return on_cpu
    return hardware


def usable_devices(device: str, backend: str, local_rank: int | None = None) -> tuple[str, ...]:
    """The devices that these options name. It raises if one is absent, or if the kernels do not run on it."""
    backend = ALIASES.get(backend, backend)
    devices = _devices(device.strip().lower(), backend, local_rank)
    kind = devices[0].partition(":")[0]
    if backend not in ("auto", "reference", FAST_BACKENDS.get(kind)):
        raise InputError(
            f"The {backend} kernels do not run on {kind}.",
            "Leave either the back end or the device to mqtui.",
            code="backend-device-conflict",
            options=("backend", "device"),
        )
    return devices


def reads_fp8(checkpoint: Checkpoint) -> bool:
    """Whether decoding or running it takes 8-bit floats."""
    schemes = {module_set[0].scheme for module_set in checkpoint.module_sets}
    return bool(checkpoint.declared.kv_cache) or any(map(_is_float, schemes))


def writes_fp8(plan: Plan) -> bool:
    return bool(plan.cached_attention) or any(_is_float(entry.scheme) for entry in plan.entries)


def _is_float(scheme: Scheme | None) -> bool:
    """The 4-bit floats count too, for their scales. ggml's blocks are never torch's floats."""
    if scheme is None or scheme.definition.block_bytes:
        return False
    return not scheme.is_integer or bool(scheme.activations and scheme.activations.type == "float")


def _probe(hardware: Hardware) -> None:
    """Run one kernel on each GPU, to learn at once whether it and its compiler work at all."""
    for device in hardware.devices:
        with hardware._replace(device_names=(str(device),)).in_use(
            "Stop the programs that hold it.", "device"
        ):
            hardware.backend.encode(sample_weight(_PROBE, torch.bfloat16).to(device), _PROBE, n_candidates=8)
    hardware.backend.forget()
    if hardware.backend.name != "triton":
        os.environ.setdefault("CT_ENFORCE_EAGER", "1")  # compressed-tensors has Triton kernels of its own


def describe_devices() -> dict[str, str]:
    """What a user can choose as `device` here, the default first."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = {f"cuda:{at}": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for at, gpu in enumerate(gpus)}
    if len(gpus) > 1:
        devices["all"] = f"all {len(gpus)} GPUs"
    return devices | {"cpu": "this machine's processor" + ("" if gpus else "; torch finds no GPU")}


def _devices(names: str, backend: str, local_rank: int | None) -> tuple[str, ...]:
    gpu_count = torch.cuda.device_count() if names != "cpu" and torch.cuda.is_available() else 0
    if names == "auto":
        names = "cuda" if backend == "triton" or (gpu_count and backend != "cpu") else "cpu"
    if names in ("all", "cuda") and gpu_count and local_rank is not None:
        names = f"cuda:{local_rank % gpu_count}"
    if names == "all":
        names = ",".join(f"cuda:{index}" for index in range(gpu_count)) or "cpu"
    devices = tuple(dict.fromkeys(_device(name.strip()) for name in names.split(",")))
    if len({device.partition(":")[0] for device in devices}) > 1:
        raise _unusable(f"{names} mixes kinds of device.", "Name GPUs only, or cpu.")
    return devices


def _device(name: str) -> str:
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise _unusable(f"{name!r} is not a device.", "Use cpu, cuda, cuda:0,cuda:1, all or mps.") from None
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        found = counted(count, "such device")
        raise _unusable(f"The device {name} is not available: torch finds {found} here.", "Use cpu.")
    return {"cuda": f"cuda:{device.index or 0}", "cpu": "cpu"}.get(device.type, str(device))


def _unusable(cause: str, remedy: str) -> InputError:
    return InputError(cause, remedy, code="device-unavailable", options=("device",))
