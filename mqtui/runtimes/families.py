"""How stock transformers fares with each model family, by `model_type`.

The first two lists come from loading a tiny quantized model of each: see benchmarks/families.py.
"""

_LOADS = """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bamba bart beam bert bert-generation
    big_bird bigbird_pegasus biogpt bitnet blenderbot-small bloom camembert cohere cohere2 cohere2_moe
    cohere2_vision cosmos3_omni cwm data2vec-text deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
    deepseek_vl deepseek_vl_hybrid diffllama distilbert doge dory dots1 dots3_note_text electra ernie
    ernie4_5 ernie4_5_moe evolla exaone exaone4 exaone4_5 exaone_moe falcon_h1 flex_olmo flint fuyu gemma
    gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text git glm
    glm4 glm4_moe glm4_moe_lite glm_moe_dsa got_ocr2 gpt_neo gpt_neox gpt_neox_japanese granite
    granite_docling granite_swa helium hunyuan_v1_dense hunyuan_v1_moe hyperclovax hyperclovax_vision_v2
    idefics2 idefics3 internlm3 internvl iquestcoder jais2 jamba kolibri1 kosmos-2.5 lfm2 lfm2_vl lfm3
    lfm3_vl lighton_ocr llama llama4 llama4_text llava llava_next llava_next_video llava_onevision
    llava_onevision1_5 marian mbart megatron-bert mellum mimo_v2_flash minicpm3 minicpm_ocr minicpmv4_6
    minicpmv4_7 minimax minimax_m2 ministral ministral3 mistral mistral3 mixtral mllama moshi
    moss_transcribe_diarize muse_glimmer mvp nemotron nemotron_h olmo olmo2 olmo3 olmoe opt ovis2 paligemma
    param2moe pegasus persimmon phi phi3 phimoe plbart pp_chart2table prophetnet qwen2 qwen2_moe qwen3
    qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen4 qwen4_exp
    qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text rembert roberta roberta-prelayernorm roc_bert
    roformer sarvam_mla sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open stablelm starcoder2
    t5gemma2 trocr vaultgemma video_llama_3 video_llava vipllava whisper xlm-roberta xlm-roberta-xl youtu
"""
# Their classes rename or split linear layers as they load, or read a packed layer's missing `weight`.
_FAILS = """
    axk2 ergo falcon hrm_text hy_v3 kimi_k25 laguna minicpm5_moe minimax_m3_vl mistral_large4
    modernbert-decoder nanochat olmo_hybrid ovis2_5 phi4_multimodal qianfan_ocr rwkv t5 unlimited_ocr
"""

FAILING = frozenset(_FAILS.split())
STACKED_ONLY = frozenset({"gpt_oss", "granitemoe", "granitemoeshared", "granitemoehybrid"})
"""Experts load only as banks. Servers have their own loaders for them, unconfirmed with split experts."""
NO_SPLIT_EXPERTS = STACKED_ONLY | {"qwen3_vl_moe"}
SPLIT_EXPERTS_ONLY = frozenset({"llama4", "llama4_text"})
"""In a quantized model, each expert is a linear layer of its own."""
LINEAR_ROUTERS = frozenset({"llama4", "llama4_text", "jamba", "phimoe"})
TRIED = frozenset(_LOADS.split()) | FAILING | NO_SPLIT_EXPERTS
