"""What each module is for, from its name. A matrix that no rule knows is `unknown`, never guessed."""

import re
from collections.abc import Iterator
from functools import lru_cache, reduce
from operator import or_
from typing import Any, Literal, NamedTuple

Kind = Literal["linear", "conv1d", "embedding", "router", "gate", "compressor", "unknown", "other"]

DENSE_BY_DEFAULT: dict[Kind, str] = {
    "embedding": "embeddings",
    "router": "routers, whose small errors send tokens to other experts",
    "gate": "narrow gates, which save next to nothing",
    "compressor": "attention compressors and indexers",
    "unknown": "matrices of no known role, which may not be linear layers",
}
"""The kinds of matrix that no role selects, with the words that a plan uses for them."""

FUSED_SETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""Siblings that servers join into one module, by that module's name."""

TOKEN_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embeddings", "embed_in", "embed")
"""The last part of a token embedding's name, in the known families."""

_TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_CONV1D_FAMILIES = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_CONV1D_LEAVES = {"c_attn", "q_attn", "c_proj", "c_fc"}

_ATTENTION = (
    r"[qkvo](_proj|_lin)?|w[qkvo]|qkv(_proj)?|wqkv|query_key_value|out(_proj|_lin)?|proj|dense|"
    r"(query|key|value)(_proj)?|(q|kv)_[ab]_proj|kv_a_proj_with_mqa|kv_proj|o_[ab]_proj|w[qo]_[ab]|wkv(_[ab])?|"
    r"in_proj(_qkvz?|_z)?|c_attn|q_attn|c_proj|w_pack|linear_([qkv]|out)|[qkvo]_proj\.linear"
)
_MLP = (
    r"(gate|up|down|gate_up)_proj|w[123]|fc[12]|fc_(in|out)|c_fc|c_proj|dense_h_to_4h|dense_4h_to_h|"
    r"wi(_[01])?|wo|lin[12]|(in|out)put_linear|linear[12]|(intermediate|output)_dense"
)
_FEED_FORWARD = r"(mlp(_block|s\.#)?|ffn[12]?|feed_forward[12]?|block_sparse_moe|moe|mixer|densereludense)"
_VISION = (
    r"vis(ion|ual)\w*|vit(_merger)?|vpm|resampler|qformer|image_\w*(encoder|tower)|multi_modal_projector|"
    r"mm_projector|embed_vision|connector"
)

# The first rule that matches the end of the lower-cased name decides. Indices read as `#`.
_RULES: list[tuple[str, str | None, Kind]] = [
    (r"embed|embed_(tokens\w*|in|positions)|w[tp]e|shared|\w*embeddings?|\w*pos_emb(ed)?", None, "embedding"),
    (r"relative_attention_bias", None, "embedding"),
    (rf"({_VISION})\.head\..+", None, "unknown"),  # a pooling head reads its weights without calling them
    (rf"({_VISION})\..+", "vision", "linear"),
    (r"(audio|speech)\w*\..+", None, "unknown"),
    (r"^((language_model|thinker|llm)\.)?(lm_head|embed_out|head|output|proj_out)", "lm_head", "linear"),
    (r"indexer\.(wq_b|q_b_proj)", "attention", "linear"),
    (r"(compressor|indexer)\..+", None, "compressor"),
    (rf"{_FEED_FORWARD}\.(gate|router)(\.(layer|wg|classifier|proj))?", None, "router"),
    (r"#\.router(\.proj)?", None, "router"),
    (r"(mixer|mamba)\.x_proj", None, "gate"),
    (r"shared_expert_gate|in_proj_(a|b|ba)|[ab]_proj|[fg]_[ab]_proj|dt_proj", None, "gate"),
    (rf"experts\.#\.(mlp\.)?({_MLP})", "moe.routed", "linear"),
    (rf"shared?_(experts?|mlp)\.({_MLP})", "moe.shared", "linear"),
    (rf"\w*(attn|attention)\w*\.(self\.|output\.|#\.)?({_ATTENTION})", "attention", "linear"),
    (r"mixer\.[qkvo]_proj|(mixer|mamba|conv)\.(in|out)_proj", "attention", "linear"),
    (rf"{_FEED_FORWARD}\.({_MLP})|#\.(fc[12]|(intermediate|output)\.dense)", "mlp", "linear"),
    (r"mtp\.(#\.)?(fc|[eh]_proj)|eh_proj", "mtp", "linear"),
]
_COMPILED = [(re.compile(rf"(?:^|\.)(?:{rule})$"), role, kind) for rule, role, kind in _RULES]
_INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])")
_EXPERT = re.compile(r"\.experts\.\d+(?=\.)")


class Family(NamedTuple):
    """What the rules need from `config.json`."""

    model_type: str
    layer_count: int | None
    has_mtp_layers: bool
    has_experts: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Family":
        text = text_config(config)
        count = text.get("num_hidden_layers")
        return cls(
            str(config.get("model_type", "")),
            count if isinstance(count, int) else None,
            bool(text.get("num_nextn_predict_layers")),
            text.get("num_local_experts") != 0,
        )


class Place(NamedTuple):
    role: str | None
    kind: Kind
    layer: int | None
    mtp: bool


def text_tables(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config, then each table nested in it on the way to the language model's settings."""
    yield config
    nested = next((config[key] for key in _TEXT_KEYS if isinstance(config.get(key), dict)), None)
    if nested is not None:
        yield from text_tables(nested)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, which multimodal configs nest."""
    return reduce(or_, text_tables(config))


def without_expert(name: str) -> str:
    """The name that a projection has in expert 0, which stands for all the experts of its layer."""
    return _EXPERT.sub(".experts.0", name)


@lru_cache(maxsize=16384)
def classify(name: str, is_matrix: bool, family: Family) -> Place:
    index = _INDEX.search(name)
    layer = int(index[0]) if index else None
    mtp = bool(re.search(r"(^|\.)mtp(_\w+)?(\.|$)", name))
    if mtp:
        layer = None  # `layers = "0"` means the model's first layer, not its MTP block's
    elif family.has_mtp_layers and layer is not None and family.layer_count:
        mtp = layer >= family.layer_count and not re.search(_VISION, name)
    if not is_matrix:
        return Place(None, "other", layer, mtp)
    pattern = _INDEX.sub("#", name).lower()
    role, kind = next(
        ((role, kind) for rule, role, kind in _COMPILED if rule.search(pattern)), (None, "unknown")
    )
    if role == "moe.shared" and not family.has_experts:
        role = "mlp"
    if family.model_type in _CONV1D_FAMILIES and name.rpartition(".")[2] in _CONV1D_LEAVES:
        kind = "conv1d"
    return Place(role, kind, layer, mtp)


@lru_cache(maxsize=16384)
def fused_siblings(name: str) -> tuple[str, ...]:
    """The names in this module's fused set, its own among them. Some may not exist."""
    parent, dot, leaf = name.rpartition(".")
    for leaves in FUSED_SETS.values():
        if leaf in leaves:
            return tuple(parent + dot + sibling for sibling in leaves)
    return (name,)
