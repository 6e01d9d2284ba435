"""The KV cache or recurrent state of each layer of a language model, from its shapes and its config.

Shapes come first, because published configs leave out whatever equals the family's default.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import text_config
from mqtui.runtimes.evidence import split_layer

AttentionType = Literal["full", "window", "chunk"]

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_SCALED_ALREADY = ("default", "su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
"""The kinds of RoPE whose factor does not lengthen the context that the config states."""
_FULL_ATTENTION_PERIODS = {
    "gemma2": 2,
    "gpt_oss": 2,
    "gemma3": 6,
    "gemma3_text": 6,
    "cohere2": 4,
    "exaone4": 4,
    "olmo3": 4,
}
"""Without `layer_types`, every so many layers of these families attend to everything."""
_ATTENTION_TYPES: dict[str, AttentionType] = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "hybrid"), "full"),
    "sliding_attention": "window",
    "chunked_attention": "chunk",
}
_LATENT_WIDTHS = (320, 576)
"""The latent widths that vLLM has kernels for. With any other, it caches whole keys and values."""
_EXPANDS_LATENTS = ("minicpm3", "axk2")
_GEMMA4_VIDEO_TOKENS = 2496
_NOT_A_DECODER = re.compile(r"((?<!LMHead)(?<!GLM)Model|For(MaskedLM|\w+Classification|QuestionAnswering))$")
_FUSED = ("qkv_proj", "query_key_value", "c_attn", "qkv", "wqkv", "Wqkv", "W_pack")
_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "wo")


class Attention(NamedTuple):
    heads: int
    """The key-value heads. Latent attention (MLA) counts as one head, which every rank holds."""
    width: int
    """The values that one head stores for a token."""
    kind: AttentionType = "full"
    span: int = 0
    """The tokens in a window or a chunk."""
    index_width: int = 0
    """The width of the keys that the indexer of a sparse attention layer caches."""
    is_latent: bool = False


class RecurrentState(NamedTuple):
    """A state that does not grow: a convolution's last inputs, and a matrix for each head."""

    heads: int
    channels: int
    past_tokens: int
    state_bytes: int = 0
    groups: int = 1
    per_group: int = 0
    """The further channels of each Mamba group. Every rank needs at least one group."""
    value_bytes: int = 2
    """The size of one value in `state_bytes`."""


class CompressedAttention(NamedTuple):
    """DeepSeek-V4 caches a sliding window of tokens, and compresses all tokens `ratio` at a time."""

    width: int
    span: int
    ratio: int
    index_width: int


Mixer = Attention | RecurrentState | CompressedAttention


@dataclass(frozen=True)
class Architecture:
    is_decoder: bool
    """Memory is not estimated for encoders or encoder-decoders."""
    heads: int | None
    """The query heads."""
    max_context: int | None
    mixers: tuple[Mixer, ...] | None
    """None if any layer is of a kind whose cache is unknown."""
    key_heads: dict[int, int]
    """The key-value heads of each layer."""
    samples: tuple[Module, ...]
    """One matrix of each name and shape, from any layer."""
    experts_per_token: int
    unchunked_tokens: int
    """The tokens of the largest image or video that vLLM must take in one batch."""

    @cached_property
    def _embedding_shape(self) -> tuple[int, ...]:
        return max((own.shape for own in self.samples if own.kind == "embedding"), default=(0, 0))

    @property
    def vocabulary(self) -> int:
        return self._embedding_shape[0]

    @property
    def hidden_size(self) -> int:
        return self._embedding_shape[1]

    @cached_property
    def mlp_width(self) -> int:
        """The widest activation of a token, over all the experts that it is routed to."""
        copies = {"mlp": 1, "moe.shared": 1, "moe.routed": self.experts_per_token}
        return max((max(own.shape[-2:]) * copies.get(own.role or "", 0) for own in self.samples), default=0)

    @cached_property
    def has_latent_attention(self) -> bool:
        return any(isinstance(mixer, Attention) and mixer.is_latent for mixer in self.mixers or ())

    @cached_property
    def has_vision(self) -> bool:
        return any(own.role == "vision" for own in self.samples)

    @cached_property
    def recurrence(self) -> RecurrentState | None:
        return next((mixer for mixer in self.mixers or () if isinstance(mixer, RecurrentState)), None)


class _UnknownLayer(Exception):
    """A layer that no rule describes."""


def size_in(config: dict[str, Any], *keys: str) -> int | None:
    """The value of the first of these keys that holds a positive integer."""
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), None)


