"""The command that serves a checkpoint in vLLM."""

from collections.abc import Iterator

from mqtui.runtimes.serving.assessment import Serving
from mqtui.runtimes.serving.kernels import kernel_choice
from mqtui.text import shell_text


def serve_command(source: str, serving: Serving, revision: str | None = None) -> str:
    """vLLM finds the schemes, and an FP8 cache, in the checkpoint's config."""
    environment, flags = kernel_choice(serving.inventory, serving.gpu.generation if serving.gpu else None)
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
    elif serving.model.is_decoder:
        yield from ("--max-model-len", "auto")


def _batch(serving: Serving) -> Iterator[str]:
    """Lower those of vLLM's defaults that need more memory than there is, or it would refuse to start."""
    if not (serving.fits and serving.cache):
        return
    default, least = serving.default_batch, serving.least_batch
    fewer = default._replace(sequences=least.sequences), default._replace(tokens=least.tokens)
    batch = next((own for own in (default, *fewer) if serving.longest(own) >= serving.context), least)
    # vLLM reserves a block for the recurrent state of every sequence that it may ever run.
    room_bytes = serving.room_with(batch) or 0
    if serving.cache.has_states and room_bytes < batch.sequences * serving.cache.block_bytes:
        batch = batch._replace(sequences=room_bytes // serving.cache.sequence_bytes(1, batch.tokens))
    if batch.tokens < default.tokens:
        yield from ("--max-num-batched-tokens", str(batch.tokens))
    if batch.sequences < default.sequences:
        yield from ("--max-num-seqs", str(batch.sequences))
