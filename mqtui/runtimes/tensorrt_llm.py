"""TensorRT-LLM, from the source of its compressed-tensors config parser."""

from collections.abc import Iterator

from mqtui.checkpoint.matching import SORTED
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.formats.schemes import SHORTHANDS, make_scheme
from mqtui.runtimes import common
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.runtime import Finding, Runtime, finding_for, quantized
from mqtui.runtimes.vllm import check_family_is_known
from mqtui.text import names_text

_LEAST_GPUS = {"FP8_DYNAMIC": 8.9, "FP8_BLOCK": 8.9, "NVFP4": 10.0, "MXFP4A16": min(GENERATIONS)}
"""Its schemes, each with the minimum compute capability."""
_SCHEMES = {make_scheme(*SHORTHANDS[name]): least for name, least in _LEAST_GPUS.items()}
_W8A8, _MXFP4A16 = make_scheme(*SHORTHANDS["W8A8"]), make_scheme(*SHORTHANDS["MXFP4A16"])


def _schemes(inventory: Inventory) -> Iterator[Finding]:
    yield from finding_for(
        quantized(inventory, lambda _, scheme: scheme == _W8A8),
        "loads wrong",
        "are int8, which it takes for FP8",
        "Use FP8_DYNAMIC",
    )
    yield from finding_for(
        quantized(inventory, lambda _, scheme: scheme not in (_W8A8, *_SCHEMES)),
        "refuses",
        "are in a scheme that it lacks",
        "Use one of FP8_DYNAMIC, FP8_BLOCK, NVFP4",
    )
    yield from finding_for(
        quantized(inventory, lambda weights, scheme: scheme == _MXFP4A16 and not weights.is_routed),
        "unknown",
        "are dense MXFP4A16, which its config parser takes but its linear layers may not",
        "Use FP8_DYNAMIC for them",
    )
    yield from common.newer_gpu_needed(inventory, _SCHEMES.get, "are in a format that needs a newer GPU")


def _targets(inventory: Inventory) -> Iterator[Finding]:
    matching = inventory.matching
    if len(matching.declared.groups) == 1:
        yield from finding_for(
            filter(inventory.is_unlisted, inventory.weights),
            "loads wrong",
            "would be taken for quantized, since a single group's targets are disregarded",
            "Add them to ignore in config.json",
        )
        return
    classes = {hit.target for hits in matching.hits.values() for hit in hits if hit.is_class}
    if targets := sorted(classes | {hit.target for hit in matching.unmatched}):
        reason = f"{names_text(targets, 3)} name a class or match no module"
        yield Finding("refuses", reason, "Replace or remove those targets in config.json")


TENSORRT_LLM = Runtime(
    "tensorrt-llm",
    lambda: "21156a7",
    basis="read",
    priority=SORTED,
    gpus=tuple(GENERATIONS),
    model_checks=(check_family_is_known,),
    quantization_checks=(_schemes, _targets, common.unusual_modules),
)
