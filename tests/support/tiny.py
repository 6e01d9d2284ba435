"""Tiny random models of width 128, built by transformers' own classes."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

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


def build(family, dtype=torch.bfloat16, **overrides):
    class_name, extra = FAMILIES[family]
    settings = TEXT | extra | overrides
    if tower := settings.pop("vision_config", None):
        tied = settings["tie_word_embeddings"]
        settings = {"text_config": settings, "vision_config": dict(tower), "tie_word_embeddings": tied}
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # zeros would hide a bias that went astray
            parameter.data.normal_(std=0.02)
    return model.to(dtype).eval()


def save(family, folder, dtype=torch.bfloat16, shard_size="1GB", stacked=False, **overrides):
    """With `stacked`, experts are saved as the banks that transformers holds in memory."""
    transformers.logging.disable_progress_bar()
    build(family, dtype, **overrides).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not stacked
    )
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """One token for each printable character."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *string.printable]
    tokens += [f"<{index}>" for index in range(VOCABULARY - len(tokens))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def tensors(folder):
    return {
        name: tensor.clone()
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def config(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(source, folder, weights=None, **config_changes):
    """A single-file copy of a checkpoint, with other tensors or other top-level config keys."""
    weights = tensors(source) if weights is None else weights
    settings = config(source) | config_changes
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous() for name, tensor in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    (folder / "config.json").write_text(json.dumps(settings))
    save_tokenizer(folder)
    return folder


def load(folder):
    """Load with stock transformers, insisting on every key, and run once so that weights are decompressed."""
    model_class = getattr(transformers, config(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    logits(model)
    return model


@torch.no_grad()
def logits(model):
    ids = torch.arange(4, 36)[None]
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0].float()


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()
