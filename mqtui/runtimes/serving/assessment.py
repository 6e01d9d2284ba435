"""Whether a checkpoint serves on given GPUs or in RAM, and in how much of that memory."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import InputError, Problem, errors_in
from mqtui.formats.ggml import GGUF
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import CARDS, Gpu, find_gpu, find_memory, installed_gpus, memory_text
from mqtui.runtimes.serving import llama_cpp
from mqtui.runtimes.serving.architecture import Architecture, architecture
from mqtui.runtimes.serving.cache import Cache, plan_cache
from mqtui.runtimes.serving.dtypes import runs_in_fp32
from mqtui.runtimes.serving.reserve import Batch, activation_bytes, default_batch, reserve_bytes
from mqtui.runtimes.serving.speed import check_speed
from mqtui.runtimes.serving.splits import check_ranks, check_schemes, working_ranks
from mqtui.runtimes.serving.weights import Sharding
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.text import counted

USUAL_CONTEXT = 8192
"""The context length to assume if neither the user nor the model states one."""
_USUAL_RAM = [f"{size}GB RAM" for size in (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)]
_CHECKED_AS_PUBLISHED = ("deepseek_v4",)
"""Families that have no tiny model, and whose own quantized release was checked against vLLM."""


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


class _LlamaCppServing(Serving):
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


def assess(checkpoint: Checkpoint, inventory: Inventory, target: Serve) -> Serving:
    """`inventory` describes what is served: the checkpoint itself, or a plan's output."""
    find, measured, check = _MEMORY_MODELS.get(inventory.container, (find_gpu, _in_vllm, _check_vllm))
    try:
        gpu, problems = find(target.gpu) if target.gpu else None, []
    except InputError as error:
        gpu, problems = None, list(error.problems)
    serving = measured(checkpoint, inventory, target, gpu)
    problems += (*_check_target(serving), *check(checkpoint, serving))
    if gpu and serving.fits is False and not errors_in(problems):
        more = (ranks for ranks in working_ranks(checkpoint) if target.gpus < ranks <= 16 and not gpu.is_ram)
        targets = (target.model_copy(update={"gpus": ranks}) for ranks in more)
        others = (measured(checkpoint, inventory, larger, gpu) for larger in targets)
        on_more_gpus = next((other for other in others if other.fits), None)
        serving = replace(serving, alternatives=_alternatives(serving, on_more_gpus))
        problems.insert(0, _does_not_fit(serving))
    return replace(serving, problems=tuple(problems))


def _in_llama_cpp(checkpoint: Checkpoint, inventory: Inventory, target: Serve, gpu: Gpu | None) -> Serving:
    model = architecture(checkpoint)
    cache = llama_cpp.plan_cache(model, checkpoint.model_type)
    weights_bytes = llama_cpp.weights_bytes(inventory, gpu) // target.gpus
    return _LlamaCppServing(target, gpu, model, inventory, 2, weights_bytes, cache, False, bool(cache))


def _check_llama_cpp(checkpoint: Checkpoint, serving: Serving) -> Iterator[Problem]:
    if serving.gpu and serving.gpu.is_ram and serving.target.gpus > 1:
        cause, remedy = "RAM is one amount, and not a number of GPUs.", "Give its whole size alone."
        yield Problem("error", cause, remedy, code="ram-counted", where="serve.gpus", options=("gpus",))
    yield from _check_knowledge(serving, checkpoint.model_type)


def _check_vllm(checkpoint: Checkpoint, serving: Serving) -> Iterator[Problem]:
    written, ranks = [own for own in serving.inventory.main.modules if own.tensors], serving.target.gpus
    if uneven := check_ranks(checkpoint, ranks):
        yield uneven
    else:
        yield from check_schemes(written, Sharding(checkpoint, ranks))
        yield from _check_knowledge(serving, checkpoint.model_type)
    if serving.gpu:
        yield from check_speed(written, serving.gpu)


