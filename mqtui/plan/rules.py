"""What each runtime cannot load: the one table behind every verdict.

The transformers rules are checked by loading. The others were read from each server's source.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from mqtui.plan.subject import Item, Subject
from mqtui.preset.schemes import BLOCK_SIZE, Scheme, make_scheme

Status = Literal["loads", "unknown", "refuses", "loads wrong"]

VERSIONS = {
    "transformers": "5.27.1",
    "vllm": "0.35.0",
    "sglang": "1.0.1",
    "tensorrt-llm": "commit 21156a7",
}
GPU_GENERATIONS = {7.5: "Turing", 8.0: "Ampere", 8.9: "Ada", 9.0: "Hopper", 10.0: "Blackwell"}

TRANSFORMERS, VLLM, SGLANG, TENSORRT = ("transformers",), ("vllm",), ("sglang",), ("tensorrt-llm",)
SERVERS = VLLM + SGLANG
EVERY = TRANSFORMERS + SERVERS + TENSORRT

_STACKED_ONLY = ("gpt_oss", "granitemoe", "granitemoeshared", "granitemoehybrid")
_EXPERTS_STAY_LINEAR = ("llama4", "llama4_text", "switch_transformers", "nllb-moe", "kimi_k2", "deepseek")
_LINEAR_ROUTERS = ("llama4", "llama4_text", "jamba", "phimoe", "switch_transformers")
_TENSORRT_SCHEMES = (
    make_scheme("fp8", 8, "channel"),
    make_scheme("fp8", 8, "block"),
    make_scheme("nvfp4", 4, "group"),
    make_scheme("mxfp4", 16, "group"),
)


class Rule(NamedTuple):
    runtimes: tuple[str, ...]
    status: Status
    applies: Callable[[Subject, Item], object]
    reason: str
    """Follows the modules' names in a sentence."""
    remedy: str


def _quantized(test: Callable[[Subject, Item, Scheme], object]) -> Callable[[Subject, Item], object]:
    return lambda subject, item: item.scheme and test(subject, item, item.scheme)


def _experts(test: Callable[[Subject, Item, Scheme], object]) -> Callable[[Subject, Item], object]:
    return _quantized(lambda subject, item, scheme: item.is_routed and test(subject, item, scheme))


def _is(scheme: Scheme, format: str, activation_bits: int) -> bool:
    return scheme.format.startswith(format) and scheme.activation_bits == activation_bits


def _activation_strategy(scheme: Scheme) -> str | None:
    return scheme.activations.strategy if scheme.activations else None


def _restacked(subject: Subject, item: Item) -> bool:
    """transformers decodes these experts into one float bank as it loads."""
    per_expert = item.is_routed and not item.module.is_bank and not item.module.place.mtp
    return per_expert and subject.model_type not in _EXPERTS_STAY_LINEAR + _STACKED_ONLY


def _decoded_by_another_scheme(subject: Subject, item: Item) -> bool:
    chosen = subject.experts_group.scheme if subject.experts_group else None
    if not _restacked(subject, item) or chosen is None:
        return False
    if item.scheme is None:
        return chosen.format not in ("fp8", "mxfp8")
    return item.scheme.weights_only != chosen.weights_only


def _restacks_badly(subject: Subject, item: Item, scheme: Scheme) -> bool:
    packed = item.storage == "pack-quantized" and scheme.symmetric and not scheme.input_scale_name
    plain_fp8 = scheme.format == "fp8" and scheme.strategy != "block"
    return _restacked(subject, item) and not (packed or plain_fp8 or scheme.format in ("mxfp4", "nvfp4"))


def _splits_a_block(subject: Subject, item: Item, scheme: Scheme) -> bool:
    leading = item.is_routed or any(item is sibling for sibling in subject.siblings(item)[:-1])
    return scheme.strategy == "block" and leading and item.module.shape[0] % BLOCK_SIZE != 0


def _single_group(subject: Subject) -> bool:
    return len(subject.matching.declared.groups) == 1


