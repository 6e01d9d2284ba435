"""The memory that `llama-server` takes, with the flags that `llama_cpp.server_command` gives it."""

from collections.abc import Sequence
from dataclasses import dataclass

from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.formats.tensors import ceil_div
from mqtui.runtimes.gpus import GIB, Gpu
from mqtui.runtimes.serving.architecture import Architecture, Attention, Mixer, RecurrentState

CONTEXT_STEP = 256
"""llama.cpp rounds each cache up to a multiple of so many tokens."""
BATCH_TOKENS = 512
CHECKPOINTS = 2
"""Copies of what cannot be rolled back. They are kept in RAM, where the default of 32 takes gigabytes."""

_GPU_RESERVE_BYTES = 3 * GIB // 2
"""The driver's context, and the 1 GiB below which llama.cpp moves layers to the CPU."""
_HAS_WINDOWS = ("gemma3", "gemma3_text")
"""In the other families, llama.cpp caches every token whatever the config says."""


@dataclass(frozen=True)
class LlamaCppCache:
    """Keys and values are in FP16, and recurrent states in FP32."""

    mixers: Sequence[Mixer]
    model_type: str

    def _is_bounded(self, mixer: Mixer) -> bool:
        return not isinstance(mixer, Attention) or (
            mixer.kind == "window" and self.model_type in _HAS_WINDOWS
        )

    @property
    def needs_checkpoints(self) -> bool:
        return any(map(self._is_bounded, self.mixers))

    def sequence_bytes(self, context: int, batch_tokens: int = BATCH_TOKENS) -> int:
        return sum(self._layer_bytes(mixer, context, batch_tokens) for mixer in self.mixers)

    def checkpoint_bytes(self, context: int) -> int:
        return sum(self._layer_bytes(mixer, context, 0) for mixer in filter(self._is_bounded, self.mixers))

    def _layer_bytes(self, mixer: Mixer, context: int, batch_tokens: int) -> int:
        if isinstance(mixer, RecurrentState):
            channels = mixer.channels + mixer.groups * mixer.per_group
            return 4 * (channels * mixer.past_tokens + mixer.state_bytes // mixer.value_bytes)
        assert isinstance(mixer, Attention)
        tokens = min(context, mixer.span + batch_tokens) if self._is_bounded(mixer) else context
        return 2 * mixer.heads * mixer.width * CONTEXT_STEP * ceil_div(tokens, CONTEXT_STEP)


def plan_cache(model: Architecture, model_type: str) -> LlamaCppCache | None:
    is_known = model.mixers and all(isinstance(own, Attention | RecurrentState) for own in model.mixers)
    return LlamaCppCache(model.mixers or (), model_type) if is_known else None


def weights_bytes(inventory: Inventory, gpu: Gpu | None) -> int:
    """An embedding stays in RAM, and goes to a GPU only if it is also the head."""
    stored = [own for own in inventory.modules if own.tensors]
    if gpu and not gpu.is_ram and any(own.module.role == "lm_head" for own in stored):
        stored = [own for own in stored if own.module.kind != "embedding"]
    return sum(spec.size_bytes * len(own.modules) for own in stored for spec in own.tensors.values())


def compute_bytes(model: Architecture, context: int) -> int:
    """A batch's logits or its widest layer in FP32, and its attention mask in both FP32 and FP16."""
    widest = max(model.vocabulary + 2 * model.hidden_size, 3 * model.mlp_width + 4 * model.hidden_size)
    return BATCH_TOKENS * (4 * widest + 6 * context)


def system_bytes(gpu: Gpu) -> int:
    """What is left to other programs. Of RAM, it is the share that macOS withholds from its GPU."""
    if not gpu.is_ram:
        return _GPU_RESERVE_BYTES
    return gpu.memory_bytes // (3 if gpu.memory_bytes <= 32 * GIB else 4)
