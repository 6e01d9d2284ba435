"""Configs as their publishers wrote them, with older keys and omitted defaults, and twins of them."""

import copy

import torch
import transformers

from support import tiny, twins


def _config(kind, name, hidden, mlp, heads, kv_heads, vocabulary, context, **others):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "vocab_size": vocabulary,
    }
    sizes |= {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }
    return (
        {"model_type": kind, "architectures": [f"{name}ForCausalLM"], "torch_dtype": "bfloat16"}
        | sizes
        | others
    )


def _around(kind, name, text, vision):
    architectures = [f"{name}ForConditionalGeneration"]
    return {"model_type": kind, "architectures": architectures, "text_config": text, "vision_config": vision}


def _longrope(kind, pairs):
    factors = {"long_factor": [2.0] * pairs, "short_factor": [1] * pairs}
    return {"rope_scaling": {"type": kind, **factors}, "sliding_window": 262144, **_ORIGINAL}


_ORIGINAL = {"original_max_position_embeddings": 4096}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 = {"rope_theta": 500000.0, "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 8192}}
_TIED = {"tie_word_embeddings": True}
_NEMO = _config("mistral", "Mistral", 5120, 14336, 32, 8, 131072, 131072, head_dim=128, sliding_window=None)
_GEMMA = {
    "model_type": "gemma3_text",
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA_27B = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "head_dim": 128}
_GEMMA_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168}
_TOWER = {"num_hidden_layers": 1, "vision_use_head": False}
_GRANITE = {"attention_multiplier": 0.0078125, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

CONFIGS = {
    "Llama 2 7B": _config("llama", "Llama", 4096, 11008, 32, 32, 32000, 4096, rope_scaling=None),
    "Llama 3.1 70B": _config("llama", "Llama", 8192, 28672, 64, 8, 128256, 131072, **_LLAMA3),
    "Llama 3.2 1B": _config("llama", "Llama", 2048, 8192, 32, 8, 128256, 131072, **_LLAMA3, **_TIED),
    "Mistral 7B v0.1": _config("mistral", "Mistral", 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    "Mistral Nemo": _NEMO,
    "Mistral Small 3.1": _around(
        "mistral3", "Mistral3", _NEMO, {"model_type": "pixtral", "num_hidden_layers": 1}
    ),
    "Mixtral 8x7B": _config(
        "mixtral", "Mixtral", 4096, 14336, 32, 8, 32000, 32768, num_local_experts=8, num_experts_per_tok=2
    ),
    "Qwen2.5 72B": _config(
        "qwen2", "Qwen2", 8192, 29568, 64, 8, 152064, 32768, sliding_window=4096, use_sliding_window=False
    ),
    "Qwen3 8B": _config(
        "qwen3", "Qwen3", 4096, 12288, 32, 8, 151936, 40960, head_dim=128, rope_theta=1000000
    ),
    "Qwen3 30B-A3B": _config(
        "qwen3_moe", "Qwen3Moe", 2048, 6144, 32, 4, 151936, 40960, head_dim=128, **_EXPERTS
    ),
    "Gemma 3 1B": _config(
        "gemma3_text", "Gemma3", 1152, 6912, 4, 1, 262144, 32768, num_hidden_layers=6, sliding_window=512
    ),
    "Gemma 3 4B": _around(
        "gemma3",
        "Gemma3",
        _GEMMA | {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 6},
        _TOWER,
    ),
    "Gemma 3 27B": _around("gemma3", "Gemma3", _GEMMA | _GEMMA_27B, _TOWER),
    "Granite 3.3 8B": _config(
        "granite", "Granite", 4096, 12800, 32, 8, 49159, 131072, logits_scaling=16.0, **_GRANITE, **_TIED
    ),
    "Phi-3 mini 4k": _config(
        "phi3", "Phi3", 3072, 8192, 32, 32, 32064, 4096, sliding_window=2047, **_ORIGINAL
    ),
    "Phi-3 mini 128k": _config("phi3", "Phi3", 3072, 8192, 32, 32, 32064, 131072, **_longrope("su", 48)),
    "Phi-4 mini": _config(
        "phi3",
        "Phi3",
        3072,
        8192,
        24,
        8,
        200064,
        131072,
        partial_rotary_factor=0.75,
        **_longrope("longrope", 48),
        **_TIED,
    ),
}
"""Most have only a few of their layers. llama.cpp knows Gemma 3 27B by its depth."""

_PUBLISHED_NAMES = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal": "multi_modal",
}


def write_twin(folder, config, stores_head=False):
    """With the tensors of the model that transformers builds. Returns the config as transformers reads it."""
    read = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(read)
    tensors = {name: ("BF16", list(own.shape)) for name, own in model.named_parameters()}
    if stores_head or config["model_type"] == "mistral3":  # transformers ties that one by default
        tensors["language_model." * ("text_config" in config) + "lm_head.weight"] = (
            "BF16",
            list(model.lm_head.weight.shape),
        )
    for loaded, published in _PUBLISHED_NAMES.items():
        tensors = {name.replace(loaded, published): spec for name, spec in tensors.items()}
    twins.write_twin(folder, config, {"model.safetensors": tensors})
    tiny.save_tokenizer(folder)
    return read.to_dict()
