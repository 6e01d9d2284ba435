"""Which devices a job runs on, and which kernels run there. Nothing falls back silently."""

from importlib.util import find_spec
from typing import NamedTuple

import torch

from mqtui.errors import InputError
from mqtui.events import Emit, Note, discard
from mqtui_kernels.backends import Backend, load_backend

_BACKENDS = {"cpu": "numba", "cuda": "triton"}
_ALIASES = {**_BACKENDS, "torch": "reference"}


class Hardware(NamedTuple):
    devices: tuple[torch.device, ...]
    backend: Backend

    @property
    def description(self) -> str:
        return f"{self.backend.name} kernels on {', '.join(map(str, self.devices))}"


def choose_hardware(device: str = "auto", backend: str = "auto", emit: Emit = discard) -> Hardware:
    """`device` is auto, all, or a list such as cuda:0,cuda:1. `backend` names kernels or a kind of device."""
    backend = _ALIASES.get(backend, backend)
    if device == "auto":
        device = {"numba": "cpu", "triton": "cuda"}.get(
            backend, "cuda" if torch.cuda.is_available() else "cpu"
        )
    if device == "all":
        device = ",".join(f"cuda:{index}" for index in range(torch.cuda.device_count())) or "cpu"
    devices = tuple(_device(name.strip().lower()) for name in device.split(","))
    kind = devices[0].type
    if any(each.type != kind for each in devices):
        raise InputError(f"--device {device} mixes kinds of device. Name GPUs only, or cpu.")
    if backend == "auto":
        backend = _BACKENDS.get(kind, "reference")
        if backend == "triton" and not find_spec("triton"):
            emit(
                Note(
                    message="Triton is not installed, so the slower reference kernels run.",
                    severity="warning",
                )
            )
            backend = "reference"
    elif backend not in ("reference", _BACKENDS.get(kind)):
        raise InputError(f"The {backend} kernels do not run on {kind}. Leave out --backend or --device.")
    try:
        return Hardware(devices, load_backend(backend))
    except (ImportError, RuntimeError) as error:
        raise InputError(f"The {backend} kernels cannot run: {error}. Try --backend reference.") from None


def describe_devices() -> dict[str, str]:
    """What a user can choose as `device` here, the default first."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = {f"cuda:{at}": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for at, gpu in enumerate(gpus)}
    if len(gpus) > 1:
        devices["all"] = f"all {len(gpus)} GPUs"
    return devices | {"cpu": "this machine's processor" + ("" if gpus else "; torch finds no GPU")}


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise InputError(f"{name!r} is not a device. Use cpu, cuda, cuda:0,cuda:1, all or mps.") from None
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        found = f"{count} such device{'' if count == 1 else 's'}"
        raise InputError(f"The device {name} is not available: torch finds {found} here. Use --device cpu.")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device
