"""Twins of large public checkpoints: their real headers, over sparse files of zeros."""

import json
from math import prod

BYTES = {"I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F8_E8M0": 1, "F8_E4M3": 1, "I8": 1, "U8": 1}


def write_sparse(path, tensors, metadata=None):
    """`tensors` maps names to (dtype, shape). The header comes out as the safetensors library writes it."""
    order = list(BYTES)
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape) in sorted(
        tensors.items(), key=lambda tensor: (order.index(tensor[1][0]), tensor[0])
    ):
        start, end = end, end + BYTES[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + end)


def write_twin(folder, config, shards, metadata=None):
    folder.mkdir(parents=True, exist_ok=True)
    for file, tensors in shards.items():
        write_sparse(folder / file, tensors, (metadata or {}).get(file))
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def under(prefix, tensors):
    return {f"{prefix}.{name}": spec for name, spec in tensors.items()}


def dense(**shapes):
    return {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_30B_A3B = LLAMA_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def decoder_shards(config):
    """Of a Llama or a Qwen3-MoE, with a shard for each block."""
    hidden, vocabulary, head = config["hidden_size"], config["vocab_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]

    def mlp(width):
        return dense(gate_proj=[width, hidden], up_proj=[width, hidden], down_proj=[hidden, width])

    attention = dense(
        q_proj=[queries, hidden], k_proj=[keys, hidden], v_proj=[keys, hidden], o_proj=[hidden, queries]
    )
    if experts := config.get("num_experts"):
        attention |= dense(q_norm=[head], k_norm=[head])
        feed_forward = dense(gate=[experts, hidden])
        for index in range(experts):
            feed_forward |= under(f"experts.{index}", mlp(config["moe_intermediate_size"]))
    else:
        feed_forward = mlp(config["intermediate_size"])
    block = dense(input_layernorm=[hidden], post_attention_layernorm=[hidden])
    block |= under("self_attn", attention) | under("mlp", feed_forward)
    shards = [
        under("model", dense(embed_tokens=[vocabulary, hidden], norm=[hidden])),
        *(under(f"model.layers.{layer}", block) for layer in range(config["num_hidden_layers"])),
        dense(lm_head=[vocabulary, hidden]),
    ]
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)
    }


def write_decoder(folder, config):
    return write_twin(folder, config, decoder_shards(config))


