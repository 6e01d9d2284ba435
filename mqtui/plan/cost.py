"""Estimate a plan's time, memory and disk space from its headers, and check that this machine has them."""

import os
from collections.abc import Collection
from math import prod
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import ModuleSet
from mqtui.errors import InputError, Problem
from mqtui.formats.tensors import ceil_div
from mqtui.plan import workload
from mqtui.plan.destination import missing_shards
from mqtui.plan.duration import Work, Workloads, runs_on_text, searching
from mqtui.plan.machine import Machine, has_bf16_products, this_machine
from mqtui.plan.plan import Plan
from mqtui.preset.methods import Needs
from mqtui.text import duration_text, size_text

# The memory of a process that holds no model: with torch, with transformers as well, and with CUDA too.
_TORCH_BYTES, _TRANSFORMERS_BYTES, _CUDA_BYTES = 450_000_000, 600_000_000, 2_500_000_000
_TORCH_START_S, _TRANSFORMERS_START_S = 2.5, 6.0
_STREAMING_DEVICE_BYTES = 500_000_000
_FRAGMENTATION = 1.15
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


class _Peak(NamedTuple):
    host_bytes: int
    device_bytes: int


def _peak(workloads: Workloads, on_device: float, on_host: float = 0) -> _Peak:
    """The memory of a process whose tensors take this many bytes."""
    if not workloads.machine.gpu:
        return _Peak(int(_TRANSFORMERS_BYTES + _FRAGMENTATION * (on_device + on_host)), 0)
    # A tensor passes through the host's memory as it is read.
    on_host += workloads.footprint.embedding_bytes
    return _Peak(int(_CUDA_BYTES + _FRAGMENTATION * on_host), int(_FRAGMENTATION * on_device))


def cost_of(plan: Plan, machine: Machine | None = None, *, smoke: bool = True) -> Cost:
    machine = machine or this_machine()
    workloads = Workloads(plan.checkpoint, machine)
    quantized = (entry for entry in plan.entries if entry.action == "quantize")
    work = workloads.reading() + Work(disk_bytes=2 * plan.tensor_bytes)
    work += searching(sum(prod(entry.module.shape) * len(entry.modules) for entry in quantized))
    peaks = [_Peak(_CUDA_BYTES, _STREAMING_DEVICE_BYTES) if machine.gpu else _Peak(_TORCH_BYTES, 0)]
    disk_bytes = plan.tensor_bytes + sum(missing_shards(plan).values())
    smoke = smoke and workloads.footprint.running_bytes() <= max(
        machine.device_free_bytes, machine.free_bytes
    )
    if smoke:
        work += _smoke_work(plan, workloads)
        peaks.append(_smoke_peak(plan, workloads))
    if plan.needs_calibration:
        calibration = _CalibrationCost(plan, machine)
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


def _smoke_work(plan: Plan, workloads: Workloads) -> Work:
    """The original and the output each answer the prompts and score the text."""
    answers = workloads.generating(len(plan.preset.smoke.prompts), plan.preset.smoke.max_new_tokens, 1)
    scoring = workloads.forward(_SMOKE_TOKENS, _SMOKE_LENGTH, _SMOKE_LENGTH) + workloads.head(_SMOKE_TOKENS)
    return (workloads.reading() * 2 + answers + scoring) * 2


def _smoke_peak(plan: Plan, workloads: Workloads) -> _Peak:
    """transformers holds the output both packed and decoded."""
    footprint = workloads.footprint
    logits_bytes = _SMOKE_TOKENS * 3 * footprint.vocabulary
    if footprint.running_bytes() <= workloads.machine.device_free_bytes:
        return _peak(workloads, (footprint.dense_bytes + plan.tensor_bytes) / _FRAGMENTATION, logits_bytes)
    return _peak(workloads, plan.tensor_bytes, footprint.dense_bytes / _FRAGMENTATION + logits_bytes)


def scratch_bytes(plan: Plan, device: str = "auto") -> int:
    """The size of the files that calibration keeps beside the output while it runs."""
    return _CalibrationCost(plan, this_machine(device)).scratch_bytes() if plan.needs_calibration else 0