@lru_cache(maxsize=2)
def architecture(checkpoint: Checkpoint) -> Architecture:
    config = text_config(checkpoint.config)
    layers: dict[int, dict[str, Module]] = defaultdict(dict)
    for module in (module_set[0] for module_set in checkpoint.module_sets):
        is_tower = re.search(r"vis(ion|ual)|audio|speech", split_layer(module.name)[0])
        if module.layer is not None and not (module.place.mtp or module.role == "vision" or is_tower):
            layers[module.layer][split_layer(module.name)[1]] = module
    readers = [
        _LayerReader(checkpoint.model_type, config, number, own) for number, own in sorted(layers.items())
    ]
    classes = map(str, _listed(checkpoint.config, "architectures"))
    is_decoder = not (config.get("is_encoder_decoder") or any(map(_NOT_A_DECODER.search, classes)))
    try:
        by_layer = [reader.mixers() for reader in readers] if is_decoder else []
    except _UnknownLayer:
        by_layer = []
    caching = by_layer[: len(by_layer) - (size_in(config, "num_kv_shared_layers") or 0)]
    matrices = (module_set[0] for module_set in checkpoint.module_sets if len(module_set[0].shape) > 1)
    return Architecture(
        is_decoder,
        heads=next(filter(None, (reader.query_heads for reader in readers)), None),
        max_context=_max_context(checkpoint.model_type, config),
        mixers=tuple(mixer for own in caching for mixer in own) or None,
        key_heads={reader.number: reader.key_heads for reader in readers if reader.key_heads},
        samples=tuple({(split_layer(module.name)[1], module.shape): module for module in matrices}.values()),
        experts_per_token=size_in(config, "num_experts_per_tok", "top_k_experts", "moe_topk") or 1,
        unchunked_tokens=_unchunked_tokens(checkpoint.model_type, config),
    )


def _unchunked_tokens(model_type: str, config: dict[str, Any]) -> int:
    """Attention within an image or a video is bidirectional in these families."""
    tower = config.get("vision_config")
    if model_type == "paligemma" and isinstance(tower, dict):
        return ((size_in(tower, "image_size") or 224) // (size_in(tower, "patch_size") or 14)) ** 2
    return _GEMMA4_VIDEO_TOKENS if config.get("use_bidirectional_attention") == "vision" else 0


def _listed(config: dict[str, Any], key: str) -> list[Any]:
    return config[key] if isinstance(config.get(key), list) else []


def _max_context(model_type: str, config: dict[str, Any]) -> int | None:
    stated = [length for key in _LENGTH_KEYS if (length := size_in(config, key))]
    limit = size_in(config, "model_max_length") or min(stated, default=None)
    if model_type.startswith("gemma3"):
        return limit or 131_072
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if limit and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) not in _SCALED_ALREADY:
        factor = rope.get("factor")
        return int(limit * factor) if isinstance(factor, int | float) and 1 <= factor < 1e6 else limit
    return limit


