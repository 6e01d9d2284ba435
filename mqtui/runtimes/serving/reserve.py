"""The memory of a GPU that holds neither weights nor KV cache, and the batch size on which it depends.

vLLM measures what is in use after warming up. It then keeps free the activation peak, and a margin. That
formula is exact here. The constants are estimates, from start-up logs that vLLM's users have published.
"""

from typing import NamedTuple

from mqtui.runtimes.gpus import GIB, Gpu
from mqtui.runtimes.serving.architecture import Architecture

_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.75
"""The margin is the larger of these bytes and this share of the activation peak."""
_DRIVER_SHARE, _DRIVER_BYTES = 0.045, (GIB // 2, GIB)
"""The driver and the CUDA context take this share of a card, within these bounds."""
_RESIDENT_BYTES, _COMMUNICATION_BYTES = 3 * GIB // 4, GIB // 4
"""CUDA graphs and kernels' workspaces; NCCL's buffers."""
_LOGIT_COPIES = 4
_IMAGE_PEAK_BYTES = 3 * GIB // 2


class Batch(NamedTuple):
    """vLLM's `--max-num-batched-tokens` and `--max-num-seqs`."""

    tokens: int
    sequences: int


def default_batch(model: Architecture, gpu: Gpu | None) -> Batch:
    """What `vllm serve` chooses on this card. Without a card, it is that of the small ones."""
    tokens, sequences = 2048, 256
    if gpu and gpu.memory_bytes >= 160 * GIB:
        tokens, sequences = 16_384, 1024
    elif gpu and gpu.memory_bytes >= 70 * GIB and "A100" not in gpu.name:
        tokens, sequences = 8192, 1024
    return Batch(max(tokens, model.unchunked_tokens), sequences)


def activation_bytes(model: Architecture, ranks: int, batch: Batch, value_bytes: int) -> int:
    """The peak: an MLP's three intermediate tensors beside the hidden states, and the sampler's logits."""
    block_bytes = batch.tokens * (3 * model.mlp_width // ranks + 6 * model.hidden_size) * value_bytes
    sampler_bytes = batch.sequences * model.vocabulary * 4 * _LOGIT_COPIES
    return max(block_bytes + sampler_bytes, _IMAGE_PEAK_BYTES * model.has_vision)


def overhead_bytes(gpu: Gpu, ranks: int) -> int:
    """What is in use after warming up, beside the weights."""
    least, most = _DRIVER_BYTES
    driver_bytes = min(max(least, round(_DRIVER_SHARE * gpu.memory_bytes)), most)
    return driver_bytes + _RESIDENT_BYTES + _COMMUNICATION_BYTES * (ranks > 1)


def reserve_bytes(gpu: Gpu, ranks: int, peak_bytes: int) -> int:
    return overhead_bytes(gpu, ranks) + peak_bytes + max(_MARGIN_BYTES, int(_MARGIN_SHARE * peak_bytes))
