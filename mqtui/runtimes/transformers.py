"""Stock transformers: what it loaded and generated with, and how it restacks experts."""

from collections.abc import Iterator

from mqtui.checkpoint.declared import DeclaredGroup
from mqtui.checkpoint.families import stacking_of
from mqtui.checkpoint.matching import SORTED
from mqtui.checkpoint.module import Module
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.preset.selectors import REGEX_PREFIX
from mqtui.runtimes.evidence import DENSE, EXPERTS, Evidence, kind_of
from mqtui.runtimes.runtime import Finding, Runtime, finding_for, quantized

EVIDENCE = Evidence("transformers")

_LINEAR_EXPERTS = ("llama4", "llama4_text")
"""Quantized, these families keep each expert as a linear layer. Others decode them into one tensor."""
_LINEAR_ROUTERS = (*_LINEAR_EXPERTS, "jamba", "phimoe")


def _model(inventory: Inventory) -> Iterator[Finding]:
    if inventory.model_type and inventory.model_type not in EVIDENCE.families:
        reason = f"the family {inventory.model_type!r} has not been tested in it"
        yield Finding("unknown", reason, "The smoke test will show")
    if stacking_of(inventory.model_type) and not inventory.matching.declared.method:
        split = (weights for weights in inventory.weights if weights.is_split_expert)
        yield from finding_for(
            (weights for weights in split if weights.name.endswith("_proj")),
            "loads wrong",
            "are stored per expert, but an unquantized model of this family is loaded only stacked",
            "Stack them with the bf16 preset",
        )


def _config(inventory: Inventory) -> Iterator[Finding]:
    declared = inventory.matching.declared
    if any("actorder" in group.extras for group in declared.groups):
        reason = 'compressed-tensors no longer reads actorder "group"'
        yield Finding("refuses", reason, "Select those modules in a preset to requantize them")
    if inventory.dtype == "float32":
        yield from finding_for(
            quantized(inventory, lambda _, scheme: scheme.scale_type),
            "refuses",
            "are decoded to BF16 in an FP32 model",
            'Load it with dtype="bfloat16", or use an integer or FP8 scheme',
        )


def _other_modules(inventory: Inventory) -> Iterator[Finding]:
    """Flag modules that the table does not cover, but that are certain to fail."""
    if "siglip" in str(inventory.config.get("vision_config")):
        yield from finding_for(
            quantized(
                inventory,
                lambda weights, _: weights.module.role == "vision" and weights.module.layer is not None,
            ),
            "refuses",
            "are initialised through a weight that they no longer have",
            "Leave them unquantized",
        )
    if inventory.model_type not in _LINEAR_ROUTERS:
        yield from finding_for(
            quantized(inventory, lambda weights, _: weights.module.kind == "router"),
            "loads wrong",
            "are routers, which are not linear layers there and would be left random",
            "Exclude them",
        )


def _experts_group(groups: tuple[DeclaredGroup, ...]) -> DeclaredGroup | None:
    """Find the config group whose scheme transformers applies to all routed experts."""
    regexes = [[target for target in group.targets if target.startswith(REGEX_PREFIX)] for group in groups]
    ranked = [
        *(group for group, own in zip(groups, regexes, strict=True) if "experts" in " ".join(own)),
        *(group for group, own in zip(groups, regexes, strict=True) if len(own) < len(group.targets)),
        *groups,
    ]
    return ranked[0] if ranked else None


def _experts(inventory: Inventory) -> Iterator[Finding]:
    group = _experts_group(inventory.matching.declared.groups)
    if not (group and (common := group.scheme)):
        return
    if inventory.model_type in _LINEAR_EXPERTS:
        yield from finding_for(
            (weights for weights in inventory.weights if weights.module.is_stacked),
            "loads wrong",
            "are stacked, but a quantized model of this family is loaded per expert, so they would be random",
            "Quantize the experts too",
        )
        return

    def differs(weights: WeightSet) -> bool:
        if weights.scheme:
            return weights.scheme.weights_only != common.weights_only
        return common.definition.element != "e4m3"  # the FP8 path alone lets unquantized experts through

    experts = (weights for weights in inventory.weights if weights.is_split_expert)
    yield from finding_for(
        filter(differs, experts),
        "loads wrong",
        "would be decoded by another group's scheme, since one scheme serves all experts",
        "Give every routed expert one scheme, such as W4A16 or FP8_DYNAMIC",
    )


def _evidence(inventory: Inventory) -> Iterator[Finding]:
    def kind(module: Module) -> str:
        usual = kind_of(module)
        return DENSE if usual == EXPERTS and inventory.model_type in _LINEAR_EXPERTS else usual

    return EVIDENCE.check(inventory, kind)


TRANSFORMERS = Runtime(
    "transformers",
    EVIDENCE.version,
    basis="tried",
    priority=SORTED,
    gpus=(),
    model_checks=(_model,),
    quantization_checks=(_config, _other_modules, _experts, _evidence),
    computes_signed_scales=True,
)