class _LayerReader:
    def __init__(self, family: str, config: dict[str, Any], number: int, modules: dict[str, Module]) -> None:
        self._family, self._config, self.number, self._modules = family, config, number, modules
        self.key_heads = 0
        """The stored key-value heads, which `mixers` sets."""
        self._attention = {
            name.rpartition(".")[2]: module
            for name, module in modules.items()
            if re.search("attn|attention|mixer", name) and not re.search("indexer|compressor", name)
        }

    def mixers(self) -> list[Mixer]:
        if self._family == "deepseek_v4":
            return [self._compressed()]
        convolutions = [name for name, module in self._modules.items() if _is_convolution(name, module)]
        found: list[Mixer] = [self._recurrence(name) for name in convolutions]
        if "kv_a_proj_with_mqa" in self._attention:
            found.append(self._latent())
        elif self._attention.keys() & {"q_proj", "wq", *_FUSED}:
            found.append(self._grouped())
        is_feed_forward = all(module.role != "attention" for module in self._modules.values())
        if not found and not (is_feed_forward and self._family == "nemotron_h"):
            raise _UnknownLayer
        if any("cross_att" in name for name in self._modules):
            raise _UnknownLayer
        return found

    @property
    def query_heads(self) -> int | None:
        if stated := size_in(self._config, "num_attention_heads", "n_head", "n_heads"):
            return stated
        query = self._attention.get("q_proj")
        default_size = 256 if self._family.startswith("gemma") else 128
        size = size_in(self._config, "head_dim") or self._length("q_norm") or default_size
        return query.shape[0] // size if query and query.shape else None

    def _length(self, *leaves: str, axis: int = 0) -> int:
        """The outputs (axis 0) or inputs (axis 1) of the first of these modules that exists, or 0."""
        module = next((self._attention[leaf] for leaf in leaves if leaf in self._attention), None)
        if not module or len(module.shape) <= axis:
            return 0
        return module.shape[1 - axis if module.kind == "conv1d" else axis]

    def _required(self, *keys: str) -> int:
        if found := size_in(self._config, *keys):
            return found
        raise _UnknownLayer

    def _grouped(self) -> Attention:
        attended, heads = self._length(*_OUTPUTS, axis=1), self.query_heads
        if not heads or attended < heads:
            raise _UnknownLayer
        value_size = attended // heads
        keys = self._length("k_proj", "wk") or max(0, self._length(*_FUSED) - attended) // 2
        values = self._length("v_proj", "wv") or keys
        if not keys and size_in(self._config, "num_kv_shared_layers"):
            return Attention(self._required("num_key_value_heads"), 0)
        if not values or values % value_size:
            raise _UnknownLayer
        key_heads = self.key_heads = values // value_size
        if self._family in ("gpt_bigcode", "gpt_neox"):  # vLLM believes the config, whatever the weights
            key_heads = size_in(self._config, "num_key_value_heads") or key_heads
        return Attention(key_heads, (keys + values) * value_size // values, *self._attention_type())

    def _latent(self) -> Attention:
        width = self._length("kv_a_proj_with_mqa")
        if width not in _LATENT_WIDTHS or self._family in _EXPANDS_LATENTS:
            key_size = self._required("qk_nope_head_dim") + self._required("qk_rope_head_dim")
            return Attention(self._required("num_attention_heads"), 2 * key_size)
        return Attention(1, width, *self._attention_type(), self._index_width(), is_latent=True)

    def _index_width(self) -> int:
        return self._required("index_head_dim") if any("indexer" in name for name in self._modules) else 0

    def _attention_type(self) -> tuple[AttentionType, int]:
        config, kinds = self._config, _listed(self._config, "layer_types")
        window, chunk = size_in(config, "sliding_window"), size_in(config, "attention_chunk_size")
        if config.get("use_sliding_window") is False:
            window = None
        if self.number < len(kinds):
            if not (kind := _ATTENTION_TYPES.get(str(kinds[self.number]))):
                raise _UnknownLayer
            span = {"window": window, "chunk": chunk}.get(kind)
            return (kind, span) if span else ("full", 0)
        period = size_in(config, "sliding_window_pattern", "_sliding_window_pattern")
        period = period or (4 if chunk else _FULL_ATTENTION_PERIODS.get(self._family))
        if period and (self.number + 1) % period == 0:
            return "full", 0
        return ("chunk", chunk) if chunk else ("window", window) if window else ("full", 0)

    def _recurrence(self, convolution: str) -> RecurrentState:
        parent, _, leaf = convolution.rpartition(".")
        channels, _, kernel = self._modules[convolution].shape
        output, past = self._modules.get(f"{parent}.out_proj"), kernel - 1
        if not output or len(output.shape) != 2 or f"{parent}.x_proj" in self._modules:
            raise _UnknownLayer
        inner = output.shape[1]
        if leaf == "conv":
            return RecurrentState(channels, channels, past)
        stated = self._config.get("mamba_ssm_dtype")
        if self._family == "nemotron_h":
            stated = self._config.get("mamba_ssm_cache_dtype", "float32")
        value_bytes = 4 if stated == "float32" else 2
        if parent.endswith("linear_attn"):
            state_bytes = inner * self._required("linear_key_head_dim") * value_bytes
            heads = self._required("linear_num_key_heads")
            return RecurrentState(heads, channels, past, state_bytes, value_bytes=value_bytes)
        groups = self._required("n_groups", "mamba_n_groups")
        state_size = (channels - inner) // (2 * groups)
        heads = self._required("mamba_num_heads", "mamba_n_heads", "num_heads")
        state_bytes = inner * state_size * value_bytes
        return RecurrentState(heads, inner, past, state_bytes, groups, 2 * state_size, value_bytes)

    def _compressed(self) -> CompressedAttention:
        positions = (
            module.tensors["ape"].shape
            for name, module in self._modules.items()
            if name == "attn.compressor" and "ape" in module.tensors
        )
        ratio = next(positions, (1,))[0]
        if ratio not in (1, 4, 128):
            raise _UnknownLayer
        return CompressedAttention(
            self._required("head_dim"), self._required("sliding_window"), ratio, self._index_width()
        )


def _is_convolution(name: str, module: Module) -> bool:
    return len(module.shape) == 3 and name.endswith(("conv1d", ".conv"))
