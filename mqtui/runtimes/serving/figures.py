"""How a served model divides the memory of a GPU or of RAM, and the context that leaves room for."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import Problem
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import Gpu
from mqtui.runtimes.serving import llama_cpp
from mqtui.runtimes.serving.architecture import Architecture
from mqtui.runtimes.serving.cache import Cache
from mqtui.runtimes.serving.reserve import Batch, activation_bytes, default_batch, reserve_bytes
from mqtui.text import counted

USUAL_CONTEXT = 8192
"""The context length to assume if neither the user nor the model states one."""


@dataclass(frozen=True, eq=False)
class Serving:
    """Bytes are those of one GPU, at the `least_batch`. A figure is None where it is unknown."""

    target: Serve
    gpu: Gpu | None
    model: Architecture
    inventory: Inventory
    value_bytes: int
    """The size of the dtype that the model runs in."""
    weights_bytes: int | None
    cache: Cache | llama_cpp.LlamaCppCache | None
    is_fp8_cache: bool
    is_checked: bool
    """Whether the family's figures were checked against the runtime's own."""
    problems: tuple[Problem, ...] = ()
    draft_problems: tuple[Problem, ...] = ()
    """Why the GPUs cannot split the MTP head. The model serves without it."""
    alternatives: str = ""
    """If it does not fit, a sentence on the other targets that these weights would fit."""
    draft_tokens: int = 0
    """The tokens that the MTP head proposes at each step, if its draft model is counted."""

    @property
    def model_context(self) -> int | None:
        return self.model.max_context

    @property
    def default_batch(self) -> Batch:
        return default_batch(self.model, self.gpu)

    @property
    def least_batch(self) -> Batch:
        """The default of small cards, to which the command lowers a large card's where it must."""
        return default_batch(self.model, None)

    def _reserve_with(self, batch: Batch) -> int | None:
        sampled = batch._replace(sequences=batch.sequences * (1 + self.draft_tokens))
        peak_bytes = activation_bytes(self.model, self.target.gpus, sampled, self.value_bytes)
        return reserve_bytes(self.gpu, self.target.gpus, peak_bytes) if self.gpu else None

    def room_with(self, batch: Batch) -> int | None:
        """What the weights and the reserve leave for the cache."""
        if not self.gpu or self.weights_bytes is None:
            return None
        return self.gpu.memory_bytes - (self._reserve_with(batch) or 0) - self.weights_bytes

    def _cache_bytes(self, context: int, batch: Batch) -> int:
        return self.cache.sequence_bytes(context, batch.tokens) * self.target.sequences if self.cache else 0

    def longest(self, batch: Batch) -> int:
        """The longest context that fits and that the model allows, or 0 if none does."""
        contexts = range(1, (self.model_context or 2**20) + 1)
        return bisect_right(
            contexts, self.room_with(batch) or 0, key=lambda own: self._cache_bytes(own, batch)
        )

    @property
    def reserve_bytes(self) -> int | None:
        return self._reserve_with(self.least_batch)

    @property
    def room_bytes(self) -> int | None:
        return self.room_with(self.least_batch)

    @cached_property
    def max_context(self) -> int | None:
        is_known = self.gpu and self.cache and self.weights_bytes is not None
        return self.longest(self.least_batch) if is_known else None

    @cached_property
    def context(self) -> int:
        """If none was asked for, it is what vLLM finds with its own batch size, unless that is too short."""
        if self.target.context or not self.max_context:
            return self.target.context or self.model_context or USUAL_CONTEXT
        by_default = self.longest(self.default_batch)
        return by_default if by_default >= USUAL_CONTEXT else self.max_context

    @property
    def kv_bytes(self) -> int | None:
        return self._cache_bytes(self.context, self.least_batch) if self.cache else None

    @property
    def free_bytes(self) -> int | None:
        """The memory left after weights and cache. It is negative if they do not fit."""
        return None if self.room_bytes is None or self.kv_bytes is None else self.room_bytes - self.kv_bytes

    @property
    def fits(self) -> bool | None:
        if self.room_bytes is not None and self.room_bytes < 0:
            return False
        return None if self.free_bytes is None else self.free_bytes >= 0

    @property
    def where(self) -> str:
        name, ranks = self.gpu.name if self.gpu else "GPU", self.target.gpus
        return name if ranks == 1 else f"{ranks} × {name}"

    @property
    def memory_name(self) -> str:
        """What the bytes are part of."""
        if self.gpu and self.gpu.is_ram:
            return self.gpu.name
        return f"each GPU of {self.gpu.size_text}" if self.gpu else "each GPU"

    @property
    def load(self) -> str:
        tokens, sequences = counted(self.context, "token"), self.target.sequences
        return tokens if sequences == 1 else f"{sequences:,} × {tokens}"

    def json(self) -> dict[str, Any]:
        return {
            "gpu": self.gpu and self.gpu.name,
            "capability": self.gpu and self.gpu.capability,
            "memory_bytes": self.gpu and self.gpu.memory_bytes,
            "gpus": self.target.gpus,
            "sequences": self.target.sequences,
            "fits": self.fits,
            "weights_bytes": self.weights_bytes,
            "kv_bytes": self.kv_bytes,
            "reserve_bytes": self.reserve_bytes,
            "free_bytes": self.free_bytes,
            "context": self.context,
            "max_context": self.max_context,
            "kv_cache": "fp8" if self.is_fp8_cache else None,
            "checked": self.is_checked,
        }


class LlamaCppServing(Serving):
    """Its batch is fixed, and its buffers grow with the context. GPUs share its layers."""

    def _reserve_at(self, context: int) -> int | None:
        if not self.gpu:
            return None
        reserve_bytes = llama_cpp.system_bytes(self.gpu) + llama_cpp.compute_bytes(self.model, context)
        if self.gpu.is_ram and isinstance(self.cache, llama_cpp.LlamaCppCache):
            reserve_bytes += (
                llama_cpp.CHECKPOINTS * self.target.sequences * self.cache.checkpoint_bytes(context)
            )
        return reserve_bytes

    def _reserve_with(self, batch: Batch) -> int | None:
        return self._reserve_at(self.context)

    def _cache_bytes(self, context: int, batch: Batch) -> int:
        return super()._cache_bytes(context, Batch(llama_cpp.BATCH_TOKENS, 1)) // self.target.gpus

    def longest(self, batch: Batch) -> int:
        assert self.gpu
        return bisect_right(
            range(1, (self.model_context or 2**20) + 1),
            self.gpu.memory_bytes - (self.weights_bytes or 0),
            key=lambda own: self._cache_bytes(own, batch) + (self._reserve_at(own) or 0),
        )

    @cached_property
    def context(self) -> int:
        """The whole cache is taken at the start, so it is no longer than usual unless that is asked for."""
        return self.target.context or min(
            self.max_context or self.model_context or USUAL_CONTEXT, USUAL_CONTEXT
        )

    @property
    def memory_name(self) -> str:
        return super().memory_name if self.gpu else "memory"
