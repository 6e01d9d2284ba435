"""MTP heads for the tiny models, under the names that published checkpoints have. transformers saves none."""

import torch

from support import tiny

AS_A_LAYER = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
"""These store the head as one more layer, with copies of the embedding and of the output head."""
FAMILIES = (*AS_A_LAYER, "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
COPIES = ("embed_tokens", "shared_head.head")


def add_head(source, folder, without=()):
    """A copy of a tiny model with a head whose block repeats the last layer, less the modules `without`."""
    weights, config = tiny.tensors(source), tiny.config(source)
    text = config.get("text_config", config)
    depth, hidden = text["num_hidden_layers"], text["hidden_size"]
    last = f".layers.{depth - 1}."
    block = {name.partition(last)[2]: tensor for name, tensor in weights.items() if last in name}
    embedding = next(tensor for name, tensor in weights.items() if "embed_tokens" in name)
    projection = torch.linspace(-0.1, 0.1, 2 * hidden * hidden, dtype=embedding.dtype).view(hidden, -1)
    norm = torch.ones(hidden, dtype=embedding.dtype)
    if config["model_type"] in AS_A_LAYER:
        prefix, text["num_nextn_predict_layers"] = f"model.layers.{depth}.", 1
        own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), norm) | dict.fromkeys(COPIES, embedding)
        own["eh_proj"] = projection
    else:
        prefix, block = "mtp.", {f"layers.0.{name}": tensor for name, tensor in block.items()}
        own = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), norm) | {
            "fc": projection
        }
        if config["model_type"] != "qwen3_next":
            text["mtp_num_hidden_layers"] = 1
    head = block | {f"{name}.weight": tensor for name, tensor in own.items()}
    kept = {prefix + name: tensor.clone() for name, tensor in head.items() if not name.startswith(without)}
    return tiny.rewrite(source, folder, weights | kept, **config)


def in_fp8_blocks(source, folder):
    """As DeepSeek publishes its models: the layers' projections are FP8, those of the head's block too."""
    weights = tiny.tensors(source)
    for name in [name for name in weights if "_proj" in name and "eh_proj" not in name]:
        blocks = [-(-size // 128) for size in weights[name].shape]
        weights |= {name: weights[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(blocks)}
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return tiny.rewrite(source, folder, weights, quantization_config=declared)


def with_stacked_experts(source, folder):
    """As later Qwen releases store a head's experts."""
    weights, experts = tiny.tensors(source), "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack(
            [weights.pop(name) for name in sorted(weights) if name.startswith(experts) and part in name]
        )
        for part in ("gate_proj", "up_proj", "down_proj")
    )
    stacked = {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    return tiny.rewrite(source, folder, weights | stacked)