RULES = (
    Rule(
        EVERY,
        "refuses",
        _quantized(lambda _, item, __: item.module.kind == "conv1d"),
        "are Conv1D layers, and loaders do not take quantized Conv1D",
        "Leave them unquantized",
    ),
    Rule(
        EVERY,
        "loads wrong",
        _quantized(lambda subject, item, _: item.module.role == "lm_head" and subject.is_tied),
        "would be replaced by the tied embedding",
        "Set tie_word_embeddings to false in config.json",
    ),
    Rule(
        TRANSFORMERS,
        "refuses",
        _quantized(
            lambda subject, item, _: "weight_g_idx" in item.module.tensors and _has_group_order(subject)
        ),
        'use actorder "group", which compressed-tensors no longer reads',
        "Select them in a preset to requantize them",
    ),
    Rule(
        TRANSFORMERS,
        "loads wrong",
        lambda subject, item: (
            item.is_routed and not item.module.is_bank and subject.model_type in _STACKED_ONLY
        ),
        "are stored per expert, but this family is loaded from stacked banks only, so they would be random",
        "Leave the experts unquantized, or serve with another runtime",
    ),
    Rule(
        TRANSFORMERS,
        "loads wrong",
        _decoded_by_another_scheme,
        "would be decoded by another group's scheme, since one scheme serves all experts",
        "Give every routed expert one scheme, such as W4A16 or FP8_DYNAMIC",
    ),
    Rule(
        TRANSFORMERS,
        "loads wrong",
        _experts(lambda subject, item, scheme: _restacked(subject, item) and scheme.format == "nvfp4"),
        "are NVFP4 experts, whose global scale is dropped",
        "Use W4A16, W8A16, FP8_DYNAMIC or MXFP4 for the experts",
    ),
    Rule(
        TRANSFORMERS,
        "refuses",
        _experts(_restacks_badly),
        "are experts in a scheme that it cannot decode into a bank",
        "Use symmetric W4A16, W8A16, FP8_DYNAMIC or MXFP4 for the experts",
    ),
    Rule(
        TRANSFORMERS,
        "loads wrong",
        _quantized(
            lambda subject, item, _: (
                item.module.kind == "router" and subject.model_type not in _LINEAR_ROUTERS
            )
        ),
        "are routers, which are no linear layers there and would be left random",
        "Exclude them",
    ),
    Rule(
        SERVERS,
        "refuses",
        lambda subject, item: any(sibling.scheme != item.scheme for sibling in subject.siblings(item)),
        "form fused sets, yet differ in scheme or are only partly quantized",
        "Select or exclude each fused set as a whole",
    ),
    Rule(
        SERVERS,
        "loads wrong",
        Subject.in_mixed_bank,
        "differ in scheme within one layer's experts, of which only the first is checked",
        "Give all experts and all three projections of a layer one scheme",
    ),
    Rule(
        SERVERS,
        "refuses",
        _experts(
            lambda _, __, s: (
                _is(s, "int8", 8) and (s.strategy, _activation_strategy(s)) != ("channel", "token")
            )
        ),
        "are W8A8 experts, which need channel weights and dynamic activations per token",
        'Use scheme = "W8A8"',
    ),
    Rule(
        SERVERS,
        "refuses",
        _experts(
            lambda _, __, scheme: (
                scheme.format == "fp8"
                and (scheme.strategy, _activation_strategy(scheme))
                not in (("tensor", "tensor"), ("channel", "token"), ("block", "group"))
            )
        ),
        "are FP8 experts, which need FP8 activations of the weights' granularity",
        "Use FP8_DYNAMIC, FP8_BLOCK or FP8",
    ),
    Rule(
        SERVERS,
        "refuses",
        _experts(
            lambda subject, item, scheme: (
                _is(scheme, "int", 16)
                and (
                    item.storage != "pack-quantized"
                    or (scheme.strategy == "channel" and subject.hidden_size % 128)
                )
            )
        ),
        "are weight-only integer experts, which must be packed, and per channel need a hidden size that 128 divides",
        'Use strategy = "group"',
    ),
    Rule(
        SERVERS,
        "unknown",
        _quantized(
            lambda _, __, scheme: (
                _is(scheme, "int", 16)
                and (
                    scheme.group_size not in (None, 32, 64, 128)
                    or (not scheme.symmetric and scheme.bits != 4)
                )
            )
        ),
        "are outside the Marlin kernels (groups of 32, 64 or 128; zero points at 4 bits), so it depends on the GPU",
        "Use one of those group sizes, and symmetric int8",
    ),
    Rule(
        SERVERS,
        "refuses",
        _quantized(
            lambda _, __, s: _is(s, "int8", 8) and not (s.symmetric and s.strategy in ("tensor", "channel"))
        ),
        "are W8A8, which needs symmetric weights per tensor or channel",
        'Use scheme = "W8A8"',
    ),
    Rule(
        SERVERS,
        "refuses",
        _quantized(
            lambda _, item, s: _is(s, "int4", 8) and (s.input_scale_name or item.storage != "pack-quantized")
        ),
        "are W4A8, which must be packed, with dynamic activations",
        'Use scheme = "W4A8"',
    ),
    Rule(
        SERVERS,
        "refuses",
        _quantized(_splits_a_block),
        "are fused with others, so their rows must fill whole blocks of 128",
        "Use FP8_DYNAMIC for their fused sets",
    ),
    Rule(
        SERVERS,
        "refuses",
        _quantized(lambda _, item, __: item.module.kind == "compressor"),
        "are built unquantized",
        "Exclude them",
    ),
    Rule(
        EVERY,
        "refuses",
        _quantized(lambda _, item, scheme: item.module.kind == "embedding" and not _is(scheme, "int", 16)),
        "are embeddings, which take only weight-only integers",
        "Use W8A16 or leave them unquantized",
    ),
    Rule(
        SERVERS + TENSORRT,
        "unknown",
        _quantized(
            lambda _, item, __: item.module.role == "vision" or item.module.kind in ("router", "unknown")
        ),
        "are built unquantized by some of its model classes",
        "Try the server, or exclude them",
    ),
    Rule(
        SERVERS + TENSORRT,
        "unknown",
        _experts(lambda subject, _, __: subject.model_type in _STACKED_ONLY),
        "are stored per expert, which is unconfirmed for this family",
        "Try the server before relying on it",
    ),
    Rule(
        EVERY,
        "unknown",
        _quantized(lambda _, item, __: item.name.endswith((".wo_a", ".o_a_proj"))),
        "run as a grouped matmul, which is unconfirmed with requantized weights",
        "Try it, or decode them with a bf16 group",
    ),
    Rule(
        SGLANG,
        "refuses",
        _quantized(lambda _, item, scheme: _is(scheme, "int4", 8) and not item.is_routed),
        "are W4A8, which it has for experts only",
        "Use W4A16 or W8A8",
    ),
    Rule(
        SGLANG,
        "refuses",
        Subject.is_unlisted,
        "are neither targeted nor ignored",
        "Add them to ignore in config.json",
    ),
    Rule(
        TENSORRT,
        "loads wrong",
        _quantized(lambda _, __, scheme: scheme == make_scheme("int8", 8, "channel")),
        "are int8, which it takes for FP8",
        "Use FP8_DYNAMIC",
    ),
    Rule(
        TENSORRT,
        "refuses",
        _quantized(lambda _, __, s: s not in _TENSORRT_SCHEMES and s != make_scheme("int8", 8, "channel")),
        "are in a scheme that it lacks",
        "Use FP8_DYNAMIC, FP8_BLOCK, NVFP4 or MXFP4A16",
    ),
    Rule(
        TENSORRT,
        "loads wrong",
        lambda subject, item: _single_group(subject) and subject.is_unlisted(item),
        "would be taken for quantized, since a single group's targets are disregarded",
        "Add them to ignore in config.json",
    ),
)


def _has_group_order(subject: Subject) -> bool:
    return any("actorder" in group.extras for group in subject.matching.declared.groups)


def least_capability(runtime: str, scheme: Scheme) -> float | None:
    """The oldest CUDA compute capability that admits the scheme, where it is known."""
    if runtime == "transformers":
        return None
    if runtime == "tensorrt-llm":  # it has no emulation: these are the first GPUs with each number type
        return 10.0 if scheme.activation_bits == 4 else 8.9 if scheme.format == "fp8" else None
    if _is(scheme, "int4", 8) and scheme.activations and scheme.activations.type == "float":
        return 9.0
    return 8.9 if _is(scheme, "fp8", 8) else 8.0 if scheme.format == "mxfp4" else 7.5
