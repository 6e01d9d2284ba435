"""The families that GGUF files hold, one row each. A row serves both to write a file and to read one.

`keys.py` turns a row's keys into metadata and back, and `tensors.py` places its tensors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mqtui.checkpoint.roles import text_tables
from mqtui.errors import InputError
from mqtui.text import excerpt

OTHER_CONTAINER = "Use the container compressed-tensors."


class Row(NamedTuple):
    """One tensor of a family. `#` stands for the expert's number."""

    kind: str
    """Its name in the `gguf` package's `MODEL_TENSOR`."""
    source: str
    """Its name in transformers, within a layer."""
    shape: str
    """The sizes of its axes, by their names in `tensors.py`."""
    order: str = ""
    """`rotary` pairs up the halves of each head's rows; `values` and `value columns` sort value heads."""
    change: str = ""
    """`plus one` or `minus exp`."""
    half: int | None = None
    """Which half of the source's rows it holds, if not all."""
    is_optional: bool = False


@dataclass(frozen=True)
class GgufFamily:
    architecture: str
    model_type: str
    model_class: str
    layer: tuple[Row, ...]
    linear_attention: tuple[Row, ...] = ()
    """These replace the rows of `self_attn` in the layers that have linear attention."""
    norm_change: str = ""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The config's settings by their keys in the file, beside those that every family has."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where a config is silent, if that differs from Llama's."""
    required: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    """Settings that have no key, with the only value that llama.cpp computes."""
    rotary: tuple[str, ...] = ("linear", "yarn")
    """The kinds of rotary scaling that llama.cpp applies to it."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of parts of a tensor's name, each with the one that the rows have."""


def _linear(kind: str, module: str, shape: str, order: str = "") -> tuple[Row, Row]:
    """A layer that may have a bias."""
    bias = Row(kind, f"{module}.bias", shape.split()[0], order, is_optional=True)
    return Row(kind, f"{module}.weight", shape, order), bias


def _unbiased(rows: tuple[Row, ...]) -> tuple[Row, ...]:
    return tuple(row for row in rows if not row.is_optional)


def _attention(order: str = "", query: str = "queries") -> tuple[Row, ...]:
    return (
        *_linear("ATTN_Q", "self_attn.q_proj", f"{query} hidden", order),
        *_linear("ATTN_K", "self_attn.k_proj", "keys hidden", order),
        *_linear("ATTN_V", "self_attn.v_proj", "keys hidden"),
        *_linear("ATTN_OUT", "self_attn.o_proj", "hidden queries"),
    )


def _mlp(
    module: str, width: str, suffix: str = "", leaves: str = "gate_proj up_proj down_proj"
) -> tuple[Row, ...]:
    gate, up, down = leaves.split()
    return (
        *_linear(f"FFN_GATE{suffix}", f"{module}.{gate}", f"{width} hidden"),
        *_linear(f"FFN_UP{suffix}", f"{module}.{up}", f"{width} hidden"),
        *_linear(f"FFN_DOWN{suffix}", f"{module}.{down}", f"hidden {width}"),
    )


def _experts(module: str, width: str, leaves: str = "gate_proj up_proj down_proj") -> tuple[Row, ...]:
    router = Row("FFN_GATE_INP", f"{module}.gate.weight", "experts hidden")
    return router, *_unbiased(_mlp(f"{module}.experts.#", width, "_EXP", leaves))


def _norms(change: str = "", **modules: str) -> tuple[Row, ...]:
    return tuple(
        Row(kind, f"{module}.weight", "head" if "self_attn" in module else "hidden", change=change)
        for kind, module in modules.items()
    )


_MLP = _mlp("mlp", "mlp")
_NORMS = _norms(ATTN_NORM="input_layernorm", FFN_NORM="post_attention_layernorm")
_HEAD_NORMS = {"ATTN_Q_NORM": "self_attn.q_norm", "ATTN_K_NORM": "self_attn.k_norm"}
_QWEN3_ATTENTION = (*_NORMS, *_norms(**_HEAD_NORMS), *_unbiased(_attention()))
_OFFSET_NORMS = _norms(
    "plus one", ATTN_NORM="input_layernorm", ATTN_POST_NORM="post_attention_layernorm", **_HEAD_NORMS
)
_QWEN35_ATTENTION = (*_OFFSET_NORMS, *_unbiased(_attention(query="gated_queries")))
_EXPERT_KEYS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_NARROW_EXPERT_KEYS = _EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_LINEAR_ATTENTION_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MISTRAL = {"num_key_value_heads": 8, "intermediate_size": 14336, "max_position_embeddings": 131072}
_QWEN = {"max_position_embeddings": 32768}

