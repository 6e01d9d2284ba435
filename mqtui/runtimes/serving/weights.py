"""The weights of one rank: which modules vLLM shards, replicates, upcasts or leaves out."""

import re
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Literal

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS
from mqtui.containers.container import WeightSet
from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import FLOAT_DTYPES, Spec, ceil_div
from mqtui.runtimes.serving.architecture import architecture, size_in

Partition = Literal["outputs", "inputs", "vocabulary", "keys", "fused", "mixer"]
"""How a module is sharded. The last three shard outputs, but replicate heads or groups if there are few."""

_VOCABULARY_STEP = 64
_REPLICATED = re.compile(
    r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|shared_expert_gate|[fg]_a_proj)$|indexer|compressor|norm\.|"
    r"embed_vision|patch_embed|embeddings\.|eh_proj"
)
_ROW_PARALLEL = re.compile(
    r"\.(o_proj|o_b_proj|out_proj|proj|dense|wo|wo_b|down_proj|w2|c_proj|dense_4h_to_h|fc_out|output_linear|"
    r"(linear_)?fc2|linear_?2|merger\.mlp\.2)$"
)
_ALSO_COLUMN_PARALLEL = re.compile(r"(attn\.(gate|g)_proj|per_layer_model_projection|conv1d|conv\.conv)$")
_EXCEPTIONS: dict[str, tuple[str, Partition | None]] = {
    "axk2": (r"_a_proj", "outputs"),
    "gemma4": (r"vision_tower|audio_tower", None),
    "gpt_bigcode": (r"\.mlp\.", None),
    "persimmon": (r"\.layers\.", None),
}
"""Where vLLM's class for a family differs from the others."""
_NEVER_BUILT = re.compile(r"vision_model\.head\b|rotary_emb")


@lru_cache(maxsize=16384)
def partition_of(module: Module, family: str) -> Partition | None:
    """How vLLM shards this module, or None if it is replicated on every rank."""
    if module.holds_unknown_experts:
        return "outputs"
    name, place = module.name, module.place
    leaf = name.rpartition(".")[2]
    if family in _EXCEPTIONS and re.search(_EXCEPTIONS[family][0], name):
        return _EXCEPTIONS[family][1]
    if place.role == "lm_head" or (
        place.kind == "embedding" and leaf in (*TOKEN_EMBEDDINGS, "embed_tokens_per_layer")
    ):
        return "vocabulary"
    if _ALSO_COLUMN_PARALLEL.search(name):
        return "outputs"
    if (place.role is None and place.kind != "gate") or _REPLICATED.search(name):
        return None
    if _ROW_PARALLEL.search(name):
        return "inputs"
    if place.role == "attention":
        if leaf in ("k_proj", "v_proj", "wk", "wv"):
            return "keys"
        if leaf in ("qkv_proj", "query_key_value", "c_attn"):
            return "fused"
        if leaf == "in_proj":
            return "mixer"
    return "outputs"


def padded_vocabulary(module: Module) -> int:
    return _VOCABULARY_STEP * ceil_div(module.shape[0], _VOCABULARY_STEP)


class Sharding:
    def __init__(self, checkpoint: Checkpoint, ranks: int) -> None:
        self._checkpoint, self._model, self.ranks = checkpoint, architecture(checkpoint), ranks
        self._family = checkpoint.model_type

    def partition(self, module: Module) -> Partition | None:
        return partition_of(module, self._family)

    def share(self, module: Module) -> float:
        """The part of the module's weight that a rank holds."""
        partition, ranks = self.partition(module), self.ranks
        if partition is None or not module.shape or not module.shape[0]:
            return 1.0
        rows = module.shape[0]
        if partition == "vocabulary":
            return padded_vocabulary(module) / rows / ranks
        key_heads = self._model.key_heads.get(-1 if module.layer is None else module.layer, ranks)
        if partition == "keys":
            return 1 / min(ranks, key_heads)
        if partition == "fused" and key_heads < ranks and (heads := self._model.heads):
            return (heads / ranks + 2) / (heads + 2 * key_heads)
        if self.replicates_groups(module) and (state := self._model.recurrence):
            return (rows + (ranks - state.groups) * state.per_group) / rows / ranks
        return 1 / ranks

    def replicates_groups(self, module: Module) -> bool:
        state = self._model.recurrence
        return bool(
            state and state.per_group and state.groups < self.ranks and self.partition(module) == "mixer"
        )

    def weights_bytes(self, written: Iterable[WeightSet], is_tied: bool, value_bytes: int) -> int:
        """`value_bytes` is the size of the dtype that the model runs in."""
        written = [own for own in written if self.is_loaded(own.module, is_tied)]
        total = self.held_bytes(written, value_bytes)
        if self._checkpoint.model_type.startswith("gemma4"):  # keys that are also values are loaded twice
            names = {own.name for own in written}
            keys = (own for own in written if own.name.endswith("self_attn.k_proj"))
            doubled = (own for own in keys if own.name[:-6] + "v_proj" not in names)
            total += self.held_bytes(doubled, value_bytes)
        return total

    def held_bytes(self, loaded: Iterable[WeightSet], value_bytes: int) -> int:
        return round(sum(self._module_bytes(own, value_bytes) * len(own.modules) for own in loaded))

    def is_loaded(self, module: Module, is_tied: bool = False) -> bool:
        """A tower is loaded only as far as it is used."""
        if (is_tied and module.role == "lm_head") or _NEVER_BUILT.search(module.name):
            return False
        config = self._checkpoint.config
        used, tower = config.get("vision_feature_layer"), config.get("vision_config")
        if type(used) is int and used < 0 and isinstance(tower, dict) and "vision_tower" in module.name:
            return module.layer is None or module.layer <= (size_in(tower, "num_hidden_layers") or 24) + used
        return True

    def _module_bytes(self, written: WeightSet, value_bytes: int) -> float:
        is_row_parallel = self.partition(written.module) == "inputs"
        tensors, dtype = tuple(written.tensors.items()), self._checkpoint.float_dtype
        replicated, sharded = _held_bytes(tensors, written.scheme, is_row_parallel, dtype, value_bytes)
        return replicated + sharded * self.share(written.module)


@lru_cache(maxsize=1024)
def _held_bytes(
    tensors: tuple[tuple[str, Spec], ...],
    scheme: Scheme | None,
    is_row_parallel: bool,
    dtype: str,
    value_bytes: int,
) -> tuple[int, int]:
    """The bytes of a module that are replicated on every rank, and those that are sharded.

    Tensors of the checkpoint's `dtype` get `value_bytes`. So do scales of packed integers; others are FP32.
    """
    replicated = sharded = 0
    for name, spec in tensors:
        size_bytes, values = spec.size_bytes, prod(spec.shape)
        if spec.dtype in FLOAT_DTYPES and scheme and "scale" in name:
            size_bytes = values * (value_bytes if scheme.storage == PACKED else 4)
        elif spec.dtype in (dtype, "BF16", "F16"):
            size_bytes = values * value_bytes
        per_output = name == "bias" or (spec.shape[-1:] == (1,) and name != "weight")
        if values <= 2 or (is_row_parallel and per_output):
            replicated += size_bytes
        else:
            sharded += size_bytes
    return replicated, sharded
