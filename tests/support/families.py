"""The config settings of the tiny models that `tiny.py` makes."""

VOCABULARY = 128
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_HEADS = {"head_dim": 32}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_shared_experts": 1,
}
_GROUPED = _DEEPSEEK | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_MLA = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
_LINEAR = _HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED = {"shared_expert_intermediate_size": 128}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 128,
}

# Each family's class, and what its config needs beside TEXT. Multimodal ones nest that as `text_config`.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", _HEADS),
    "gemma2": ("Gemma2ForCausalLM", _HEADS),
    "phi": ("PhiForCausalLM", {}),
    "phi3": ("Phi3ForCausalLM", {}),
    "starcoder2": ("Starcoder2ForCausalLM", {}),
    "gpt_neox": ("GPTNeoXForCausalLM", {}),
    "falcon": ("FalconForCausalLM", {}),
    "bloom": ("BloomForCausalLM", {}),
    "opt": ("OPTForCausalLM", {"ffn_dim": 256, "word_embed_proj_dim": 128}),
    "gpt2": ("GPT2LMHeadModel", {"tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", _LOCAL),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _MOE | _SHARED),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _MOE),
    "qwen3_next": ("Qwen3NextForCausalLM", _MOE | _SHARED | _LINEAR),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _LINEAR),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _MOE | _SHARED | _LINEAR),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _GROUPED | _MLA | {"num_key_value_heads": 4}),
    "glm4_moe": ("Glm4MoeForCausalLM", _GROUPED | _HEADS),
    "granitemoe": ("GraniteMoeForCausalLM", _LOCAL),
    "gpt_oss": ("GptOssForCausalLM", _LOCAL | _HEADS),
    "llama4_text": ("Llama4ForCausalLM", _LOCAL | _HEADS | {"intermediate_size_mlp": 256}),
    "bert": ("BertForMaskedLM", {"tie_word_embeddings": True}),
    "distilbert": ("DistilBertModel", {"hidden_dim": 256}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_kv": 32, "d_ff": 256, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"vision_config": _TOWER | {"model_type": "clip_vision_model"}},
    ),
    "gemma3": ("Gemma3ForConditionalGeneration", _HEADS | {"vision_config": _TOWER}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _LINEAR | {"vision_config": _QWEN_TOWER}),
}

# Models of width 64 over bytes, whose larger weights make one rounding method differ from another.
BYTE_VOCABULARY = 256
NARROW = {
    "vocab_size": BYTE_VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
NARROW_FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "gemma2": {},
    "olmo2": {},
    "gpt2": {"tie_word_embeddings": True},
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL | {"head_dim": 16},
    "gpt_oss": _LOCAL,
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 96, "num_experts_per_tok": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "moe_intermediate_size": 96,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["moe", "moe"],
    },
}