def deepseek_v4_shards(layers=43, experts=256, shrink=1):
    """`shrink` divides the widths, for a model small enough to fill with values."""
    hidden, width, rank, vocabulary = 4096 // shrink, 2048 // shrink, 1024 // shrink, 129280 // shrink

    def fp8(name, rows, columns):
        scale = ("F8_E8M0", [-(-rows // 128), -(-columns // 128)])
        return {f"{name}.weight": ("F8_E4M3", [rows, columns]), f"{name}.scale": scale}

    def fp4(name, rows, columns):
        return {
            f"{name}.weight": ("I8", [rows, columns // 2]),
            f"{name}.scale": ("F8_E8M0", [rows, columns // 32]),
        }

    def expert(name, format):
        return (
            format(f"{name}.w1", width, hidden)
            | format(f"{name}.w3", width, hidden)
            | format(f"{name}.w2", hidden, width)
        )

    def mixing(name, rows, scales):
        shapes = {"fn": [rows, 4 * hidden], "base": [rows], "scale": [scales]}
        return {f"hc_{name}_{part}": ("F32", shape) for part, shape in shapes.items()}

    def compressor(name, ratio, rows, norm):
        return under(
            name,
            {"ape": ("F32", [ratio, rows])} | dense(wkv=[rows, hidden], wgate=[rows, hidden], norm=[norm]),
        )

    def block(layer):
        attention = fp8("wq_a", rank, hidden) | fp8("wq_b", 32 * rank, rank) | fp8("wkv", rank // 2, hidden)
        attention |= fp8("wo_a", 8 * rank, hidden) | fp8("wo_b", hidden, 8 * rank)
        attention |= dense(q_norm=[rank], kv_norm=[rank // 2]) | {"attn_sink": ("F32", [64])}
        if layer >= 2 and layer % 2:
            attention |= compressor("compressor", 128, rank // 2, rank // 2)
        elif layer >= 2:
            attention |= compressor("compressor", 4, rank, rank // 2) | compressor(
                "indexer.compressor", 4, 256, 128
            )
            attention |= under("indexer", fp8("wq_b", 8 * rank, rank) | dense(weights_proj=[64, hidden]))
        ffn = expert("shared_experts", fp8) | dense(gate=[experts, hidden])
        ffn |= (
            {"gate.tid2eid": ("I64", [vocabulary, 6])}
            if 0 <= layer < 3
            else {"gate.bias": ("F32", [experts])}
        )
        for index in range(experts):
            ffn |= expert(f"experts.{index}", fp4)
        own = dense(attn_norm=[hidden], ffn_norm=[hidden]) | mixing("attn", 24, 3) | mixing("ffn", 24, 3)
        return own | under("attn", attention) | under("ffn", ffn)

    mtp = block(-1) | fp8("e_proj", hidden, hidden) | fp8("h_proj", hidden, hidden) | mixing("head", 4, 1)
    shards = [
        dense(embed=[vocabulary, hidden]),
        *(under(f"layers.{layer}", block(layer)) for layer in range(layers)),
        dense(head=[vocabulary, hidden], norm=[hidden]) | mixing("head", 4, 1),
        under("mtp.0", mtp | dense(enorm=[hidden], hnorm=[hidden], norm=[hidden])),
    ]
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)
    }


def deepseek_v4_config(layers=43, hidden=4096):
    return {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "expert_dtype": "fp4",
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    }


def deepseek_v4_flash(folder):
    """69,187 tensors in 46 shards: FP4 experts and FP8 attention under DeepSeek's own names."""
    return write_twin(folder, deepseek_v4_config(), deepseek_v4_shards())


def qwen38_nvfp4(folder):
    """unsloth/Qwen3.8-27B-NVFP4: 1,968 tensors, in two overlapping groups."""
    hidden, width, vocabulary = 5120, 17408, 248320
    mlp = {"gate_proj": [width, hidden], "up_proj": [width, hidden], "down_proj": [hidden, width]}
    full = {
        "q_proj": [12288, hidden],
        "k_proj": [1024, hidden],
        "v_proj": [1024, hidden],
        "o_proj": [hidden, 6144],
    }
    norms = dense(input_layernorm=[hidden], post_attention_layernorm=[hidden])

    def stored_as(parts, shapes):
        return {
            f"{name}.{part}": spec for name, shape in shapes.items() for part, spec in parts(*shape).items()
        }

    def fp8(rows, columns):
        return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("BF16", [rows, 1])}

    def nvfp4(rows, columns):
        codes = {
            "weight_packed": ("U8", [rows, columns // 2]),
            "weight_scale": ("F8_E4M3", [rows, columns // 16]),
        }
        return codes | dict.fromkeys(("weight_global_scale", "input_global_scale"), ("F32", [1]))

    def biased(*shape):
        return {"weight": ("BF16", list(shape)), "bias": ("BF16", [shape[0]])}

    tensors = stored_as(fp8, {"lm_head": [vocabulary, hidden]})
    tensors |= under("model.language_model", dense(embed_tokens=[vocabulary, hidden], norm=[hidden]))
    ignore = ["re:^mtp.*"]
    for layer in range(64):
        prefix = f"model.language_model.layers.{layer}"
        tensors |= under(prefix, norms | under("mlp", stored_as(nvfp4 if layer < 56 else fp8, mlp)))
        if layer % 4 == 3:
            cache = dict.fromkeys(("k_scale", "v_scale"), ("BF16", [1]))
            tensors |= under(
                f"{prefix}.self_attn", stored_as(fp8, full) | dense(q_norm=[256], k_norm=[256]) | cache
            )
            continue
        own = stored_as(
            fp8, {"in_proj_qkv": [10240, hidden], "in_proj_z": [6144, hidden], "out_proj": [hidden, 6144]}
        )
        own |= dense(in_proj_a=[48, hidden], in_proj_b=[48, hidden], conv1d=[10240, 1, 4], norm=[128])
        tensors |= under(f"{prefix}.linear_attn", own | dict.fromkeys(("A_log", "dt_bias"), ("BF16", [48])))
        ignore += [f"{prefix}.linear_attn{leaf}" for leaf in ("", ".norm", ".in_proj_a", ".in_proj_b")]
    tower = {"merger.linear_fc1": [4608, 4608], "merger.linear_fc2": [hidden, 4608], "merger.norm": [1152]}
    for block in range(27):
        shapes = {"attn.qkv": [3456, 1152], "attn.proj": [1152, 1152], "norm1": [1152], "norm2": [1152]}
        tower |= under(
            f"blocks.{block}", shapes | {"mlp.linear_fc1": [4304, 1152], "mlp.linear_fc2": [1152, 4304]}
        )
    ignore += [f"model.visual.{name}" for name, shape in tower.items() if len(shape) == 2]
    tower["patch_embed.proj"] = [1152, 3, 2, 16, 16]
    tensors |= under("model.visual", stored_as(biased, tower) | dense(pos_embed=[2304, 1152]))

    mtp = dense(
        fc=[hidden, 2 * hidden], norm=[hidden], pre_fc_norm_embedding=[hidden], pre_fc_norm_hidden=[hidden]
    )
    attention = under("self_attn", dense(**full, q_norm=[256], k_norm=[256]))
    mtp |= under("layers.0", norms | attention | under("mlp", dense(**mlp)))

    eight = {"num_bits": 8, "type": "float", "symmetric": True}
    four = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    groups = {
        "group_0": {
            "format": "float-quantized",
            "targets": [
                r"re:.*self_attn\.(q|k|v|o)_proj$",
                r"re:.*linear_attn\.(in_proj_qkv|in_proj_z|out_proj)$",
                r"re:.*lm_head",
                r"re:.*layers\.(56|57|58|59|60|61|62|63)\.mlp\.(gate|up|down)_proj$",
            ],
            "weights": eight | {"strategy": "channel"},
            "input_activations": eight | {"strategy": "token", "dynamic": True},
        },
        "group_1": {
            "format": "nvfp4-pack-quantized",
            "targets": [r"re:.*mlp\.(gate|up|down)_proj$"],
            "weights": four | {"actorder": "static"},
            "input_activations": four | {"dynamic": "local"},
        },
    }
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": {"num_hidden_layers": 64, "hidden_size": hidden, "dtype": "bfloat16"},
        "tie_word_embeddings": False,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "mixed-precision",
            "config_groups": groups,
            "ignore": ignore,
            "kv_cache_scheme": eight | {"strategy": "tensor"},
        },
    }
    shards = {"model.safetensors": tensors, "model_mtp.safetensors": under("mtp", mtp)}
    return write_twin(folder, config, shards, {"model.safetensors": {"format": "pt"}})


def served_qwen(folder):
    """The Qwen twin, with the sizes that a server builds the model from."""
    config = json.loads((qwen38_nvfp4(folder) / "config.json").read_text())
    text = {"model_type": "qwen3_5_text", "intermediate_size": 17408, "vocab_size": 248320, "head_dim": 256}
    text |= {"num_attention_heads": 24, "num_key_value_heads": 4, "max_position_embeddings": 262144}
    text |= {
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
        "mamba_ssm_dtype": "float32",
    }
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128}
    config["text_config"] |= text
    config["vision_config"] = {"depth": 27, "hidden_size": 1152, "out_hidden_size": 5120, "num_heads": 16}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def served_deepseek(folder, experts=8):
    """The DeepSeek twin likewise. Its loader takes minutes over all 256 experts."""
    config = deepseek_v4_config() | {"n_routed_experts": experts, "num_attention_heads": 64, "head_dim": 512}
    config |= {"sliding_window": 128, "index_head_dim": 128, "max_position_embeddings": 2**20}
    config |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "num_hash_layers": 3, "qk_rope_head_dim": 64}
    config |= {"topk_method": "noaux_tc"}
    config["quantization_config"] |= {"activation_scheme": "dynamic"}
    return write_twin(folder, config, deepseek_v4_shards(experts=experts))


SERVED = {"qwen3_5": served_qwen, "deepseek_v4": served_deepseek}
