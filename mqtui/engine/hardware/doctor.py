"""What this machine can do, proven by running it. Nothing in the report is secret or names the user."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

import httpx2
import torch
from huggingface_hub import constants, get_session, get_token
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mqtui.engine.hardware.checked import c_compiler
from mqtui.engine.hardware.devices import FAST_BACKENDS, selected
from mqtui.engine.hardware.kernel_trials import try_format
from mqtui.engine.hardware.memory import memory_of
from mqtui.engine.hardware.report import CacheReport, DeviceReport, DoctorReport, KernelReport
from mqtui.errors import Problem, errors_in, worst_first
from mqtui.events import Emit, Progress, discard
from mqtui.formats.registry import written_formats
from mqtui.locations import cache_folder, data_folder
from mqtui.text import error_text, size_text

_PACKAGES = (
    "mqtui",
    "torch",
    "triton",
    "llvmlite",
    "transformers",
    "compressed-tensors",
    "huggingface-hub",
    "hf-xet",
    "datasets",
    "textual",
)
_LITTLE_DISK_BYTES = 10_000_000_000
_HUB_TIMEOUT_S = 5


def examine(emit: Emit = discard) -> DoctorReport:
    """The report of `mqtui doctor`. Only a device or a kernel that fails is an error."""
    problems: list[Problem] = []
    devices = list(_devices(problems))
    hub, caches = _hub_login(problems), list(_caches(problems))
    kernels = list(_kernels([torch.device(own.device) for own in devices], problems, emit))
    return DoctorReport(
        ok=not errors_in(problems),
        system=f"{platform.platform()}, {torch.backends.cpu.get_cpu_capability()}",
        versions=_versions(),
        compiler=_without_home(c_compiler() or "") or None,
        devices=devices,
        hub=hub,
        caches=caches,
        kernels=kernels,
        problems=[
            {
                key: _without_home(value) if isinstance(value, str) else value
                for key, value in problem.json().items()
            }
            for problem in worst_first(problems)
        ],
    )


def _versions() -> dict[str, str | None]:
    installed = {
        name: next((found.version for found in distributions(name=name)), None) for name in _PACKAGES
    }
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return {"python": platform.python_version()} | installed | toolkits


def _devices(problems: list[Problem]) -> Iterator[DeviceReport]:
    def described(device: torch.device, name: str, capability: str | None = None) -> DeviceReport:
        return DeviceReport(
            device=str(device), name=name, capability=capability, **memory_of(device)._asdict()
        )

    yield described(torch.device("cpu"), f"{platform.machine()}, {os.cpu_count()} cores")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        try:
            with selected(device):
                gpu = torch.cuda.get_device_properties(device)
                yield described(device, gpu.name, f"{gpu.major}.{gpu.minor}")
        except RuntimeError as error:
            cause = f"The device {device} does not answer ({error_text(error)})."
            remedy = "Check with nvidia-smi that the driver runs and that no other program holds the card."
            problems.append(Problem("error", cause, remedy, code="device-fault", where=str(device)))
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        cause = f"An NVIDIA driver is installed, but torch {torch.__version__} finds no GPU."
        remedy = "Install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES."
        problems.append(Problem("warning", cause, remedy, code="gpu-not-found"))


def _hub_login(problems: list[Problem]) -> str:
    if constants.HF_HUB_OFFLINE:
        return "offline"
    if not get_token():
        return "not logged in"
    try:
        address = f"{constants.ENDPOINT}/api/whoami-v2"
        status = get_session().get(address, headers=build_hf_headers(), timeout=_HUB_TIMEOUT_S).status_code
    except (httpx2.HTTPError, ValueError):  # its message could quote the token
        status = None
    if status == 200:
        return "logged in"
    if status == 401:
        remedy = "Run `hf auth login`, or correct HF_TOKEN."
        problems.append(Problem("warning", "The Hub refuses your token.", remedy, code="hub-token-refused"))
        return "token refused"
    remedy = "Check the network and HF_ENDPOINT. Local and cached models work without it."
    problems.append(Problem("warning", "The Hub does not answer.", remedy, code="hub-unreachable"))
    return "unreachable"


def _caches(problems: list[Problem]) -> Iterator[CacheReport]:
    folders = {
        "models": (Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE"),
        "measurements": (cache_folder(), "XDG_CACHE_HOME"),
        "history": (data_folder(), "XDG_DATA_HOME"),
    }
    for name, (folder, variable) in folders.items():
        existing = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
        free_bytes, writable = shutil.disk_usage(existing).free, os.access(existing, os.W_OK)
        remedy = f"Point {variable} to another folder."
        if not writable:
            cause = f"{folder} cannot be written."
            problems.append(Problem("warning", cause, remedy, code="cache-read-only", where=str(folder)))
        elif name == "models" and free_bytes < _LITTLE_DISK_BYTES:
            cause = f"The disk of {folder} has only {size_text(free_bytes)} free for models."
            problems.append(Problem("warning", cause, remedy, code="little-disk", where=str(folder)))
        files = (Path(parent, file) for parent, _, files in os.walk(folder) for file in files)
        yield CacheReport(
            name=name,
            path=_without_home(str(folder)),
            size_bytes=sum(path.lstat().st_size for path in files if os.path.lexists(path)),
            free_bytes=free_bytes,
            writable=writable,
        )


def _kernels(devices: list[torch.device], problems: list[Problem], emit: Emit) -> Iterator[KernelReport]:
    trials = [
        (format, backend, device)
        for device in devices
        for backend in (FAST_BACKENDS[device.type], "reference")
        for format in written_formats(None).values()
    ]
    for done, trial in enumerate(trials, 1):
        row, failures = try_format(*trial)
        problems += failures
        emit(Progress(label="Trying kernels", done=done, total=len(trials), unit="formats"))
        yield row


def _without_home(text: str) -> str:
    home = str(Path.home())
    return text.replace(home + os.sep, "~" + os.sep) if len(home) > 1 else text
