"""A tiny random model of any family in transformers, made by shrinking its default config.

Every width is a multiple of 128, so that no scheme fails on a shape.
"""

import re
from copy import deepcopy
from types import NoneType

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from support import tiny

MAX_PARAMETERS = 40_000_000
CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "bert": "BertForMaskedLM",
    "distilbert": "DistilBertForMaskedLM",
    "t5": "T5ForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}

# A value, and the config keys that take it wherever a family has them.
_SMALL = (
    (256, "hidden_size d_model n_embd dim embed_dim embedding_size out_hidden_size word_embed_proj_dim"),
    (256, "vocab_size vocab_size_per_layer_input hidden_dim lru_width attention_hidden_size"),
    (256, "intermediate_size ffn_dim ffn_hidden_size d_ff n_inner encoder_ffn_dim decoder_ffn_dim"),
    (256, "intermediate_size_mlp dense_intermediate_size moe_intermediate_size expert_ffn_hidden_size"),
    (256, "shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (512, "max_position_embeddings n_positions mamba_d_ssm"),
    (2, "num_hidden_layers n_layer n_layers num_layers depth"),
    (2, "encoder_layers decoder_layers num_decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads o_groups"),
    (64, "head_dim d_kv global_head_dim linear_key_head_dim linear_value_head_dim"),
    (4, "linear_num_value_heads linear_num_heads swa_num_attention_heads"),
    (8, "mamba_num_heads mamba_n_heads"),
    (64, "mamba_head_dim mamba_d_head mamba_d_state ssm_state_size"),
    (128, "q_lora_rank o_lora_rank hidden_size_per_layer_input"),
    (32, "rotary_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts"),
    (1, "n_shared_experts num_shared_experts first_k_dense_replace num_dense_layers n_group topk_group"),
    (1, "n_groups mamba_n_groups bos_token_id decoder_start_token_id"),
    (0, "num_kv_shared_layers num_nextn_predict_layers pad_token_id"),
    (2, "eos_token_id"),
)
SMALL = {key: value for value, keys in _SMALL for key in keys.split()}

# Where transformers saves other names than the published checkpoints have, which are what vLLM reads.
_NESTED_TOWERS = ("clip_vision_model", "siglip_vision_model")
_PUBLISHED_NAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^hc_head\.hc_": "hc_head_",
        r"attn\.norm\.": "attn.kv_norm.",
    },
    "kimi_linear": {r"block_sparse_moe\.(\w+_proj)": r"mlp.\1"},
}

_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DENSE_FIRST = {"first_k_dense_replace": 1, "moe_layer_freq": 1}
_HEADS = {"head_dim": 64}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "conv_dim": 256}
_LFM2 = _CONVOLUTIONS | {"block_dim": 256, "block_ff_dim": 256}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}}
_GEMMA4 = {"num_experts": None, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
OVERRIDES = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v3": _SIGMOID,
    "deepseek_v32": _SIGMOID,
    "falcon": {
        "num_key_value_heads": None,
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
        "ffn_hidden_size": 1024,
    },
    "deepseek_v4": {"head_dim": 512, "num_key_value_heads": 1, "qk_rope_head_dim": 64, "num_hash_layers": 1},
    "gemma3n_text": {"intermediate_size": 256, "laurel_rank": 128},
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": _HEADS,
    "glm4_moe_lite": _SIGMOID | _DENSE_FIRST,
    "glm4v": {"attention_bias": True},
    "glm4v_moe": _HEADS | {"use_qk_norm": False},
    "glm_moe_dsa": _SIGMOID,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hy_v3": _DENSE_FIRST | {"expert_hidden_dim": 256, "route_norm": True, "qk_norm": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _DENSE_FIRST | {"mla_use_nope": True, "q_lora_rank": None, "linear_num_heads": 32},
    "lfm2": _LFM2 | {"num_hidden_layers": 2},
    "lfm2_moe": _CONVOLUTIONS,
    "lfm2_vl": _LFM2,
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "param2moe": _HEADS,
    "qwen2_5_vl": _MROPE,
    "qwen2_vl": _MROPE,
    "qwen3_omni_moe_thinker": {"norm_topk_prob": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "t5": {"decoder_start_token_id": 1},
}
"""What a family's language model needs beyond `SMALL`: mostly keys that only its published configs have."""


def _shrunk(config, sizes, overrides):
    defaults = config.to_dict()
    settings = {key: value for key, value in sizes.items() if type(defaults.get(key, "")) in (int, NoneType)}
    # A list with an entry for each layer keeps one layer of each type.
    depth = getattr(config, "num_hidden_layers", None)
    per_layer = {key: value for key, value in defaults.items() if type(value) is list and len(value) == depth}
    if per_layer:
        layers = zip(*per_layer.values(), strict=True)
        kinds = list({str(layer): layer for layer in layers}.values())[:4]
        kinds = kinds * 2 if len(kinds) == 1 else kinds
        settings |= dict(zip(per_layer, map(list, zip(*kinds, strict=True)), strict=True))
        settings |= {"num_hidden_layers": len(kinds)}
    if defaults.get("kv_lora_rank"):  # vLLM has kernels only for the real sizes of latent attention's heads
        settings["num_key_value_heads"] = sizes["num_attention_heads"]
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        nested = getattr(config, name, None)
        if nested is None and name == "vision_config":
            nested = config.sub_configs[name]()
        if nested:
            own = overrides if name == "text_config" else {}
            settings[name] = _shrunk(nested, sizes, own) | {"model_type": nested.model_type}
    return settings if "text_config" in settings else settings | overrides


@torch.no_grad()
def _make_uneven(model):
    """Give every row, group, norm and bias a size of its own, so that a misplaced scale shows in the logits.

    The weights also grow until each layer's output is as large as its input.
    """
    for parameter in model.parameters():
        if parameter.ndim == 1 or parameter.shape[1] == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        elif parameter.ndim < 4:
            *rows, columns = parameter.shape
            sizes = torch.rand(*rows, 1) + torch.rand(*rows, -(-columns // 16)) - 1.2
            parameter.normal_(std=columns**-0.5).mul_(sizes.exp().repeat_interleave(16, -1)[..., :columns])
    return model


def save(family, folder, dtype=torch.bfloat16, sizes=None, overrides=None, uneven=False):
    """`sizes` replaces entries of `SMALL`, and `overrides` those of `OVERRIDES`."""
    model_class = getattr(transformers, CLASSES[family])
    settings = _shrunk(
        model_class.config_class(), SMALL | (sizes or {}), OVERRIDES.get(family, {}) | (overrides or {})
    )
    config = model_class.config_class(**deepcopy(settings))
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in model_class(config).parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{family} stays large: add its sizes to SMALL or OVERRIDES")
    model = tiny.make(model_class, settings)
    (_make_uneven(model) if uneven else model).to(dtype).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    renames = _PUBLISHED_NAMES.get(family, {})
    if getattr(getattr(config, "vision_config", None), "model_type", None) in _NESTED_TOWERS:
        renames = {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
    for pattern, replacement in renames.items():
        file = folder / "model.safetensors"
        tensors = {
            re.sub(pattern, replacement, name): tensor.clone() for name, tensor in load_file(file).items()
        }
        save_file(tensors, file, {"format": "pt"})
    return folder
