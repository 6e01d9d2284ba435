"""The job that proves what this machine can do, and its report as text for a bug report."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from textwrap import wrap
from typing import Literal

from mqtui.engine.hardware.report import CacheReport, DeviceReport, DoctorReport, KernelReport
from mqtui.errors import JobError
from mqtui.events import Emit
from mqtui.jobs.redaction import redacted, without_secrets
from mqtui.jobs.request import Request
from mqtui.text import counted, printable, size_text

_WIDTH = 74
"""What a pane of the app has at 80 columns."""
_INDENT = 10


class DoctorRequest(Request[DoctorReport], frozen=True):
    kind: Literal["doctor"] = "doctor"

    @property
    def title(self) -> str:
        return "Doctor"

    def summary(self, result: DoctorReport) -> str:
        return _conclusion(result)

    def _perform(self, emit: Emit) -> DoctorReport:
        try:
            from mqtui.engine.hardware.doctor import examine
        except (ImportError, OSError) as error:
            cause = without_secrets(f"A library that mqtui needs cannot be loaded: {error}.")
            raise JobError(cause, "Install it again.", code="broken-install", result={"ok": False}) from None
        return self.parse_result(redacted(examine(emit).model_dump()))


def report_text(result: DoctorReport) -> str:
    """Plain lines, the same from the command line and from the app."""
    versions = [f"{name}=={version}" for name, version in result.versions.items() if version]
    facts = [
        ("System", result.system),
        ("Versions", " ".join(versions)),
        ("Compiler", result.compiler or "none found"),
        ("Hub", result.hub),
        *(("Device", _device_text(device)) for device in result.devices),
        *(("Cache", _cache_text(cache)) for cache in result.caches),
    ]
    lines = [
        *(_labelled(*fact) for fact in facts),
        "",
        "Kernels, each checked against the reference, in GB/s of BF16 weights:",
        *_aligned(list(_kernel_rows(result.kernels))),
        "",
        *(
            _labelled(problem["severity"], f"{problem['message']} [{problem['code']}]")
            for problem in result.problems
        ),
        _labelled("Result", _conclusion(result)),
    ]
    return printable("\n".join(lines))


def _conclusion(result: DoctorReport) -> str:
    failures = sum(problem["severity"] == "error" for problem in result.problems)
    return "all checks passed" if result.ok else f"{counted(failures, 'check')} failed"


def _labelled(label: str, text: str) -> str:
    lines = wrap(text, _WIDTH - _INDENT, break_long_words=False, break_on_hyphens=False)
    return label.ljust(_INDENT) + ("\n" + " " * _INDENT).join(lines)


def _device_text(device: DeviceReport) -> str:
    capability = f", capability {device.capability}" if device.capability else ""
    memory = f"{size_text(device.free_bytes)} of {size_text(device.total_bytes)} free"
    return f"{device.device}: {device.name}{capability}, {memory}"


def _cache_text(cache: CacheReport) -> str:
    room = f"{size_text(cache.free_bytes)} free" if cache.writable else "read-only"
    return f"{cache.name} in {cache.path}: {size_text(cache.size_bytes)}, {room}"


def _kernel_rows(kernels: list[KernelReport]) -> Iterator[list[str]]:
    formats = list(dict.fromkeys(trial.format for trial in kernels))
    yield ["", *formats, "copy"]
    for (device, backend), own in groupby(kernels, attrgetter("device", "backend")):
        trials = list(own)
        rates = [f"{trial.gb_per_s:.4g}" if trial.agrees else "FAILED" for trial in trials]
        copies = [trial.copy_gb_per_s for trial in trials if trial.copy_gb_per_s]
        yield [f"{device} {backend}", *rates, f"{max(copies):.4g}" if copies else ""]


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
