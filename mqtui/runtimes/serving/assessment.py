"""Whether a checkpoint serves on given GPUs, and in how much of their memory."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import InputError, Problem, errors_in
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import CARDS, GIB, Gpu, find_gpu, installed_gpus
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.cache import BATCH_TOKENS, Cache, plan_cache
from mqtui.runtimes.serving.speed import check_speed, lacks_usual_kernel
from mqtui.runtimes.serving.splits import check_ranks, check_schemes, working_ranks
from mqtui.runtimes.serving.weights import Sharding
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.text import counted, size_text

RESERVED_SHARE, RESERVED_BYTES = 0.08, GIB
"""An estimate of all but weights and cache: the driver, activations, CUDA graphs and kernels' workspaces.
The share is what vLLM leaves free wherever it cannot measure these."""
USUAL_CONTEXT = 8192
"""The context length to assume if neither the user nor the model states one."""
_CHECKED_AS_PUBLISHED = ("deepseek_v4",)
"""Families that have no tiny model, and whose own quantized release was checked against vLLM."""


@dataclass(frozen=True, eq=False)
class Serving:
    """Bytes are those of one GPU. A figure is None where it is unknown."""

    target: Serve
    gpu: Gpu | None
    weights_bytes: int | None
    cache: Cache | None
    is_fp8_cache: bool
    model_context: int | None
    is_checked: bool
    """Whether the family's figures were checked against vLLM's own."""
    problems: tuple[Problem, ...] = ()
    needs_triton_int8: bool = False

    @property
    def reserve_bytes(self) -> int | None:
        return round(RESERVED_SHARE * self.gpu.memory_bytes) + RESERVED_BYTES if self.gpu else None

    @property
    def room_bytes(self) -> int | None:
        """What the weights leave for the cache."""
        if not self.gpu or self.weights_bytes is None:
            return None
        return self.gpu.memory_bytes - (self.reserve_bytes or 0) - self.weights_bytes

    def cache_bytes(self, context: int, batch_tokens: int = BATCH_TOKENS) -> int | None:
        return (
            self.cache.sequence_bytes(context, batch_tokens) * self.target.sequences if self.cache else None
        )

    @cached_property
    def max_context(self) -> int | None:
        """The longest context that fits and that the model allows, or 0 if none does."""
        if self.room_bytes is None or not self.cache:
            return None
        contexts = range(1, (self.model_context or 2**20) + 1)
        return bisect_right(contexts, self.room_bytes, key=lambda context: self.cache_bytes(context) or 0)

    @property
    def context(self) -> int:
        return self.target.context or self.max_context or self.model_context or USUAL_CONTEXT

    @property
    def kv_bytes(self) -> int | None:
        return self.cache_bytes(self.context)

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


def assess(checkpoint: Checkpoint, inventory: Inventory, target: Serve) -> Serving:
    """`inventory` describes what is served: the checkpoint itself, or a plan's output."""
    written = [own for own in inventory.modules if own.tensors]
    try:
        gpu, problems = find_gpu(target.gpu) if target.gpu else None, []
    except InputError as error:
        gpu, problems = None, list(error.problems)
    serving = _measured(checkpoint, inventory, target, gpu)
    problems += _check_target(serving)
    if uneven := check_ranks(checkpoint, target.gpus):
        problems.append(uneven)
    else:
        problems += check_schemes(written, Sharding(checkpoint, target.gpus))
        problems += _check_knowledge(serving, checkpoint.model_type)
    if gpu:
        problems += check_speed(written, gpu)
    if serving.fits is False and not errors_in(problems):
        more = (ranks for ranks in working_ranks(checkpoint) if target.gpus < ranks <= 16)
        targets = (target.model_copy(update={"gpus": ranks}) for ranks in more)
        others = (_measured(checkpoint, inventory, larger, gpu) for larger in targets)
        problems.insert(0, _does_not_fit(serving, next((other for other in others if other.fits), None)))
    schemes = {own.scheme for own in written if own.scheme}
    needs_triton = any(lacks_usual_kernel(scheme, gpu.generation if gpu else None) for scheme in schemes)
    return replace(serving, problems=tuple(problems), needs_triton_int8=needs_triton)


