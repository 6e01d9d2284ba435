"""Somebody else's GGUF file: a tiny Llama, written by the `gguf` package with none of our tables."""

import json

import gguf
import numpy as np

from support import tiny

_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8)


def paired(weight, heads):
    """The rows of q or k in llama.cpp's order, as its converter makes it."""
    return weight.reshape(heads, 2, -1, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


def write(source, path, dtype="F32", rows=None, change=lambda writer, tensors: None, **options):
    """`rows` pads or cuts the vocabulary. `change` may alter keys, and the arrays and types by name."""
    config = json.loads((source / "config.json").read_text())
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    rows = rows or config["vocab_size"]
    writer = gguf.GGUFWriter(path, options.pop("architecture", "llama"), **options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(vocabulary, key=vocabulary.get)[:rows]
    padding = [f"[PAD{index}]" for index in range(len(tokens), rows)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types([3] * 4 + [1] * (len(tokens) - 4) + [5] * len(padding))
    writer.add_token_merges(["<no> <pair>"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for name, tensor in tiny.tensors(source).items():
        values, leaf = tensor.float().numpy(), name.split(".")[-2]
        if leaf in heads:
            values = paired(values, heads[leaf])
        if leaf in ("embed_tokens", "lm_head"):
            values = np.pad(values[:rows], ((0, len(padding)), (0, 0)))
        own = gguf.GGMLQuantizationType[dtype if values.ndim == 2 else "F32"]
        tensors[_NAMES.get_name(name, (".weight",))] = gguf.quantize(values, own), own
    change(writer, tensors)
    for name, (data, own) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
