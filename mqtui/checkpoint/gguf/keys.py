"""A transformers config as a GGUF file's metadata, and that metadata as a config."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mqtui.checkpoint.gguf.families import GgufFamily, family_in, unsupported
from mqtui.checkpoint.gguf.rotary import rope_parameters, rotary_of
from mqtui.checkpoint.gguf.settings import MAX_COUNT, Numbers, Settings, periodic

_EVERY_FAMILY = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_WINDOWED = ("mistral", "mixtral", "ministral3", "phi3", "qwen2", "qwen3", "qwen3_moe")


def _plain_keys(family: GgufFamily) -> dict[str, str]:
    return {key: setting for key, setting in {**_EVERY_FAMILY, **family.keys}.items() if setting}


def _number(numbers: Numbers, name: str, key: str) -> float:
    return numbers.real(name) if key.endswith(("scale", "epsilon")) else numbers.count(name)


def ignored_window(settings: Settings) -> int | None:
    """A sliding window that llama.cpp would not apply, so that it is exact only for so many tokens."""
    has_window = settings.family.model_type in _WINDOWED
    if not (has_window and settings.get("use_sliding_window", True) and settings.get("sliding_window")):
        return None
    window = settings.count("sliding_window")
    return window if window < settings.count("max_position_embeddings") else None


def _gemma_attention_scalar(config: Mapping[str, Any]) -> Any:
    """llama.cpp has no key for it, and knows the largest model by its depth."""
    is_largest = config["num_hidden_layers"] == 62
    return config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]


def model_keys(settings: Settings) -> dict[str, Any]:
    """The keys that describe the architecture. A setting that they cannot express raises."""
    family = settings.family
    if "mamba" in str(settings.get("layer_types")):
        raise unsupported("layer_types", "mamba")
    if settings.get("is_causal") is False:
        raise unsupported("is_causal", False)
    settings.require(family.required)
    keys: dict[str, Any] = {key: _number(settings, name, key) for key, name in _plain_keys(family).items()}
    keys |= rotary_of(settings).keys
    keys["context_length"] = ignored_window(settings) or keys["context_length"]
    if family.linear_attention:
        settings.require({"linear_value_head_dim": settings["linear_key_head_dim"]})
        keys["ssm.inner_size"] = keys["ssm.state_size"] * keys["ssm.time_step_rank"]
        keys["full_attention_interval"] = settings.period("linear_attention")
    if family.architecture == "gemma3":
        settings.require({"query_pre_attn_scalar": _gemma_attention_scalar(settings)})
        if (period := settings.period("sliding_attention")) > 1:
            keys["attention.sliding_window"] = settings.count("sliding_window")
            keys["attention.sliding_window_pattern"] = period
        if settings.get("final_logit_softcapping"):
            keys["final_logit_softcapping"] = settings.real("final_logit_softcapping")
    if family.architecture == "phi3":  # older releases of llama.cpp demand the key
        keys["attention.sliding_window"] = (
            settings.count("sliding_window") if settings.get("sliding_window") else 0
        )
    if family.architecture in ("phi3", "qwen2") and settings["hidden_size"] != (
        settings["head_dim"] * settings["num_attention_heads"]
    ):
        raise unsupported("head_dim", settings["head_dim"])
    return {f"{family.architecture}.{key}": value for key, value in keys.items()}


def _as_typed(key: str, value: Any) -> Any:
    """One value for a list that has the same for each layer; and a float32 in its shortest digits."""
    if isinstance(value, list) and "sections" not in key and value and value.count(value[0]) == len(value):
        value = value[0]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def config_from(
    metadata: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], read: Callable[[str], Sequence[float]]
) -> dict[str, Any]:
    """The config with which transformers computes what llama.cpp does. It leaves out any MTP blocks.

    `shapes` has the file's tensors, in torch's order. `read` gives the values of one of `ROTARY_TABLES`.
    """
    family = family_in(metadata)
    prefix = f"{family.architecture}."
    keys = Numbers(
        (key.removeprefix(prefix), _as_typed(key, value))
        for key, value in metadata.items()
        if key.startswith(prefix)
    )
    heads, hidden = keys.count("attention.head_count"), keys.count("embedding_length")
    keys.setdefault("attention.head_count_kv", heads)
    head_dim = keys.setdefault("attention.key_length", hidden // heads)
    if keys.setdefault("attention.value_length", head_dim) != head_dim:
        raise unsupported(f"{prefix}attention.value_length", keys["attention.value_length"])
    if keys.get("attention.causal") is False:
        raise unsupported(f"{prefix}attention.causal", False)
    if family.architecture == "granite" and keys.get("rope.scaling.finetuned") is False:  # it has no rotation
        raise unsupported(f"{prefix}rope.scaling.finetuned", False)
    keys["vocab_size"] = next(iter(shapes.get("token_embd.weight", ())), None)
    extra_blocks = keys.count("nextn_predict_layers") if keys.get("nextn_predict_layers") else 0
    keys["block_count"] = layer_count = keys.count("block_count", MAX_COUNT) - extra_blocks

    config: dict[str, Any] = {"architectures": [family.model_class], "model_type": family.model_type}
    config |= {
        **family.required,
        **{name: _number(keys, key, key) for key, name in _plain_keys(family).items()},
    }
    config["rope_parameters"] = rope_parameters(family, keys, head_dim, shapes, read)
    config["tie_word_embeddings"] = "output.weight" not in shapes
    if family.model_type in ("llama", "granite"):
        config |= {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    if family.linear_attention:
        keys.setdefault("full_attention_interval", 4)
        config["layer_types"] = periodic(
            layer_count, keys.count("full_attention_interval"), "linear_attention"
        )
        config["linear_value_head_dim"] = keys.count("ssm.inner_size") // config["linear_num_value_heads"]
    if family.architecture == "gemma3":
        config["query_pre_attn_scalar"] = _gemma_attention_scalar(config)
        config["final_logit_softcapping"] = keys.get("final_logit_softcapping") or None
        keys.setdefault("attention.sliding_window_pattern", 6)
        slides = bool(keys.get("attention.sliding_window"))
        config["sliding_window"] = keys.count("attention.sliding_window" if slides else "context_length")
        period = keys.count("attention.sliding_window_pattern") if slides else 1
        config["layer_types"] = periodic(layer_count, period, "sliding_attention")
    if family.architecture == "phi3":
        original = "original_max_position_embeddings"
        config[original] = config["rope_parameters"].get(original, config["max_position_embeddings"])
    return config
