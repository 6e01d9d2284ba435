"""What names and shapes cannot tell about a model, by its `model_type`."""

from typing import Any, NamedTuple

from mqtui.checkpoint.roles import text_config

_GATE_FIRST = (
    "afmoe axk1 axk2 bailing_hybrid cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 "
    "deepseek_v4 diffusion_gemma dots1 ernie4_5_moe exaone_moe flex_olmo gemma4 glm4_moe glm4_moe_lite "
    "glm4v_moe glm5_next glm_moe_dsa granitemoe granitemoe_swa granitemoehybrid granitemoeshared "
    "hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl jamba kimi_linear laguna lfm2_moe llama4 mellum mimo_v2_flash "
    "minicpm5_moe minimax minimax_m2 minimax_m3_vl mistral4 mixtral olmoe phimoe qwen2_moe qwen3_5_moe "
    "qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_moe solar_open"
)
INTERLEAVED = dict.fromkeys(_GATE_FIRST.split(), False) | {"gpt_oss": True}
"""True where stacked experts alternate gate and up rows, and false where the gate is the first half."""


class Stacking(NamedTuple):
    """How a family publishes its stacked experts."""

    names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    transposed: bool = False
    """Whether each expert is [in, out]."""
    interleaved: bool = False


_USUALLY_STACKED = (
    "deepseek_v4 diffusion_gemma gemma4 hy_v4 hy_v4_vl kimi_linear lfm2_moe minimax minimax_m2 minimax_m3_vl "
    "mistral4 mixtral phimoe"
)
_STACKINGS = {
    **dict.fromkeys(_USUALLY_STACKED.split(), Stacking()),
    **dict.fromkeys(("llama4", "qwen3_vl_moe"), Stacking(transposed=True)),
    **dict.fromkeys(
        ("granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared"),
        Stacking(("input_linear", "output_linear")),
    ),
    "gpt_oss": Stacking(transposed=True, interleaved=True),
}
"""The families for which transformers cannot read an unquantized `experts.0.gate_proj`."""

_QKV = ("q_proj", "k_proj", "v_proj")
_BIASED = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "gemma", "gemma2", "gemma3", "granite", "cohere"), ()),
    **dict.fromkeys(
        ("olmo", "olmo2", "phi3", "qwen3", "qwen3_moe", "deepseek", "deepseek_v2", "baichuan"), ()
    ),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"), _QKV),
    "qwen": ("c_attn",),
}
"""The projections that have a bias when the config asks for none, in families that AutoGPTQ was used on."""


def is_interleaved(model_type: str) -> bool | None:
    return INTERLEAVED.get(model_type.removesuffix("_text"))


def stacking_of(model_type: str) -> Stacking | None:
    return _STACKINGS.get(model_type.removesuffix("_text"))


def lacks_bias(config: dict[str, Any], name: str) -> bool:
    """Whether the architecture is known to give this projection of a decoder layer no bias."""
    text = text_config(config)
    biased = _BIASED.get(str(text.get("model_type")).removesuffix("_text"))
    asked_for = text.get("attention_bias" if "attn" in name else "mlp_bias")
    in_decoder = name.startswith(
        ("model.layers.", "language_model.", "model.language_model.", "transformer.h.")
    )
    return biased is not None and in_decoder and not asked_for and name.rpartition(".")[2] not in biased
