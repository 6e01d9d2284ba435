"""Check the sizes in `config.json` against the tensors, since runtimes build the model from the config."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import text_config
from mqtui.errors import Problem
from mqtui.text import ranges_text

# Families differ widely, so only a language model with the usual names is checked. Layers may differ from
# each other too, so a size is wrong only if no tensor has it.
_STACK = r"(?:(?:model|language_model|thinker|transformer|backbone|gpt_neox)\.)*"
_IN_LAYER = re.compile(rf"{_STACK}(?:layers|h)\.(\d{{1,9}})(?:\.(.*))?")
_OUTSIDE = re.compile(rf"{_STACK}(embed_tokens|embed_in|wte|word_embeddings|lm_head)")
_EXPERT = re.compile(r"(?:.*\.)?experts\.(\d{1,9})\.")

_LAYER_KEYS = ("num_hidden_layers", "n_layer")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# In a config with such a key, the usual head counts mean something else or hold for some layers only.
_RESIZES_HEADS = re.compile(r"\w_head_dim|heads_\w|^(?!num_attention_|num_key_value_).*heads$|linear_attn")


class _StoredShapes:
    """The language model's matrices."""

    def __init__(self, alike: Iterable[tuple[Module, ...]]) -> None:
        self.layers: set[int] = set()
        self.experts: dict[int, Counter[str]] = defaultdict(Counter)
        """By layer, how many there are of each projection."""
        self.stacked_counts: set[int] = set()
        self.has_head = False
        self._shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        for own in alike:
            module = own[0]
            self.has_head |= module.role == "lm_head" or "head" in module.name
            if module.place.mtp:
                continue
            if found := _IN_LAYER.fullmatch(module.name):
                self.layers.add(layer := int(found[1]))
                if expert := _EXPERT.match(found[2] or ""):
                    self.experts[layer][found[2][expert.end() :]] += len(own)
                    self._add(f"expert.{module.name.rpartition('.')[2]}", module)
                elif module.is_stacked:
                    self.stacked_counts.add(module.shape[0])
                else:
                    self._add(found[2], module)
            elif found := _OUTSIDE.fullmatch(module.name):
                self._add("lm_head" if found[1] == "lm_head" else "embedding", module)

    def _add(self, name: str, module: Module) -> None:
        """A module that cannot be decoded is skipped, because its shape is unreliable."""
        if module.shape not in self._shapes[name] and not module.storage_fault:
            self._shapes[name].add(module.shape)

    def rows(self, *names: str) -> set[int]:
        return {shape[0] for name in names for shape in self._shapes[name] if len(shape) == 2}

    def columns(self, *names: str) -> set[int]:
        return {shape[1] for name in names for shape in self._shapes[name] if len(shape) == 2}


def check_sizes(config: dict[str, Any], alike: Iterable[tuple[Module, ...]]) -> Iterator[Problem]:
    stored, text = _StoredShapes(alike), text_config(config)
    sizes = {key: value for key, value in text.items() if type(value) is int and value > 0}
    contradictions = [*_experts(sizes, stored), *_widths(sizes, stored), *_head(config, stored)]
    if not any("recurrent_layers" in key for key in text):  # these families count layers differently
        contradictions += _layers(sizes, stored)
    if not any(map(_RESIZES_HEADS.search, text)):
        contradictions += _attention_heads(sizes, stored)
    for contradiction in contradictions:
        yield Problem(
            "error",
            f"config.json does not fit the tensors: {contradiction}.",
            "Correct it, or use the config.json that came with these weights.",
            code="config-contradicts-tensors",
            where="config.json",
        )


def _layers(sizes: dict[str, int], stored: _StoredShapes) -> Iterator[str]:
    key = next((key for key in _LAYER_KEYS if key in sizes), None)
    if key and stored.layers and not (sizes[key] == len(stored.layers) == max(stored.layers) + 1):
        yield f"{key} is {sizes[key]}, but the stored layers are {ranges_text(stored.layers)}"


def _experts(sizes: dict[str, int], stored: _StoredShapes) -> Iterator[str]:
    counts = {max(experts.values()) for experts in stored.experts.values()} | stored.stacked_counts
    yield from _compare(sizes, _EXPERT_KEYS, counts, "a layer's experts number")


def _widths(sizes: dict[str, int], stored: _StoredShapes) -> Iterator[str]:
    hidden = stored.rows("self_attn.o_proj", "mlp.down_proj") or stored.columns("embedding")
    yield from _compare(sizes, ["hidden_size", "n_embd", "embedding_size"], hidden, "the model's width is")
    vocabulary = stored.rows("embedding", "lm_head")
    yield from _compare(sizes, ["vocab_size", "padded_vocab_size"], vocabulary, "the embedding's rows number")
    keys = sorted((key for key in sizes if re.search("intermediate|ffn|mlp_dim", key)), key=len)
    yield from _compare(sizes, keys, stored.rows("mlp.up_proj"), "up_proj's rows number")
    yield from _compare(sizes, keys[::-1], stored.rows("expert.up_proj", "expert.w3"), "an expert's width is")


def _attention_heads(sizes: dict[str, int], stored: _StoredShapes) -> Iterator[str]:
    query_widths, key_widths = stored.columns("self_attn.o_proj"), stored.rows("self_attn.k_proj")
    heads = sizes.get("num_attention_heads")
    if not heads or not key_widths:
        return
    # Without head_dim, each family has its own default. The ratio of the head counts can still be checked.
    head_size = sizes.get("head_dim") or max(query_widths, default=0) // heads
    for key, found in (("num_attention_heads", query_widths), ("num_key_value_heads", key_widths)):
        if head_size and found and key in sizes and sizes[key] * head_size not in found:
            yield f"{key} is {sizes[key]} with heads of {head_size}, but they span {_listed(found)}"


def _head(config: dict[str, Any], stored: _StoredShapes) -> Iterator[str]:
    generates = "ForCausalLM" in str(config.get("architectures"))
    is_untied = generates and config.get("tie_word_embeddings") is False
    if is_untied and stored.rows("embedding") and stored.rows("self_attn.o_proj") and not stored.has_head:
        yield "tie_word_embeddings is false, but no lm_head is stored"


def _compare(sizes: dict[str, int], keys: Iterable[str], found: Collection[int], what: str) -> Iterator[str]:
    """Any of the keys may be the one that gives this size."""
    given = [key for key in keys if key in sizes]
    if given and found and not any(sizes[key] in found for key in given):
        yield f"{given[0]} is {sizes[given[0]]}, but {what} {_listed(found)}"


def _listed(sizes: Collection[int]) -> str:
    return " or ".join(map(str, sorted(sizes)[:4]))
