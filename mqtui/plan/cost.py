"""Estimate a plan's time, memory and disk space from its headers, and check that this machine has them."""

import os
from collections import Counter
from math import prod
from typing import NamedTuple

from mqtui.errors import InputError, Problem
from mqtui.formats.schemes import Scheme
from mqtui.plan import workload
from mqtui.plan.calibration_cost import CUDA_BYTES, FRAGMENTATION, CalibrationCost, Demand, Peak, process_peak
from mqtui.plan.destination import missing_shards
from mqtui.plan.duration import Work, Workloads, searching
from mqtui.plan.machine import Machine, this_machine
from mqtui.plan.plan import Plan
from mqtui.plan.runnable import needs_own_code
from mqtui.preset.methods import UNCALIBRATED
from mqtui.text import duration_text, size_text

_TORCH_BYTES = 450_000_000  # of a process that has imported torch, and holds no model
_TORCH_START_S, _TRANSFORMERS_START_S = 2.5, 6.0
_STREAMING_DEVICE_BYTES = 500_000_000
_SMOKE_TOKENS, _SMOKE_LENGTH = 2048, 128


class Cost(NamedTuple):
    """Estimates for this machine. The bytes are peaks, and the time leaves out any download."""

    elapsed_s: float
    host_bytes: int
    device_bytes: int
    """The GPU's memory, which is zero without one."""
    disk_bytes: int
    """The output, what is still to be downloaded, and calibration's own files."""

    @property
    def text(self) -> str:
        on_gpu = f", {size_text(self.device_bytes)} on the GPU" if self.device_bytes else ""
        memory, disk = size_text(self.host_bytes), size_text(self.disk_bytes)
        return f"{duration_text(self.elapsed_s)}, {memory} of memory{on_gpu}, {disk} of disk"


def cost_of(plan: Plan, machine: Machine | None = None, *, smoke: bool = True) -> Cost:
    machine = machine or plan.machine
    workloads = Workloads(plan.checkpoint, machine)
    work = workloads.reading() + Work(disk_bytes=2 * plan.tensor_bytes)
    weights = Counter[Scheme | None]()
    for entry in (own for own in plan.entries if own.action == "quantize"):
        weights[entry.scheme] += prod(entry.module.shape) * len(entry.modules)
    work = sum((searching(count, scheme) for scheme, count in weights.items()), work)
    peaks = [Peak(CUDA_BYTES, _STREAMING_DEVICE_BYTES) if machine.gpu else Peak(_TORCH_BYTES, 0)]
    disk_bytes = plan.tensor_bytes + sum(missing_shards(plan).values())
    if smoke:
        is_whole = workloads.footprint.running_bytes() <= max(machine.device_free_bytes, machine.free_bytes)
        peak = _smoke_peak(plan, workloads, is_whole)
        if is_whole or peak.host_bytes <= machine.total_bytes:  # or else the test is skipped
            work += _smoke_work(plan, workloads, is_whole)
            peaks.append(peak)
    if plan.needs_calibration:
        calibration = _calibration_cost(plan, machine)
        work += calibration.work()
        peaks += [calibration.peak(), calibration.sampling_peak()]
        disk_bytes += calibration.scratch_bytes()
    start_s = _TRANSFORMERS_START_S if smoke or plan.needs_calibration or machine.gpu else _TORCH_START_S
    return Cost(
        elapsed_s=round(start_s + work.elapsed_s(machine.speed()), 1),
        host_bytes=max(peak.host_bytes for peak in peaks),
        device_bytes=max(peak.device_bytes for peak in peaks),
        disk_bytes=disk_bytes,
    )


def method_times(plan: Plan, machine: Machine | None = None, *, smoke: bool = True) -> dict[str, float]:
    """The job's seconds by its own methods and, if `auto` calibrates, by the quick method too."""
    times = {" and ".join(plan.methods): cost_of(plan, machine, smoke=smoke).elapsed_s}
    if plan.auto and plan.auto.method != UNCALIBRATED:
        times[UNCALIBRATED] = cost_of(plan.with_method(UNCALIBRATED), machine, smoke=smoke).elapsed_s
    return times


def method_text(plan: Plan, *, smoke: bool = True) -> str:
    """The method and the job's time, with the quicker choice and why no better one was taken."""
    (methods, elapsed_s), *quicker = method_times(plan, smoke=smoke).items()
    sentences = [f"Method: {methods or 'none'}, {duration_text(elapsed_s)}."]
    sentences += [f"Quicker but less accurate: {name}, {duration_text(own_s)}." for name, own_s in quicker]
    return " ".join([*sentences, plan.auto.reason if plan.auto else ""]).rstrip()


