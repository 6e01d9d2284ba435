"""What each runtime cannot load: the one table behind every verdict.

The transformers rules are checked by loading. The others come from each server's source.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from mqtui.formats.schemes import Scheme, make_scheme
from mqtui.runtimes import families
from mqtui.runtimes.cases import Case

Status = Literal["loads", "unknown", "refuses", "loads wrong"]

VERSIONS = {"transformers": "5.27.1", "vllm": "0.35.0", "sglang": "1.0.1", "tensorrt-llm": "21156a7"}
GPU_GENERATIONS = {7.5: "Turing", 8.0: "Ampere", 8.9: "Ada", 9.0: "Hopper", 10.0: "Blackwell"}

TRANSFORMERS, VLLM, SGLANG, TENSORRT = ("transformers",), ("vllm",), ("sglang",), ("tensorrt-llm",)
SERVERS = VLLM + SGLANG
EVERY = TRANSFORMERS + SERVERS + TENSORRT

_W8A8 = make_scheme("int8", 8, "channel")
_TENSORRT_SCHEMES = (
    make_scheme("fp8", 8, "channel"),
    make_scheme("fp8", 8, "block"),
    make_scheme("nvfp4", 4, "group"),
    make_scheme("mxfp4", 16, "group"),
)
_FP8_EXPERT_STRATEGIES = (("tensor", "tensor"), ("channel", "token"), ("block", "group"))


class Rule(NamedTuple):
    runtimes: tuple[str, ...]
    status: Status
    applies: Callable[[Case], object]
    reason: str
    """Follows the modules' names in a sentence."""
    remedy: str