def check_machine(plan: Plan, machine: Machine | None = None) -> list[Problem]:
    """Check for the calibration file, and for the memory of the steps that cannot be skipped or shrunk."""
    machine = machine or this_machine()
    needed, problems = _TORCH_BYTES, []
    if plan.needs_calibration:
        if (path := plan.preset.calibration_file) and not os.path.exists(path):  # noqa: PTH110
            cause = f"The calibration file {path} does not exist."
            remedy = "Paths start at the preset's folder."
            return [Problem("error", cause, remedy, code="calibration-file-missing", where=str(path))]
        try:
            workload.text_shape(plan.checkpoint, plan.preset.calibration, not machine.gpu)
        except InputError as error:
            return list(error.problems)
        calibration = _CalibrationCost(plan, machine)
        if not calibration.has_room():
            return [calibration.refusal()]
        needed, problems = calibration.peak().host_bytes, calibration.sampling_problems
        if not machine.gpu:
            needed = max(needed, calibration.sampling_peak().host_bytes)
    if needed > machine.free_bytes:
        cause = f"The job may need {size_text(needed)} of memory and {size_text(machine.free_bytes)} is free."
        return [*problems, Problem("warning", cause, "Close other programs.", code="little-memory")]
    return problems


class _CalibrationCost:
    def __init__(self, plan: Plan, machine: Machine) -> None:
        self._plan, self._machine, self._on_cpu = plan, machine, not machine.gpu
        self._workloads = Workloads(plan.checkpoint, machine)
        self._footprint, self._depth = self._workloads.footprint, self._workloads.depth
        on_text = [entry for entry in plan.entries if runs_on_text(entry.modules)]
        self._solved = [entry.modules for entry in on_text if Needs.HESSIAN in entry.needs]
        self._smoothed = [entry.modules for entry in on_text if entry.transform]
        self._guided_heights = [entry.module.shape[0] for entry in on_text if Needs.GRADIENTS in entry.needs]
        self._takes_gradients = bool(self._guided_heights) or any(
            entry.is_calibrated for entry in plan.entries if entry.module.kind == "embedding"
        )

        settings, footprint = plan.preset.calibration, self._footprint
        try:
            shape = workload.text_shape(plan.checkpoint, settings, self._on_cpu)
        except InputError:  # `check_machine` reports it
            shape = settings.samples or 1, settings.sequence_length or 1
        self.sampling_problems: list[Problem] = []
        if settings.is_sampled:
            device = machine.device_name, machine.device_total_bytes
            self.sampling_problems = workload.check_self_sampling(footprint, shape, *device)
        self._samples = settings.is_sampled and not self.sampling_problems
        """Whether the model generates its own text."""
        rows, length = shape
        self._sampled_shape = shape if settings.sequence_length else (2 * rows, ceil_div(length, 2))

        is_builtin = settings.is_builtin or self.sampling_problems
        tokens = min(rows * length, workload.BUILTIN_TOKENS) if is_builtin else rows * length
        batch_rows = workload.batch_rows(footprint, length, machine.device_free_bytes, self._on_cpu)
        self._tokens, self._length = tokens, length
        self._batch_tokens = min(tokens, length * batch_rows)
        self._gradient_tokens = length * workload.gradient_rows(ceil_div(tokens, length), length)
        self._state_bytes = tokens * footprint.token_bytes
        self._checkpoint_bytes = self._gradient_tokens * footprint.token_bytes
        self._spills = workload.spills(footprint, tokens, machine.free_bytes)

    def _sampled_rows(self) -> int:
        (samples, length), footprint = self._sampled_shape, self._footprint
        room_bytes = self._machine.device_free_bytes - footprint.resident_bytes(packed=not self._on_cpu)
        row_bytes = footprint.generated_row_bytes(length)
        return min(samples, workload.sampled_rows(row_bytes, room_bytes, self._on_cpu))

    def sampling_peak(self) -> _Peak:
        if not self._samples:
            return _Peak(0, 0)
        footprint, shape = self._footprint, self._sampled_shape
        size_bytes = footprint.resident_bytes(packed=not self._on_cpu)
        size_bytes += self._sampled_rows() * footprint.generated_row_bytes(shape[1])
        widens = self._on_cpu and not has_bf16_products()
        widens = widens and workload.samples_in_fp32(footprint, shape, self._machine.total_bytes)
        return _peak(self._workloads, size_bytes * (2 if widens else 1) / _FRAGMENTATION)

    def peak(self, solves: bool = True) -> _Peak:
        """Without `solves`, the peak if `imatrix` replaced `gptq` and `guided`."""
        footprint, solved = self._footprint, self._solved if solves else []
        batch_bytes = self._batch_tokens * footprint.block_token_bytes
        head_bytes = footprint.vocabulary * footprint.token_bytes
        solvers = [self._solver_bytes(module_set, batch_bytes) for module_set in (*solved, *self._smoothed)]
        working_bytes = max(solvers, default=batch_bytes)
        on_device = footprint.block_bytes + working_bytes + self._expert_hessian_bytes(solved)
        if self._takes_gradients and solves:
            logits = workload.logit_positions(footprint.vocabulary, self._on_cpu) * footprint.vocabulary
            guide_bytes = 4 * self._guide_numbers() // self._depth
            backward_bytes = footprint.block_bytes + batch_bytes + guide_bytes
            on_device = max(on_device, head_bytes + 12 * logits, backward_bytes)
        held_bytes = 0 if self._spills else self._held_bytes(solved)
        return _peak(self._workloads, footprint.embedding_bytes + on_device, held_bytes)

    def _held_bytes(self, solved: Collection[ModuleSet]) -> int:
        """The activations on the host. AWQ keeps its layers' inputs, and GPTQ on a CPU keeps the widest."""
        kept = [*self._smoothed, *(solved if self._on_cpu else ())]
        widest = max((own[0].shape[1] * self._workloads.active(own) for own in kept), default=0)
        copies = workload.HELD_STATES if solved or self._smoothed else 2
        return copies * self._state_bytes + 2 * widest * self._tokens

    def _solver_bytes(self, module_set: ModuleSet, batch_bytes: int) -> int:
        """A Hessian and the cross term of asymmetric calibration, with the largest temporary buffers."""
        rows, columns = module_set[0].shape
        hessian, cross_term = 4 * columns**2, 4 * min(rows, columns) * columns
        rounding = cross_term + 16 * min(2 * rows * columns * len(module_set), workload.SOLVED_WEIGHTS)
        whole_head = 8 * rows * columns if module_set[0].layer is None else 0
        return hessian + cross_term + max(batch_bytes, hessian, 3 * cross_term, rounding, whole_head)

    @staticmethod
    def _expert_hessian_bytes(solved: Collection[ModuleSet]) -> int:
        """`gate_proj` and `up_proj` share a Hessian, so each input width counts once for an expert."""
        sizes = {own[0].shape[1]: len(own) for own in solved if own[0].role == "moe.routed"}
        hessian_bytes = sum(4 * columns**2 * count for columns, count in sizes.items())
        return 2 * min(hessian_bytes, workload.EXPERT_HESSIAN_BYTES)

    def _guide_numbers(self) -> int:
        return workload.guide_numbers(self._guided_heights, workload.guide_rows(self._guided_heights))

    def scratch_bytes(self) -> int:
        activations = (4 if self._solved else 2) * self._state_bytes  # the saved state, and the one before it
        if self._spills:
            activations += self._held_bytes(self._solved)
        if self._takes_gradients and workload.checkpoints_go_to_disk(self._depth, self._checkpoint_bytes):
            activations = max(activations, self._depth * self._checkpoint_bytes)
        return activations + 2 * self._guide_numbers()

    def work(self) -> Work:
        workloads, tokens = self._workloads, self._tokens
        forward = workloads.forward(tokens, self._length, self._batch_tokens)
        moving = workloads.moving_states(tokens)
        total = forward + moving * 2
        if self._samples:
            total += workloads.reading() + workloads.generating(*self._sampled_shape, self._sampled_rows())
        if self._smoothed:
            total += forward + moving * 8 + workloads.solving(self._smoothed, tokens) * 4
        if self._solved:
            # Only a CPU skips the finished parts of a block.
            passes = 1 if self._on_cpu else 3
            total += forward * passes + moving * 18 + workloads.solving(self._solved, tokens)
        if self._takes_gradients:
            schedule = workload.backward_schedule(self._depth, self._checkpoint_bytes)
            runs = sum(map(len, schedule)) / self._depth
            backward = forward * (runs + 2.2) + moving * 2 * (runs + 1) + workloads.head(tokens) * 2
            backward += Work(flops=1.2 * tokens * self._guide_numbers())
            total += backward * (self._gradient_tokens / tokens) + workloads.reading() * (runs + 1)
        return total

    def has_room(self, solves: bool = True) -> bool:
        machine, peak = self._machine, self.peak(solves)
        return peak.host_bytes <= machine.total_bytes and peak.device_bytes <= machine.device_free_bytes

    def refusal(self) -> Problem:
        machine, peak = self._machine, self.peak()
        needed, where, total_bytes = peak.host_bytes, "this machine", machine.total_bytes
        if peak.device_bytes > machine.device_free_bytes:
            needed, where, total_bytes = peak.device_bytes, machine.device_name, machine.device_free_bytes
        fits_imatrix = self.has_room(solves=False)
        remedy = 'Use method = "imatrix".' if fits_imatrix else 'Use method = "mse", with no static scales.'
        on_cpu = bool(machine.gpu) and _CalibrationCost(self._plan, machine._replace(gpu=None)).has_room()
        return Problem(
            "error",
            f"Calibration needs {size_text(needed)} of memory, and {where} has {size_text(total_bytes)}.",
            f"{remedy} Or calibrate on the CPU, which has the room but is far slower." if on_cpu else remedy,
            code="no-memory-to-calibrate",
            where=where,
            options=("device",) if on_cpu else (),
        )