def _smoke_work(plan: Plan, workloads: Workloads, is_whole: bool) -> Work:
    """The original and the output each score the text. If they fit in memory whole, they also answer."""
    scoring = workloads.forward(_SMOKE_TOKENS, _SMOKE_LENGTH, _SMOKE_LENGTH) + workloads.head(_SMOKE_TOKENS)
    if not is_whole:
        return (workloads.reading() + scoring * (1 if workloads.machine.gpu else 0.5)) * 2
    answers = workloads.generating(len(plan.preset.smoke.prompts), plan.preset.smoke.max_new_tokens, 1)
    return (workloads.reading() * 2 + answers + scoring) * 2


def _smoke_peak(plan: Plan, workloads: Workloads, is_whole: bool) -> Peak:
    """transformers holds a whole output both packed and decoded. A larger one is run a block at a time."""
    footprint = workloads.footprint
    logits_bytes = _SMOKE_TOKENS * 3 * footprint.vocabulary
    if not is_whole:
        return process_peak(workloads, footprint.streaming_bytes())
    if footprint.running_bytes() <= workloads.machine.device_free_bytes:
        return process_peak(
            workloads, (footprint.dense_bytes + plan.tensor_bytes) / FRAGMENTATION, logits_bytes
        )
    return process_peak(workloads, plan.tensor_bytes, footprint.dense_bytes / FRAGMENTATION + logits_bytes)


def scratch_bytes(plan: Plan, device: str = "auto") -> int:
    """The size of the files that calibration keeps beside the output while it runs."""
    return _calibration_cost(plan, this_machine(device)).scratch_bytes() if plan.needs_calibration else 0


def check_machine(plan: Plan, machine: Machine | None = None) -> list[Problem]:
    """Check for the calibration file, and for the memory of the steps that cannot be skipped or shrunk."""
    machine = machine or plan.machine
    needed, problems = _TORCH_BYTES, []
    if plan.needs_calibration:
        if (path := plan.preset.calibration_file) and not os.path.exists(path):  # noqa: PTH110
            cause = f"The calibration file {path} does not exist."
            remedy = "Paths start at the preset's folder."
            return [Problem("error", cause, remedy, code="calibration-file-missing", where=str(path))]
        if needs_own_code(plan.checkpoint) and not machine.trusts_code:
            cause = f"Calibrating {plan.checkpoint.name} means running the Python code that comes with it."
            remedy, options = "Read that code, then choose to trust it.", ("trust_remote_code",)
            return [Problem("error", cause, remedy, code="untrusted-code", options=options)]
        try:
            workload.text_shape(plan.checkpoint, plan.preset.calibration, not machine.gpu)
        except InputError as error:
            return list(error.problems)
        calibration = _calibration_cost(plan, machine)
        if not calibration.has_room():
            return [_no_room(plan, calibration, machine)]
        needed, problems = calibration.peak().host_bytes, calibration.sampling_problems
        if not machine.gpu:
            needed = max(needed, calibration.sampling_peak().host_bytes)
    if needed > machine.free_bytes:
        cause = f"The job may need {size_text(needed)} of memory and {size_text(machine.free_bytes)} is free."
        return [*problems, Problem("warning", cause, "Close other programs.", code="little-memory")]
    return problems


def _calibration_cost(plan: Plan, machine: Machine) -> CalibrationCost:
    demands = [Demand(entry.modules, entry.needs, bool(entry.transform)) for entry in plan.entries]
    return CalibrationCost(plan.checkpoint, plan.preset.calibration, demands, machine)


def _no_room(plan: Plan, calibration: CalibrationCost, machine: Machine) -> Problem:
    needed_bytes, where, total_bytes = calibration.shortage()
    fits_imatrix = calibration.has_room(solves=False)
    remedy = 'Use method = "imatrix".' if fits_imatrix else 'Use method = "mse", with no static scales.'
    on_cpu = bool(machine.gpu) and _calibration_cost(plan, machine._replace(gpu=None)).has_room()
    return Problem(
        "error",
        f"Calibration needs {size_text(needed_bytes)} of memory, and {where} has {size_text(total_bytes)}.",
        f"{remedy} Or calibrate on the CPU, which has the room but is far slower." if on_cpu else remedy,
        code="no-memory-to-calibrate",
        where=where,
        options=("device",) if on_cpu else (),
    )