# fmt: off
RULES = (
    Rule(EVERY, "refuses",
         lambda case: case.quantized_kind == "conv1d",
         "are Conv1D layers, and loaders do not take quantized Conv1D",
         "Leave them unquantized"),
    Rule(EVERY, "loads wrong",
         lambda case: case.quantized_role == "lm_head" and case.subject.is_tied,
         "would be replaced by the tied embedding",
         "Set tie_word_embeddings to false in config.json"),
    Rule(EVERY, "unknown",
         lambda case: case.scheme and case.module.name.endswith((".wo_a", ".o_a_proj")),
         "run as a grouped matmul, which is unconfirmed with requantized weights",
         "Try it, or decode them with a bf16 group"),
    Rule(EVERY, "unknown",
         lambda case: case.quantized_role == "vision" or case.quantized_kind == "unknown",
         "are built unquantized by some of its model classes",
         "Try it, or exclude them"),

    Rule(TRANSFORMERS, "refuses",
         lambda case: case.scheme and case.family in families.FAILING,
         "are in a family that it fails to load with quantized linear layers",
         "Serve it with another runtime"),
    Rule(TRANSFORMERS, "refuses",
         lambda case: (case.quantized_kind == "embedding" and case.is_packed) or case.is_in_siglip(),
         "are initialised through a weight that they no longer have",
         "Leave them unquantized"),
    Rule(TRANSFORMERS, "refuses",
         lambda case: case.subject.is_fp32 and case.format in ("nvfp4", "mxfp4", "mxfp8"),
         "are decoded to BF16 in an FP32 model",
         'Load it with dtype="bfloat16", or use an integer or FP8 scheme'),
    Rule(TRANSFORMERS, "loads wrong",
         lambda case: case.is_split_expert and case.family in families.NO_SPLIT_EXPERTS,
         "are stored per expert, but this family is loaded from stacked banks only, so they would be random",
         "Leave the experts unquantized"),
    Rule(TRANSFORMERS, "loads wrong",
         lambda case: case.module.is_bank and case.family in families.SPLIT_EXPERTS_ONLY,
         "are stacked, but a quantized model of this family is loaded per expert, so they would be random",
         "Quantize the experts too"),
    Rule(TRANSFORMERS, "loads wrong",
         Case.meets_another_expert_scheme,
         "would be decoded by another group's scheme, since one scheme serves all experts",
         "Give every routed expert one scheme, such as W4A16 or FP8_DYNAMIC"),
    Rule(TRANSFORMERS, "loads wrong",
         lambda case: case.is_restacked and case.format == "nvfp4",
         "are NVFP4 experts, whose global scale is dropped",
         "Use W4A16, W8A16, FP8_DYNAMIC or MXFP4 for the experts"),
    Rule(TRANSFORMERS, "refuses",
         lambda case: case.is_restacked and (case.is_static or not case.can_be_restacked()),
         "are experts in a scheme that it cannot decode into a bank",
         "Use symmetric W4A16, W8A16, FP8_DYNAMIC or MXFP4 for the experts"),
    Rule(TRANSFORMERS, "loads wrong",
         lambda case: case.quantized_kind == "router" and case.family not in families.LINEAR_ROUTERS,
         "are routers, which are no linear layers there and would be left random",
         "Exclude them"),

    Rule(SERVERS, "refuses",
         Case.splits_a_fused_set,
         "form fused sets, yet differ in scheme or are only partly quantized",
         "Select or exclude each fused set as a whole"),
    Rule(SERVERS, "refuses",
         Case.splits_a_block,
         "are fused with others, so their rows must fill whole blocks of 128",
         "Use FP8_DYNAMIC for their fused sets"),
    Rule(SERVERS, "loads wrong",
         lambda case: case.subject.in_mixed_bank(case.item),
         "differ in scheme within one layer's experts, of which only the first is checked",
         "Give all experts and all three projections of a layer one scheme"),
    Rule(SERVERS, "refuses",
         lambda case: case.is_split_expert and case.widths == "int W8A8" and case.scheme != _W8A8,
         "are W8A8 experts, which need channel weights and dynamic activations per token",
         'Use scheme = "W8A8"'),
    Rule(SERVERS, "refuses",
         lambda case: (case.is_split_expert and case.format == "fp8"
                       and case.strategies not in _FP8_EXPERT_STRATEGIES),
         "are FP8 experts, which need FP8 activations of the weights' granularity",
         "Use FP8_DYNAMIC, FP8_BLOCK or FP8"),
    Rule(SERVERS, "refuses",
         lambda case: (case.is_split_expert and case.is_weight_only_int
                       and case.strategy == "channel" and case.subject.hidden_size % 128),
         "are integer experts per channel, which need a hidden size that 128 divides",
         'Use strategy = "group"'),
    Rule(SERVERS, "refuses",
         lambda case: (case.is_weight_only_int or case.widths == "int W4A8") and not case.is_packed,
         "are integers that must be packed",
         "Select them in a preset to pack them"),
    Rule(SERVERS, "unknown",
         lambda case: case.is_weight_only_int and not case.suits_marlin(),
         "are outside the Marlin kernels (groups of 32, 64 or 128; zero points at 4 bits only)",
         "Try it on your GPU, or use one of those group sizes and symmetric int8"),
    Rule(SERVERS, "refuses",
         lambda case: case.widths == "int W8A8" and (case.strategy == "group" or not case.is_symmetric),
         "are W8A8, which needs symmetric weights per tensor or channel",
         'Use scheme = "W8A8"'),
    Rule(SERVERS, "refuses",
         lambda case: case.widths == "int W4A8" and case.is_static,
         "are W4A8, which needs dynamic activations",
         'Use scheme = "W4A8"'),
    Rule(SERVERS, "refuses",
         lambda case: case.quantized_kind == "compressor",
         "are built unquantized",
         "Exclude them"),
    Rule(SERVERS + TENSORRT, "refuses",
         lambda case: case.quantized_kind == "embedding" and not case.is_weight_only_int,
         "are embeddings, which take only weight-only integers",
         "Use W8A16 or leave them unquantized"),
    Rule(SERVERS + TENSORRT, "unknown",
         lambda case: case.quantized_kind == "router",
         "are routers, which most of its model classes build unquantized",
         "Exclude them"),
    Rule(SERVERS + TENSORRT, "unknown",
         lambda case: case.is_split_expert and case.family in families.STACKED_ONLY,
         "are stored per expert, which is unconfirmed for this family",
         "Try the server before relying on it"),

    Rule(SGLANG, "refuses",
         lambda case: case.widths == "int W4A8" and not case.is_split_expert,
         "are W4A8, which it has for experts only",
         "Use W4A16 or W8A8"),
    Rule(SGLANG, "refuses",
         lambda case: case.subject.is_unlisted(case.item),
         "are neither targeted nor ignored",
         "Add them to ignore in config.json"),

    Rule(TENSORRT, "loads wrong",
         lambda case: case.scheme == _W8A8,
         "are int8, which it takes for FP8",
         "Use FP8_DYNAMIC"),
    Rule(TENSORRT, "refuses",
         lambda case: case.scheme not in (None, _W8A8, *_TENSORRT_SCHEMES),
         "are in a scheme that it lacks",
         "Use FP8_DYNAMIC, FP8_BLOCK, NVFP4 or MXFP4A16"),
    Rule(TENSORRT, "loads wrong",
         lambda case: len(case.subject.matching.declared.groups) == 1 and case.subject.is_unlisted(case.item),
         "would be taken for quantized, since a single group's targets are disregarded",
         "Add them to ignore in config.json"),
)
# fmt: on


def least_capability(runtime: str, scheme: Scheme) -> float | None:
    """The oldest CUDA compute capability that admits the scheme, where one is needed and known."""
    if runtime == "transformers":
        return None
    if runtime == "tensorrt-llm":  # the first GPUs that have each number type
        return 10.0 if scheme.activation_bits == 4 else 8.9 if scheme.format == "fp8" else None
    if scheme.activations and scheme.activations.type == "float" and scheme.is_integer:
        return 9.0
    if scheme.format == "fp8" and scheme.activations:
        return 8.9
    return 8.0 if scheme.format == "mxfp4" else 7.5