def _in_vllm(checkpoint: Checkpoint, inventory: Inventory, target: Serve, gpu: Gpu | None) -> Serving:
    model, declared = architecture(checkpoint), inventory.matching.declared
    value_bytes = 4 if runs_in_fp32(checkpoint.model_type, gpu and gpu.generation) else 2
    # vLLM's latent attention disregards the KV cache scheme of a compressed-tensors config.
    is_disregarded = model.has_latent_attention and not declared.is_foreign
    is_fp8 = bool(declared.kv_cache and not is_disregarded) or checkpoint.model_type == "deepseek_v4"
    weights_bytes = cache = None
    draft_problems: tuple[Problem, ...] = ()
    if model.is_decoder and not check_ranks(checkpoint, target.gpus):
        sharding = Sharding(checkpoint, target.gpus)
        weights_bytes = sharding.weights_bytes(inventory.main.modules, inventory.is_tied, value_bytes)
        draft_problems = tuple(check_schemes(inventory.mtp.modules, sharding))
        cache = plan_cache(model.mixers, target.gpus, 1 if is_fp8 else value_bytes) if model.mixers else None
    is_published = checkpoint.model_type in _CHECKED_AS_PUBLISHED
    is_tried = is_published if declared.is_foreign else bool(EVIDENCE.implemented(checkpoint.model_type))
    is_checked = is_tried and cache is not None
    serving = Serving(target, gpu, model, inventory, value_bytes, weights_bytes, cache, is_fp8, is_checked)
    return replace(serving, draft_problems=draft_problems)


_MEMORY_MODELS = {GGUF: (find_memory, _in_llama_cpp, _check_llama_cpp)}
"""By container: how a target is found, measured and checked. Any other container gets vLLM's."""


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
    is_here = serving.gpu and not serving.gpu.is_ram and str(target.gpu).strip().lower() == "auto"
    if is_here and target.gpus > len(installed_gpus()):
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
        remedy = "The server reports its memory as it starts."
        yield Problem("warning", cause, remedy, code="serving-memory-unknown")
    elif not serving.is_checked:
        cause = f"The memory figures are estimates: {family!r} was not validated against vLLM in this format."
        yield Problem("note", cause, code="serving-memory-estimated")


def _alternatives(serving: Serving, on_more_gpus: Serving | None) -> str:
    ways = [f"a context of {serving.max_context:,}"] if serving.max_context else []
    if serving.target.sequences > 1 and serving.kv_bytes and serving.room_bytes:
        sequences = serving.room_bytes * serving.target.sequences // serving.kv_bytes
        ways += [counted(sequences, "sequence")] if sequences > 0 else []
    if on_more_gpus:
        ways.append(f"{on_more_gpus.target.gpus} GPUs of this kind")
    assert serving.gpu
    peers = (card for card in CARDS if (card.capability or 0) >= max(serving.gpu.capability or 0, 8.0))
    larger = map(find_memory, _USUAL_RAM) if serving.gpu.is_ram else peers
    by_size = sorted(larger, key=lambda card: card.memory_bytes)
    if card := next((card for card in by_size if replace(serving, gpu=card).fits), None):
        cards = f"{counted(serving.target.gpus, 'GPU')} of {card.size_text}, such as the {card.name}"
        ways.append(card.name if card.is_ram else cards)
    return (
        f"At this size, it fits with {', or '.join(ways)}."
        if ways
        else "At this size, it needs several machines."
    )


def _does_not_fit(serving: Serving) -> Problem:
    missing = memory_text(-(serving.free_bytes or serving.room_bytes or 0))
    further = " to fewer bits" * bool(serving.inventory.quantized)
    room = "there is room for" if serving.gpu and serving.gpu.is_ram else "each GPU has"
    return Problem(
        "warning",
        f"With {serving.load}, it needs {missing} more than {room} ({serving.where}).",
        f"Quantize it{further}. {serving.alternatives}",
        code="does-not-fit",
        where="serve",
    )
