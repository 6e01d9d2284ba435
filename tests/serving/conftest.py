import json
from functools import cache

import pytest
from support import twins


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return twins.served_qwen(tmp_path_factory.mktemp("twins") / "qwen")


@pytest.fixture(scope="session")
def dense_twin(tmp_path_factory):
    """A decoder's headers, by default of Llama 3 8B. Other keywords go into its config."""

    @cache
    def make(layers=32, width=14336, key_heads=8, dtype="BF16", rope=None, **keys):
        shapes = {"q_proj": [4096, 4096], "o_proj": [4096, 4096]}
        block = twins.under("self_attn", twins.dense(**shapes))
        block |= twins.under(
            "self_attn", twins.dense(k_proj=[key_heads * 128, 4096], v_proj=[key_heads * 128, 4096])
        )
        block |= twins.under(
            "mlp", twins.dense(gate_proj=[width, 4096], up_proj=[width, 4096], down_proj=[4096, width])
        )
        tensors = twins.dense(**{"model.embed_tokens": [128256, 4096], "lm_head": [128256, 4096]})
        for layer in range(layers):
            tensors |= twins.under(f"model.layers.{layer}", block)
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_attention_heads": 32}
        config |= {"max_position_embeddings": 131072, "rope_scaling": rope and json.loads(rope)} | keys
        shard = {name: (dtype, shape) for name, (_, shape) in tensors.items()}
        return twins.write_twin(
            tmp_path_factory.mktemp("dense") / "model", config, {"model.safetensors": shard}
        )

    return make