def _measured(checkpoint: Checkpoint, inventory: Inventory, target: Serve, gpu: Gpu | None) -> Serving:
    model, declared = architecture(checkpoint), inventory.matching.declared
    is_fp8 = bool(declared.kv_cache) or checkpoint.model_type == "deepseek_v4"
    weights_bytes = cache = None
    if model.is_decoder and not check_ranks(checkpoint, target.gpus):
        weights_bytes = Sharding(checkpoint, target.gpus).weights_bytes(inventory.modules, inventory.is_tied)
        cache = plan_cache(model.mixers, target.gpus, is_fp8) if model.mixers else None
    is_published = checkpoint.model_type in _CHECKED_AS_PUBLISHED
    is_tried = is_published if declared.is_foreign else bool(EVIDENCE.implemented(checkpoint.model_type))
    is_checked = is_tried and cache is not None
    return Serving(target, gpu, weights_bytes, cache, is_fp8, model.max_context, is_checked)


def _check_target(serving: Serving) -> Iterator[Problem]:
    target, limit = serving.target, serving.model_context
    if target.context and limit and target.context > limit:
        yield Problem(
            "error",
            f"A context of {target.context:,} tokens is beyond the model's own {limit:,}.",
            f"Use {limit} or less.",
            code="context-beyond-model",
            where="serve.context",
            options=("context",),
        )
    if serving.gpu and str(target.gpu).strip().lower() == "auto" and target.gpus > len(installed_gpus()):
        yield Problem(
            "error",
            f"This machine has {counted(len(installed_gpus()), 'GPU')}, not {target.gpus}.",
            f"Use {len(installed_gpus())}, or name the cards of the other machine.",
            code="too-few-gpus",
            where="serve.gpus",
            options=("gpus",),
        )


def _check_knowledge(serving: Serving, family: str) -> Iterator[Problem]:
    if not serving.cache:
        what = "KV cache is" if serving.weights_bytes is not None else "weights and KV cache are"
        cause = f"The size of this model's {what} unknown, so mqtui cannot say whether it fits."
        remedy = "vLLM reports the longest context that fits as it starts."
        yield Problem("warning", cause, remedy, code="serving-memory-unknown")
    elif not serving.is_checked:
        cause = (
            f"The memory figures follow the rules for other models: {family!r} was not checked against vLLM"
        )
        yield Problem("note", f"{cause} in this format.", code="serving-memory-estimated")


def _ways_to_fit(serving: Serving, on_more_gpus: Serving | None) -> list[str]:
    """List the changes to the target that would make these weights fit."""
    ways = [f"a context of {serving.max_context:,}"] if serving.max_context else []
    if serving.target.sequences > 1 and serving.kv_bytes and serving.room_bytes:
        sequences = serving.room_bytes * serving.target.sequences // serving.kv_bytes
        ways += [counted(sequences, "sequence")] if sequences > 0 else []
    if on_more_gpus:
        ways.append(f"{on_more_gpus.target.gpus} GPUs")
    assert serving.gpu
    peers = (card for card in CARDS if (card.capability or 0) >= (serving.gpu.capability or 8.0))
    by_size = sorted(peers, key=lambda card: card.memory_bytes)
    if card := next((card for card in by_size if replace(serving, gpu=card).fits), None):
        ways.append(f"a card of {card.memory_bytes / GIB:.0f} GB, such as the {card.name}")
    return ways


def _does_not_fit(serving: Serving, on_more_gpus: Serving | None) -> Problem:
    missing_bytes = -(serving.free_bytes or serving.room_bytes or 0)
    ways = _ways_to_fit(serving, on_more_gpus)
    return Problem(
        "warning",
        f"With {serving.load}, it needs {size_text(missing_bytes)} more than each GPU has ({serving.where}).",
        f"It would fit with {', or '.join(ways)}."
        if ways
        else "Quantize it further, or use several machines.",
        code="does-not-fit",
        where="serve",
    )
