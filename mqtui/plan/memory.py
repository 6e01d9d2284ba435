"""The memory that running a model takes, estimated from headers."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.formats.tensors import tensor_bytes
from mqtui.runtimes.serving.architecture import size_in

_LOADING = 1.3  # some weights exist twice while they are decoded


@dataclass(frozen=True)
class Footprint:
    """These sizes are rough and on the safe side: every layer counts as full attention."""

    dense_bytes: int
    stored_bytes: int
    expanded_bytes: int
    """What quantized embeddings grow by, since only linear layers stay packed."""
    block_bytes: int
    """The weights of the largest block."""
    embedding_bytes: int
    token_bytes: int
    """One token's hidden state."""
    cache_token_bytes: int
    """The keys and values of one token in all layers, with the copies that one layer makes of its own."""
    block_token_bytes: int
    """What one token takes on its way through one block and back."""
    vocabulary: int
    experts_per_token: int

    @classmethod
    @lru_cache(maxsize=4)
    def of(cls, checkpoint: Checkpoint) -> Self:
        config = text_config(checkpoint.config)

        def dense(count: int) -> int:
            return tensor_bytes(checkpoint.float_dtype, [count])

        layers = Counter[int | None]()
        for module_set in checkpoint.module_sets:
            layers[module_set[0].layer] += module_set[0].weight_count * len(module_set)
        matrices = [module_set[0] for module_set in checkpoint.module_sets if len(module_set[0].shape) > 1]
        embeddings = [module for module in matrices if module.kind == "embedding"]
        widths = [module.shape[-1] for module in matrices] or [1]
        hidden = size_in(config, "hidden_size") or min(widths)
        head_size = size_in(config, "head_dim") or hidden // (size_in(config, "num_attention_heads") or 1)
        cached = 2 * (size_in(config, "num_key_value_heads", "num_attention_heads") or 1) * head_size
        routed = [sum(module.shape[-2:]) for module in matrices if module.role == "moe.routed"]
        chosen = size_in(config, "num_experts_per_tok") or 1
        return cls(
            dense_bytes=dense(layers.total()),
            stored_bytes=checkpoint.size_bytes,
            expanded_bytes=sum(dense(own.weight_count) - own.size_bytes for own in embeddings if own.scheme),
            block_bytes=dense(
                max((count for layer, count in layers.items() if layer is not None), default=0)
            ),
            embedding_bytes=dense(sum(module.weight_count for module in embeddings)),
            token_bytes=dense(hidden),
            cache_token_bytes=dense((max(checkpoint.layer_count, 1) + 1) * cached + 2 * hidden),
            block_token_bytes=dense(16 * hidden + 7 * max(widths) + 6 * chosen * max(routed, default=0)),
            vocabulary=size_in(config, "vocab_size") or 1,
            experts_per_token=chosen,
        )

    def resident_bytes(self, *, packed: bool = False) -> int:
        """The weights of the whole model. `packed` ones stay as they are stored."""
        return self.stored_bytes + self.expanded_bytes if packed else self.dense_bytes

    def running_bytes(self, *, packed: bool = False) -> int:
        """The memory to load the whole model and run it on a short text."""
        return int(self.resident_bytes(packed=packed) * _LOADING)

    def streaming_bytes(self) -> int:
        """The memory to score a text one block at a time. A block or the head exists twice while decoded."""
        return min(2 * (self.block_bytes + self.embedding_bytes), self.running_bytes())

    def generated_row_bytes(self, length: int) -> int:
        """The cache of one sequence, its newest token, and its logits as they are drawn from."""
        return length * self.cache_token_bytes + self.block_token_bytes + 16 * self.vocabulary
