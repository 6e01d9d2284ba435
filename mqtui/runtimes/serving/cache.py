"""The KV cache of one rank. vLLM keeps one pool of equal blocks, which groups of layers draw from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mqtui.formats.tensors import ceil_div
from mqtui.runtimes.serving.architecture import (
    Attention,
    AttentionType,
    CompressedAttention,
    Mixer,
    RecurrentState,
)

_BLOCK_TOKENS = 64
_STATE_BLOCKS = 3
"""Beside attention, prefix caching keeps two copies of a state as well as the running one."""
_INDEX_SCALE_BYTES = 4


class _CacheSpec(NamedTuple):
    """How a layer uses the cache. Layers with the same spec can form a group that shares blocks."""

    kind: AttentionType | Literal["state"]
    block_tokens: int
    span: int = 0

    def blocks(self, context: int, batch_tokens: int) -> int:
        """Beyond a window or a chunk, two batches may be in flight."""
        if self.kind == "state":
            return self.span
        if self.kind == "window":  # which may start within a block
            return ceil_div(min(self.span - 1 + 2 * batch_tokens, context), self.block_tokens) + 1
        held = min(self.span + 2 * batch_tokens, context) if self.kind == "chunk" else context
        return ceil_div(held, self.block_tokens)


_Page = tuple[_CacheSpec, int]
"""A layer's spec, and the bytes that it takes in each block."""


@dataclass(frozen=True)
class Cache:
    block_bytes: int
    groups: Counter[_CacheSpec]

    @property
    def has_states(self) -> bool:
        return any(group.kind == "state" for group in self.groups)

    def sequence_bytes(self, context: int, batch_tokens: int) -> int:
        blocks = sum(count * group.blocks(context, batch_tokens) for group, count in self.groups.items())
        return blocks * self.block_bytes


def plan_cache(mixers: Sequence[Mixer], ranks: int, value_bytes: int, draft_tokens: int = 0) -> Cache:
    """`value_bytes` is 1 for an FP8 cache. Each token that a draft proposes takes another copy of a state."""
    if compressed := [mixer for mixer in mixers if isinstance(mixer, CompressedAttention)]:
        return _with_packed_pages([page for mixer in compressed for page in _compressed_pages(mixer)])
    attention = [
        (mixer, token_bytes)
        for mixer in mixers
        if isinstance(mixer, Attention)
        for token_bytes in _token_bytes(mixer, ranks, value_bytes)
    ]
    states = [_state_bytes(mixer, ranks) for mixer in mixers if isinstance(mixer, RecurrentState)]
    if not attention:
        return Cache(sum(states), Counter([_CacheSpec("state", 0, 1)]))
    # Blocks grow until a page of attention is as large as a state.
    widest = max(1, *(token_bytes for _, token_bytes in attention))
    tokens = _BLOCK_TOKENS * ceil_div(max(states, default=1), _BLOCK_TOKENS * widest)
    pages = [(_CacheSpec(mixer.kind, tokens, mixer.span), tokens * size) for mixer, size in attention]
    pages += [(_CacheSpec("state", 0, _STATE_BLOCKS + draft_tokens), tokens * widest)] * len(states)
    if len({spec for spec, _ in pages}) == 1:
        return Cache(sum(size for _, size in pages), Counter([pages[0][0]]))
    return _with_uniform_pages(pages)


def _token_bytes(mixer: Attention, ranks: int, value_bytes: int) -> Iterator[int]:
    if mixer.index_width and value_bytes == 1:  # the 64 positional values keep 16 bits; each 128 has a scale
        yield mixer.width + 64 + 4 * (mixer.width // 128)
    else:
        yield max(1, mixer.heads // ranks) * mixer.width * value_bytes
    if mixer.index_width:
        yield mixer.index_width + _INDEX_SCALE_BYTES


def _state_bytes(mixer: RecurrentState, ranks: int) -> int:
    channels = mixer.channels // ranks + mixer.per_group * ceil_div(mixer.groups, ranks)
    return 2 * channels * mixer.past_tokens + mixer.state_bytes // ranks


def _with_uniform_pages(pages: list[_Page]) -> Cache:
    """Grow smaller pages by more tokens or by padding, then give all groups the same number of layers."""
    largest = max(size for _, size in pages)
    layers = Counter(
        spec._replace(block_tokens=spec.block_tokens * (largest // size))
        if size and largest % size == 0
        else spec
        for spec, size in pages
    )
    fewest, most = min(layers.values()), max(layers.values())
    per_group = most if most < 1.5 * fewest else fewest
    groups = Counter({spec: ceil_div(count, per_group) for spec, count in layers.items()})
    return Cache(largest * max(ceil_div(layers[spec], groups[spec]) for spec in layers), groups)


def _compressed_pages(mixer: CompressedAttention) -> Iterator[_Page]:
    """Tokens are always held in FP8. The compressors' unfinished sums are in FP32."""

    def page(spec: _CacheSpec, size_bytes: int) -> _Page:
        return spec, 576 * ceil_div(size_bytes, 576)

    token_bytes, history = mixer.width + 72, _CacheSpec("full", 256)
    yield page(_CacheSpec("window", 64, mixer.span), 64 * token_bytes)
    if mixer.ratio > 1:
        yield page(history, 256 // mixer.ratio * token_bytes)
        unfinished = _CacheSpec("window", 4, 8) if mixer.ratio == 4 else _CacheSpec("window", 8, 128)
        yield page(unfinished, 64 * mixer.width)
        if mixer.index_width:
            yield page(history, 256 // mixer.ratio * (mixer.index_width + _INDEX_SCALE_BYTES))
            yield page(unfinished, 64 * mixer.index_width)


def _with_packed_pages(pages: list[_Page]) -> Cache:
    """Pages keep their sizes. Kinds of layer that repeat evenly are cut into groups of a common depth."""
    sizes: dict[_CacheSpec, Counter[int]] = {}
    for spec, size in pages:
        sizes.setdefault(spec, Counter())[size] += 1
    repeats = {spec: max(own.values()) for spec, own in sizes.items() if len(set(own.values())) == 1}
    least = max((count for spec, count in repeats.items() if len(sizes[spec]) > 1), default=1)
    depths = range(max(repeats.values()), least - 1, -1)
    depth = min(depths, key=lambda depth: sum(-count % depth for count in repeats.values()))
    groups = Counter({spec: ceil_div(repeats.get(spec, 1), depth) for spec in sizes})
    block_bytes = max(
        sum(size * ceil_div(count, groups[spec]) for size, count in own.items())
        for spec, own in sizes.items()
    )
    return Cache(block_bytes, groups)
