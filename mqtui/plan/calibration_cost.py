"""Estimate the time, memory and disk space of calibration from a model's headers."""

from collections.abc import Collection
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.errors import InputError, Problem
from mqtui.formats.tensors import ceil_div
from mqtui.plan import workload
from mqtui.plan.duration import Work, Workloads, runs_on_text
from mqtui.plan.machine import Machine, has_bf16_products
from mqtui.preset.methods import Needs
from mqtui.preset.model import Calibration

# The memory of a process that holds no model: with transformers, and with CUDA too.
_TRANSFORMERS_BYTES, CUDA_BYTES = 600_000_000, 2_500_000_000
FRAGMENTATION = 1.15


class Demand(NamedTuple):
    """What a plan asks of calibration for some modules."""

    modules: ModuleSet
    needs: Needs
    is_transformed: bool


class Peak(NamedTuple):
    host_bytes: int
    device_bytes: int


def process_peak(workloads: Workloads, on_device: float, on_host: float = 0) -> Peak:
    """The memory of a process whose tensors take this many bytes."""
    if not workloads.machine.gpu:
        return Peak(int(_TRANSFORMERS_BYTES + FRAGMENTATION * (on_device + on_host)), 0)
    # A tensor passes through the host's memory as it is read.
    on_host += workloads.footprint.embedding_bytes
    return Peak(int(CUDA_BYTES + FRAGMENTATION * on_host), int(FRAGMENTATION * on_device))


class CalibrationCost:
    def __init__(
        self, checkpoint: Checkpoint, settings: Calibration, demands: Collection[Demand], machine: Machine
    ) -> None:
        self._machine, self._on_cpu = machine, not machine.gpu
        self._workloads = Workloads(checkpoint, machine)
        footprint = self._footprint = self._workloads.footprint
        self._depth = self._workloads.depth
        on_text = [own for own in demands if runs_on_text(own.modules)]
        embeddings = [own for own in demands if own.modules[0].kind == "embedding" and own.needs]
        self._solved = [own.modules for own in (*on_text, *embeddings) if Needs.HESSIAN in own.needs]
        self._smoothed = [own.modules for own in on_text if own.is_transformed]
        self._guided_heights = [own.modules[0].shape[0] for own in on_text if Needs.GRADIENTS in own.needs]
        self._takes_gradients = bool(self._guided_heights or embeddings)

        try:
            shape = workload.text_shape(checkpoint, settings, self._on_cpu)
        except InputError:  # the plan reports it
            shape = settings.samples or 1, settings.sequence_length or 1
        self.sampling_problems: list[Problem] = []
        if settings.is_sampled:
            device = machine.device_name, machine.device_total_bytes
            self.sampling_problems = workload.check_self_sampling(checkpoint, shape, *device)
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

    def sampling_peak(self) -> Peak:
        if not self._samples:
            return Peak(0, 0)
        footprint, shape = self._footprint, self._sampled_shape
        size_bytes = footprint.resident_bytes(packed=not self._on_cpu)
        size_bytes += self._sampled_rows() * footprint.generated_row_bytes(shape[1])
        widens = self._on_cpu and not has_bf16_products()
        widens = widens and workload.samples_in_fp32(footprint, shape, self._machine.total_bytes)
        return process_peak(self._workloads, size_bytes * (2 if widens else 1) / FRAGMENTATION)

    def peak(self, solves: bool = True) -> Peak:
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
        return process_peak(self._workloads, footprint.embedding_bytes + on_device, held_bytes)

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

    def sampling_work(self) -> Work:
        if not self._samples:
            return Work()
        generating = self._workloads.generating(*self._sampled_shape, self._sampled_rows())
        return self._workloads.reading() + generating

    def work(self) -> Work:
        workloads, tokens = self._workloads, self._tokens
        forward = workloads.forward(tokens, self._length, self._batch_tokens)
        moving = workloads.moving_states(tokens)
        total = forward + moving * 2 + self.sampling_work()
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

    def elapsed_s(self) -> float:
        return self.work().elapsed_s(self._machine.speed())

    def shortage(self) -> tuple[int, str, int]:
        """Without room: the bytes that are needed, where, and the bytes that are there."""
        machine, peak = self._machine, self.peak()
        if peak.device_bytes > machine.device_free_bytes:
            return peak.device_bytes, machine.device_name, machine.device_free_bytes
        return peak.host_bytes, "this machine", machine.total_bytes
