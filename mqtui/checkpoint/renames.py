"""The names that runtimes give to modules. They rename tensors as they load, but not targets."""

import re
from typing import Any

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

DRAFT_LAYER = "midlayer"
"""An EAGLE draft's only layer, which vLLM numbers after the last of the model that it drafts for."""

_BERT = ((r"attention\.self\.(query|key|value)$", "attention.output.qkv_proj"),)
VLLM_RENAMES = {
    "bert": _BERT,
    "falcon_h1": ((r"self_attn\.", ""),),
    "granitemoehybrid": ((r"mamba\.", "mixer."),),
    "kimi_linear": ((r"f_a_proj$", "in_proj_qkvgfab"),),
    "nemotron_h": ((r"(experts\.\d+)\.up_proj$", r"\1.None"),),  # its experts' missing gate has that name
    "roberta": _BERT,
    "whisper": (
        (r"(fc[12])$", r"mlp.\1"),
        (r"encoder_attn\.[kv]_proj$", "encoder_attn.kv_proj"),
        (r"(layers\.\d+)\.", r"\1.layers."),  # likely a bug, so targets also cover the earlier names
    ),
    "xlm-roberta": _BERT,
}
"""By family, the steps from a stored name to the one that vLLM matches against the targets."""
UNNAMED_LAYERS = {"minicpm3": (".q_a_proj", "ReplicatedLinear")}
"""Layers that vLLM builds without a name, so that only their class can be a target."""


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


def is_draft(config: dict[str, Any]) -> bool:
    return "eagle" in str(config.get("architectures")).lower() and config.get("num_hidden_layers") == 1


def vllm_names(name: str, config: dict[str, Any]) -> list[str]:
    """The stored name, then its form after each step of renaming."""
    names = [name]
    for pattern, replacement in VLLM_RENAMES.get(str(config.get("model_type")), ()):
        names.append(re.sub(pattern, replacement, names[-1]))
    depth = config.get("num_hidden_layers")
    if config.get("model_type") == "falcon_h1" and isinstance(depth, int):  # numbered after all the layers
        names.append(
            re.sub(r"layers\.(\d+)\.mamba", lambda found: f"{depth + int(found[1])}.mixer", names[-1])
        )
    return names


def vllm_class(name: str, config: dict[str, Any]) -> str | None:
    """The class name that vLLM matches against the targets, if it builds this layer without a name."""
    ending, class_name = UNNAMED_LAYERS.get(str(config.get("model_type")), ("", None))
    return class_name if name.endswith(ending) else None