_LLAMA = GgufFamily(
    "llama",
    "llama",
    "LlamaForCausalLM",
    (*_NORMS, *_attention("rotary"), *_MLP),
    rotary=("linear", "yarn", "llama3", "longrope"),
)
_GRANITE = replace(
    _LLAMA,
    architecture="granite",
    model_type="granite",
    model_class="GraniteForCausalLM",
    keys=_MULTIPLIERS,
    defaults=dict.fromkeys(_MULTIPLIERS.values(), 1.0),
)
_QWEN35 = GgufFamily(
    "qwen35",
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    (*_QWEN35_ATTENTION, *_unbiased(_MLP)),
    linear_attention=(
        Row("ATTN_QKV", "linear_attn.in_proj_qkv.weight", "channels hidden", "values"),
        Row("ATTN_GATE", "linear_attn.in_proj_z.weight", "values hidden", "values"),
        Row("SSM_ALPHA", "linear_attn.in_proj_a.weight", "value_heads hidden", "values"),
        Row("SSM_BETA", "linear_attn.in_proj_b.weight", "value_heads hidden", "values"),
        Row("SSM_CONV1D", "linear_attn.conv1d.weight", "channels one kernel", "values"),
        Row("SSM_A", "linear_attn.A_log", "value_heads", "values", "minus exp"),
        Row("SSM_DT", "linear_attn.dt_bias", "value_heads", "values"),
        Row("SSM_NORM", "linear_attn.norm.weight", "value_head"),
        Row("SSM_OUT", "linear_attn.out_proj.weight", "hidden values", "value columns"),
    ),
    norm_change="plus one",
    keys=_LINEAR_ATTENTION_KEYS,
    defaults=_QWEN | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    rotary=("yarn",),
)

