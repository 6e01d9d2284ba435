"""The command that serves a checkpoint."""

import os
import shlex
from collections.abc import Iterator

from mqtui.runtimes.gpus import GIB
from mqtui.runtimes.serving.assessment import Serving
from mqtui.runtimes.serving.cache import BATCH_TOKENS

_LARGE_CARD_BYTES = 70 * GIB
_LARGE_BATCH_TOKENS, _USUAL_SEQUENCES, _LARGE_SEQUENCES = 16_384, 256, 1024
"""vLLM's defaults, which grow on large cards."""
_PLAIN_BYTES = set(range(32, 127)) - set(b"'\\")
_WITHOUT_CUTLASS_INT8 = ("env", "VLLM_DISABLED_KERNELS=CutlassInt8ScaledMMLinearKernel")


def serve_command(source: str, serving: Serving | None = None, revision: str | None = None) -> str:
    """The command for a POSIX shell. vLLM finds the schemes, and an FP8 cache, in the checkpoint's config."""
    words = ["vllm", "serve", f"./{source}" if source.startswith("-") else source]
    if revision:
        words += ["--revision", revision]
    if serving:
        if serving.target.gpus > 1:
            words += ["--tensor-parallel-size", str(serving.target.gpus)]
        if serving.target.context or serving.max_context:
            words += ["--max-model-len", str(serving.context)]
        words += _limits(serving)
        if serving.needs_triton_int8:
            words[:0] = _WITHOUT_CUTLASS_INT8
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Control characters are spelled out, so that printing the command cannot drive the terminal."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = (chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(spelt)}'"


def _limits(serving: Serving) -> Iterator[str]:
    """Lower those of vLLM's defaults that need more cache than there is, or it would refuse to start."""
    if not (serving.fits and serving.gpu and serving.cache and (room_bytes := serving.room_bytes)):
        return
    is_large = serving.gpu.memory_bytes >= _LARGE_CARD_BYTES
    # Sliding-window layers also cache the batches that are in flight.
    if is_large and (serving.cache_bytes(serving.context, _LARGE_BATCH_TOKENS) or 0) > room_bytes:
        yield from ("--max-num-batched-tokens", str(BATCH_TOKENS))
    # vLLM reserves a block for the recurrent state of every sequence that it may ever run.
    blocks = room_bytes // max(1, serving.cache.block_bytes)
    if serving.cache.has_states and blocks < (_LARGE_SEQUENCES if is_large else _USUAL_SEQUENCES):
        yield from ("--max-num-seqs", str(room_bytes // serving.cache.sequence_bytes(1)))
