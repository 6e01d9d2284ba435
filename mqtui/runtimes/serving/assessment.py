"""Whether a checkpoint serves on given GPUs or in RAM and, if it does not, where it would."""

from collections.abc import Iterator
from dataclasses import replace

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import InputError, Problem, errors_in
from mqtui.formats.ggml import GGUF
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import CARDS, Gpu, find_gpu, find_memory, installed_gpus, memory_text
from mqtui.runtimes.serving import llama_cpp
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.cache import plan_cache
from mqtui.runtimes.serving.dtypes import runs_in_fp32
from mqtui.runtimes.serving.figures import LlamaCppServing, Serving
from mqtui.runtimes.serving.speed import check_speed
from mqtui.runtimes.serving.splits import check_ranks, check_schemes, working_ranks
from mqtui.runtimes.serving.weights import Sharding
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.text import counted

_USUAL_RAM = [f"{size}GB RAM" for size in (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)]
_CHECKED_AS_PUBLISHED = ("deepseek_v4",)
"""Families that have no tiny model, and whose own quantized release was checked against vLLM."""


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
    return LlamaCppServing(target, gpu, model, inventory, 2, weights_bytes, cache, False, bool(cache))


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
