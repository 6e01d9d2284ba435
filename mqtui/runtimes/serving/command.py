"""The command that serves a checkpoint in vLLM."""

from collections.abc import Iterator

from mqtui.runtimes.serving.cache import Cache
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.serving.kernels import kernel_choice
from mqtui.runtimes.serving.reserve import Batch
from mqtui.text import shell_text


def serve_command(source: str, serving: Serving, revision: str | None = None) -> str:
    """vLLM finds the schemes, and an FP8 cache, in the checkpoint's config."""
    generation = serving.gpu.generation if serving.gpu else None
    environment, flags = kernel_choice(serving.inventory, generation, bool(serving.draft_tokens))
    words = ["env", *map("=".join, environment.items())] if environment else []
    words += ["vllm", "serve", f"./{source}" if source.startswith("-") else source]
    if revision:
        words += ["--revision", revision]
    if serving.target.gpus > 1:
        words += ["--tensor-parallel-size", str(serving.target.gpus)]
    return shell_text([*words, *_context(serving), *_batch(serving), *flags])


def _context(serving: Serving) -> Iterator[str]:
    """By default vLLM insists on the model's full context. With `auto` it finds the longest that fits."""
    if serving.target.context or (serving.target.sequences > 1 and serving.max_context):
        yield from ("--max-model-len", str(serving.context))
    # vLLM refuses `auto` for a model that has no limit. A nested config may only have left its limit out.
    elif serving.model.is_decoder and (serving.model_context or "text_config" in serving.inventory.config):
        yield from ("--max-model-len", "auto")


def _batch(serving: Serving) -> Iterator[str]:
    """Change only those of vLLM's defaults with which it would refuse to start."""
    default, least = serving.default_batch, serving.least_batch
    batch = _fitting_batch(serving, default, least)
    # vLLM raises its batch to hold an image only for families that state their images' size.
    is_raised = serving.inventory.model_type == "paligemma" and batch.tokens == serving.model.unchunked_tokens
    if batch.tokens < default.tokens or is_raised:
        yield from ("--max-num-batched-tokens", str(batch.tokens))
    if batch.sequences < default.sequences:
        yield from ("--max-num-seqs", str(batch.sequences))


def _fitting_batch(serving: Serving, default: Batch, least: Batch) -> Batch:
    if not (serving.fits and isinstance(serving.cache, Cache)):
        return default
    fewer = default._replace(sequences=least.sequences), default._replace(tokens=least.tokens)
    batch = next((own for own in (default, *fewer) if serving.longest(own) >= serving.context), least)
    # vLLM reserves a block for the recurrent state of every sequence that it may ever run.
    room_bytes = serving.room_with(batch) or 0
    if serving.cache.has_states and room_bytes < batch.sequences * serving.cache.block_bytes:
        batch = batch._replace(sequences=room_bytes // serving.cache.sequence_bytes(1, batch.tokens))
    return batch
