"""SGLang, from its source. benchmarks/sglang_configs.py holds these rules against its own config parser."""

from collections.abc import Iterator

from mqtui.checkpoint.matching import FILE_ORDER
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.preset.model import Serve
from mqtui.runtimes import common
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.runtime import Finding, Runtime, finding_for, quantized
from mqtui.runtimes.vllm import check_family_is_known
from mqtui.text import shell_text

_FP8_EXPERT_STRATEGIES = (("tensor", "tensor"), ("channel", "token"), ("block", "group"))
_MARLIN_GROUP_SIZES = (None, 32, 64, 128)


def _lacks_a_kernel(weights: WeightSet, scheme: Scheme) -> bool:
    activations = scheme.activations
    if weights.module.kind == "embedding" or (weights.module.role == "lm_head" and scheme.block):
        return True
    if scheme.is_integer and not activations:
        return weights.storage != PACKED or scheme.bits not in (4, 8)
    if scheme.is_integer and activations:
        is_w8a8 = scheme.bits == 8 and scheme.symmetric and not scheme.group_size
        return weights.is_routed or not is_w8a8
    if scheme.block and not activations:
        return True
    if weights.is_routed and scheme.bits == 8:
        return (scheme.strategy, activations and activations.strategy) not in _FP8_EXPERT_STRATEGIES
    return False


def _suits_marlin(scheme: Scheme) -> bool:
    return scheme.group_size in _MARLIN_GROUP_SIZES and (scheme.symmetric or scheme.bits == 4)


def _checks(inventory: Inventory) -> Iterator[Finding]:
    yield from common.cache_scheme(inventory, ("tensor",))
    yield from common.fused_layers(inventory, inventory.usual_siblings)
    yield from common.unusual_modules(inventory)
    yield from finding_for(
        quantized(inventory, _lacks_a_kernel),
        "refuses",
        "are in a scheme that it lacks for such modules",
        "Use W4A16 or FP8_DYNAMIC, and leave embeddings unquantized",
    )
    yield from finding_for(
        quantized(inventory, lambda _, scheme: scheme.storage == PACKED and not _suits_marlin(scheme)),
        "unknown",
        "are outside the Marlin kernels (groups of 32, 64 or 128; zero points at 4 bits only)",
        "Try it on your GPU, or use one of those group sizes and symmetric int8",
    )
    yield from finding_for(
        filter(inventory.is_unlisted, inventory.weights),
        "refuses",
        "are neither targeted nor ignored",
        "Add them to ignore in config.json",
    )
    yield from common.newer_gpu_needed(inventory, _least_capability, "are in a scheme that older GPUs lack")


def _least_capability(scheme: Scheme) -> float:
    return 10.0 if scheme.scale_type and scheme.bits == 8 else 8.0


def launch_command(source: str, inventory: Inventory, target: Serve, revision: str | None = None) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", source]
    words += ["--revision", revision] if revision else []
    words += ["--tp-size", str(target.gpus)] if target.gpus > 1 else []
    words += ["--context-length", str(target.context)] if target.context else []
    return shell_text(words + ["--disable-shared-experts-fusion"] * bool(_unlike_shared_experts(inventory)))


def _unlike_shared_experts(inventory: Inventory) -> list[WeightSet]:
    """SGLang loads a shared expert as one more routed expert, without comparing their schemes."""
    routed = {weights.module.layer: weights.scheme for weights in inventory.weights if weights.is_routed}
    shared = (weights for weights in inventory.weights if weights.module.role == "moe.shared")
    return [
        weights for weights in shared if weights.scheme != routed.get(weights.module.layer, weights.scheme)
    ]


SGLANG = Runtime(
    "sglang",
    lambda: "1.0.1",
    basis="read",
    priority=FILE_ORDER,
    gpus=tuple(GENERATIONS),
    model_checks=(check_family_is_known,),
    quantization_checks=(_checks,),
)