FAMILIES = (
    _LLAMA,
    replace(
        _LLAMA,
        model_type="mistral",
        model_class="MistralForCausalLM",
        defaults=_MISTRAL | {"sliding_window": 4096},
    ),
    replace(
        _LLAMA,
        model_type="mixtral",
        model_class="MixtralForCausalLM",
        layer=(*_NORMS, *_unbiased(_attention("rotary")), *_experts("block_sparse_moe", "mlp", "w1 w3 w2")),
        keys=_EXPERT_KEYS | {"expert_count": "num_local_experts"},
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        renames={"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    ),
    replace(
        _LLAMA,
        architecture="mistral3",
        model_type="ministral3",
        model_class="Ministral3ForCausalLM",
        defaults=_MISTRAL | {"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144},
        rotary=("yarn",),
    ),
    _GRANITE,
    replace(
        _GRANITE,
        model_type="granitemoehybrid",
        model_class="GraniteMoeHybridForCausalLM",
        layer=(
            *_NORMS,
            *_attention("rotary"),
            Row("FFN_GATE", "shared_mlp.input_linear.weight", "gate_and_up hidden", half=0),
            Row("FFN_UP", "shared_mlp.input_linear.weight", "gate_and_up hidden", half=1),
            Row("FFN_DOWN", "shared_mlp.output_linear.weight", "hidden mlp"),
        ),
        keys=_MULTIPLIERS | {"feed_forward_length": "shared_intermediate_size"},
        defaults={**_GRANITE.defaults, "num_local_experts": 8, "position_embedding_type": None},
        required={"hidden_act": "silu", "num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    GgufFamily(
        "qwen2",
        "qwen2",
        "Qwen2ForCausalLM",
        (*_NORMS, *_attention()[:-1], *_unbiased(_MLP)),
        defaults=_QWEN | {"num_key_value_heads": 32, "use_sliding_window": False},
    ),
    GgufFamily(
        "qwen3",
        "qwen3",
        "Qwen3ForCausalLM",
        (*_QWEN3_ATTENTION, *_unbiased(_MLP)),
        defaults=_QWEN | {"num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": False},
    ),
    GgufFamily(
        "qwen3moe",
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        (*_QWEN3_ATTENTION, *_experts("mlp", "expert")),
        keys=_NARROW_EXPERT_KEYS,
        defaults=_QWEN | {"num_key_value_heads": 4, "norm_topk_prob": False, "use_sliding_window": False},
        required={"hidden_act": "silu", "norm_topk_prob": True, "decoder_sparse_step": 1},
    ),
    _QWEN35,
    replace(
        _QWEN35,
        architecture="qwen35moe",
        model_type="qwen3_5_moe_text",
        model_class="Qwen3_5MoeForCausalLM",
        layer=(
            *_QWEN35_ATTENTION,
            *_experts("mlp", "expert"),
            Row("FFN_GATE_INP_SHEXP", "mlp.shared_expert_gate.weight", "one hidden"),
            *_unbiased(_mlp("mlp.shared_expert", "shared", "_SHEXP")),
        ),
        keys=_LINEAR_ATTENTION_KEYS
        | _NARROW_EXPERT_KEYS
        | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size", "feed_forward_length": ""},
    ),
    GgufFamily(
        "gemma3",
        "gemma3_text",
        "Gemma3ForCausalLM",
        (
            *_OFFSET_NORMS,
            *_norms("plus one", FFN_PRE_NORM="pre_feedforward_layernorm"),
            *_norms("plus one", FFN_POST_NORM="post_feedforward_layernorm"),
            *_unbiased((*_attention(), *_MLP)),
        ),
        norm_change="plus one",
        defaults={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
        required={
            "hidden_activation": "gelu_pytorch_tanh",
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
    ),
    GgufFamily(
        "phi3",
        "phi3",
        "Phi3ForCausalLM",
        (
            *_NORMS,
            Row("ATTN_QKV", "self_attn.qkv_proj.weight", "qkv hidden"),
            Row("ATTN_OUT", "self_attn.o_proj.weight", "hidden queries"),
            Row("FFN_UP", "mlp.gate_up_proj.weight", "gate_and_up hidden"),
            Row("FFN_DOWN", "mlp.down_proj.weight", "hidden mlp"),
        ),
        defaults={
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": 1.0,
        },
        rotary=("longrope",),
    ),
)
"""A file is read as the first row of its architecture that has experts if the file has."""

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
    "idefics3": "llama",
    "smolvlm": "llama",
}
"""Models around a text model, with its type unless their config names another."""
_KNOWN = "Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3.5, Gemma 3, Granite and Phi-3"


def _text_model_type(config: dict[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    if model_type not in MULTIMODAL:
        return model_type
    *_, text = text_tables(config)
    named = str(text.get("model_type", model_type))
    return MULTIMODAL[model_type] if named == model_type else named


def has_family(config: dict[str, Any]) -> bool:
    return _text_model_type(config) in (family.model_type for family in FAMILIES)


def family_of(config: dict[str, Any]) -> GgufFamily:
    """The row for a transformers config."""
    model_type = _text_model_type(config)
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    raise _unknown(f"model type {excerpt(model_type)}", " Try llama.cpp's own converter for this one.")


def family_in(keys: Mapping[str, Any]) -> GgufFamily:
    """The row for a file's metadata."""
    architecture = str(keys.get("general.architecture"))
    has_experts = bool(keys.get(f"{architecture}.expert_count"))
    for family in FAMILIES:
        if family.architecture == architecture and ("expert_count" in family.keys) == has_experts:
            return family
    is_known = any(family.architecture == architecture for family in FAMILIES)
    experts = f" {'with' if has_experts else 'without'} experts" if is_known else ""
    raise _unknown(f"architecture {excerpt(architecture)}{experts}")


def _unknown(what: str, advice: str = "") -> InputError:
    remedy = f"It knows {_KNOWN}.{advice}"
    return InputError(f"mqtui does not know the {what} as GGUF.", remedy, code="gguf-family")


def unsupported(setting: str, value: object) -> InputError:
    """A setting that would make llama.cpp and transformers compute different things."""
    return InputError(
        f"The model has {setting} = {excerpt(value)}, which mqtui does not support in GGUF.",
        OTHER_CONTAINER,
        code="gguf-setting",
        where=setting,
    )
