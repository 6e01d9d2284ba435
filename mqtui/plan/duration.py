"""How long calibration takes, from the arithmetic that the model's shapes call for."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from math import ceil, prod
from typing import Self

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.formats.schemes import Scheme
from mqtui.plan.machine import Machine, Speed
from mqtui.plan.memory import Footprint

_DISK_BYTES_PER_S = 2e9
_PCIE_BYTES_PER_S = 10e9  # from and to pageable memory
_BLOCK_OPERATIONS, _EXPERT_OPERATIONS = 120, 10
_SEARCH_FLOPS = 400
"""The cost of the scale search for each weight, as the equivalent in fp32 matrix-product FLOPs."""


@dataclass(frozen=True)
class Work:
    flops: float = 0
    fp32_flops: float = 0
    memory_bytes: float = 0
    operations: float = 0
    transferred_bytes: float = 0
    """The bytes that are copied between the host and a GPU."""
    disk_bytes: float = 0

    def __add__(self, other: Self) -> "Work":
        return Work(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(factor * amount for amount in astuple(self)))

    def elapsed_s(self, speed: Speed) -> float:
        """The time if no two kinds of work overlap."""
        rates = speed.flops, speed.fp32_flops, speed.memory_bytes_per_s, 1 / speed.operation_s
        amounts = zip(astuple(self), (*rates, _PCIE_BYTES_PER_S, _DISK_BYTES_PER_S), strict=True)
        return float(sum(amount / rate for amount, rate in amounts))


def runs_on_text(module_set: ModuleSet) -> bool:
    """Whether these are linear layers that calibration's text passes through."""
    first = module_set[0]
    is_matrix = first.kind in ("linear", "conv1d") and len(first.shape) == 2
    return is_matrix and not first.place.mtp and first.role != "vision"


class Workloads:
    """The work of each step that runs a model, on one machine."""

    def __init__(self, checkpoint: Checkpoint, machine: Machine) -> None:
        self.footprint, self.machine = Footprint.of(checkpoint), machine
        self.depth = max(checkpoint.layer_count, 1)
        self._block_weights = self._head_weights = expert_projections = 0
        for module_set in filter(runs_on_text, checkpoint.module_sets):
            first = module_set[0]
            if first.layer is None:
                self._head_weights += prod(first.shape)
            else:
                self._block_weights += prod(first.shape) * self.active(module_set)
            if first.role == "moe.routed":
                expert_projections += len(module_set)
        self._experts = expert_projections // 3

    def active(self, module_set: ModuleSet) -> int:
        """How many of the modules one token passes through."""
        is_routed = module_set[0].role == "moe.routed"
        return min(self.footprint.experts_per_token, len(module_set)) if is_routed else len(module_set)

    def reading(self) -> Work:
        """Read all the weights once. The page cache holds the checkpoint if there is room."""
        size_bytes = self.footprint.stored_bytes
        return Work(
            memory_bytes=2 * size_bytes,
            transferred_bytes=size_bytes if self.machine.gpu else 0,
            disk_bytes=size_bytes if 2 * size_bytes > self.machine.free_bytes else 0,
        )

    def moving_states(self, tokens: int) -> Work:
        """Copy each block's hidden states once, to or from the host."""
        size_bytes = self.depth * tokens * self.footprint.token_bytes
        return Work(transferred_bytes=size_bytes) if self.machine.gpu else Work(memory_bytes=size_bytes)

    def forward(self, tokens: int, length: int, batch_tokens: int) -> Work:
        """A pass through the loaded blocks. A CPU's attention is no quicker in 16 bits."""
        attention = tokens * self.depth * length * self.footprint.token_bytes * 2
        return Work(
            flops=2 * tokens * self._block_weights + (attention if self.machine.gpu else 0),
            fp32_flops=0 if self.machine.gpu else attention,
            memory_bytes=tokens * self.depth * self.footprint.block_token_bytes * 2,
            operations=ceil(tokens / batch_tokens) * self._operations(self._experts),
        )

    def head(self, tokens: int) -> Work:
        return Work(
            flops=2 * tokens * self._head_weights, memory_bytes=tokens * self.footprint.vocabulary * 16
        )

    def generating(self, rows: int, length: int, batch_rows: int) -> Work:
        """Every position of every batch reads the weights that it uses, and the cache."""
        footprint, steps = self.footprint, ceil(rows / batch_rows) * length
        used = 1.0
        if self._experts:
            used = min(1.0, batch_rows * self._block_weights * 2 / max(footprint.dense_bytes, 1))
        cache_bytes = rows * length**2 / 2 * footprint.cache_token_bytes
        return self.head(rows * length) + Work(
            flops=2 * rows * length * self._block_weights,
            memory_bytes=steps * used * footprint.dense_bytes + cache_bytes * (1 if self.machine.gpu else 4),
            operations=steps * self._operations(used * self._experts),
        )

    def solving(self, module_sets: Collection[ModuleSet], tokens: int) -> Work:
        """GPTQ's Hessians, cross terms, factors and rounding, as if no modules shared their input."""
        total = Work()
        for module_set in module_sets:
            rows, columns = module_set[0].shape
            products = tokens * self.active(module_set) * columns * (columns + 2 * min(rows, columns))
            each = columns**3 / 3 + 3 * rows * columns**2 + 4 * _SEARCH_FLOPS * rows * columns
            total += Work(
                flops=products, fp32_flops=len(module_set) * each, operations=len(module_set) * 100 + columns
            )
        return total

    def _operations(self, experts: float) -> float:
        return self.depth * _BLOCK_OPERATIONS + experts * _EXPERT_OPERATIONS


def searching(weights: int, scheme: Scheme | None = None) -> Work:
    """A table of levels, as IQ4 has, takes twice as long to search as even steps."""
    is_table = scheme and scheme.definition.type == "table"
    return Work(fp32_flops=_SEARCH_FLOPS * weights * (2 if is_table else 1))
