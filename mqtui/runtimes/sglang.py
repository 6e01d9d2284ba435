"""SGLang, from its source. The tests run these rules against its own config parser and weight checks."""

from collections.abc import Iterator

from mqtui.checkpoint.matching import FILE_ORDER
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import ceil_div
from mqtui.preset.model import Serve
from mqtui.runtimes import common
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.runtime import Finding, Runtime, finding_for, quantized
from mqtui.runtimes.serving.weights import partition_of
from mqtui.runtimes.vllm import check_family_is_known
from mqtui.text import shell_text

_FP8_EXPERT_STRATEGIES = (("tensor", "tensor"), ("channel", "token"), ("block", "group"))
_MARLIN_GROUP_SIZES = (None, 32, 64, 128)
_UNFUSED = "--disable-shared-experts-fusion"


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


def _misses_marlin_tiles(inventory: Inventory, weights: WeightSet) -> bool:
    """Inputs must fill tiles of 64, and outputs are padded to them. One of the two must fill tiles of 128."""
    inputs = weights.module.shape[-1]
    outputs = sum(own.module.shape[0] for own in inventory.usual_siblings(weights) or [weights])
    if partition := partition_of(weights.module, inventory.model_type):
        ranks = inventory.ranks
        inputs, outputs = (inputs // ranks, outputs) if partition == "inputs" else (inputs, outputs // ranks)
    return bool(inputs % 64 or (inputs % 128 and ceil_div(outputs, 64) % 2))


def _cannot_be_absorbed(weights: WeightSet, scheme: Scheme) -> bool:
    """Latent attention decodes `kv_b_proj` while loading, and cannot with zero points or from FP4."""
    is_decoded = scheme.symmetric if scheme.is_integer else scheme.bits == 8
    return weights.name.endswith(".kv_b_proj") and not is_decoded


def _layer_checks(inventory: Inventory) -> Iterator[Finding]:
    packed = quantized(
        inventory, lambda weights, _: weights.storage == PACKED and weights.module.kind == "linear"
    )
    yield from finding_for(
        (weights for weights in packed if not weights.is_routed and _misses_marlin_tiles(inventory, weights)),
        "refuses",
        "have widths that its Marlin kernels lack: inputs in 64s, and inputs or outputs in 128s",
        "Use FP8_DYNAMIC or W8A8 for them",
    )
    yield from finding_for(
        quantized(inventory, _cannot_be_absorbed),
        "refuses",
        "are decoded as it loads them, which it cannot do with zero points or from FP4",
        "Use symmetric integers or FP8 for them, or exclude them",
    )
    if inventory.matching.declared.raw.get("format") != PACKED:
        yield from finding_for(
            (weights for weights in packed if weights.is_routed),
            "refuses",
            "are integer experts, whose format it reads only from the top of quantization_config",
            f'Set that format to "{PACKED}" in config.json',
        )
    yield from finding_for(
        _unlike_shared_experts(inventory),
        "unknown",
        "differ in scheme from the routed experts, among which it may load them wrongly by default",
        f"Start it with {_UNFUSED}, as the printed command does",
    )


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
    yield from common.newer_gpu_needed(inventory, _least_capability, "are in a scheme that needs a newer GPU")


def _least_capability(scheme: Scheme) -> float:
    return 10.0 if scheme.scale_type and scheme.bits == 8 else 8.0


def launch_command(source: str, inventory: Inventory, target: Serve, revision: str | None = None) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", source]
    words += ["--revision", revision] if revision else []
    words += ["--tp-size", str(target.gpus)] if target.gpus > 1 else []
    words += ["--context-length", str(target.context)] if target.context else []
    return shell_text(words + [_UNFUSED] * bool(_unlike_shared_experts(inventory)))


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
    quantization_checks=(_checks, _layer_checks),
)
