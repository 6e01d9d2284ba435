"""The names that runtimes give to modules. They rename tensors as they load, but not targets."""

import re

WRAPPERS = frozenset({"model", "language_model", "transformer", "base_model", "backbone", "thinker"})
"""Leading parts of a name that runtimes add, drop or reorder."""

_PREFIXES = (
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    ("model.language_model.", "model."),
    ("model.layers.", "model.language_model.layers."),
    ("vision_tower.vision_model.", "model.vision_tower."),
    ("vision_tower.", "model.vision_tower."),
    ("multi_modal_projector.", "model.multi_modal_projector."),
    ("visual.", "model.visual."),
    ("layers.", "model.layers."),
)
_GATED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PARTS = {
    "mixtral": {"block_sparse_moe": "mlp"},
    "minimax": {"block_sparse_moe": "mlp"},
    "minimax_m2": {"block_sparse_moe": "mlp"},
    "phimoe": {"block_sparse_moe": "mlp"},
    "axk2": {"q_b_proj": "q_gate_proj"},
    "gpt_neox": {"embed_out": "lm_head"},
    "deepseek_v4": {
        "attn": "self_attn",
        "ffn": "mlp",
        "wq_a": "q_a_proj",
        "wq_b": "q_b_proj",
        "wkv": "kv_proj",
        "wo_a": "o_a_proj",
        "wo_b": "o_b_proj",
        "wgate": "gate_proj",
        "indexer": "compressor.indexer",
        "head": "lm_head",
        "embed": "embed_tokens",
    },
}


def part_alias(part: str, model_type: str) -> str | None:
    """What runtimes call one part of a dotted name, if not the same."""
    return _PARTS.get(model_type, {}).get(part) or _GATED.get(part)


def runtime_names(name: str, model_type: str) -> list[str]:
    """Other names that a config written by someone else may use for this module."""
    names = [name]
    if model_type in _PARTS:
        names.append(re.sub(r"[^.]+", lambda part: part_alias(part[0], model_type) or part[0], name))
    names += [new + alias[len(old) :] for alias in names for old, new in _PREFIXES if alias.startswith(old)]
    return names[1:]
