"""The command that serves a checkpoint."""

import shlex

from mqtui.runtimes.gpus import GIB
from mqtui.runtimes.serving.assessment import Serving
from mqtui.runtimes.serving.cache import BATCH_TOKENS

_LARGEST_DEFAULT_BATCH = 16_384
"""vLLM's batches are larger than `BATCH_TOKENS` from 70 GiB on."""


def serve_command(source: str, serving: Serving | None = None, revision: str | None = None) -> str:
    """For a POSIX shell. vLLM finds the schemes, and an FP8 cache, in the checkpoint's config."""
    words = ["vllm", "serve", f"./{source}" if source.startswith("-") else source]
    if revision:
        words += ["--revision", revision]
    if serving:
        if serving.target.gpus > 1:
            words += ["--tensor-parallel-size", str(serving.target.gpus)]
        if serving.target.context or serving.max_context:
            words += ["--max-model-len", str(serving.context)]
        if _needs_small_batches(serving):
            words += ["--max-num-batched-tokens", str(BATCH_TOKENS)]
    return shlex.join(words)


def _needs_small_batches(serving: Serving) -> bool:
    """Sliding windows hold on to the batches that are under way."""
    if not (serving.fits and serving.gpu and serving.gpu.memory_bytes >= 70 * GIB):
        return False
    return (serving.cache_bytes(serving.context, _LARGEST_DEFAULT_BATCH) or 0) > (serving.room_bytes or 0)
