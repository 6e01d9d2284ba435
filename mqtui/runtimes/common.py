"""Checks that hold in more than one runtime."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.schemes import BLOCK_SIZE, Scheme
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.runtime import Finding, finding_for, quantized

Siblings = Callable[[WeightSet], list[WeightSet]]


@lru_cache(maxsize=1)  # the check of every runtime calls this
def unloadable_anywhere(inventory: Inventory) -> tuple[Finding, ...]:
    return (
        *finding_for(
            quantized(inventory, lambda weights, _: weights.module.kind == "conv1d"),
            "refuses",
            "are Conv1D layers, and loaders do not take quantized Conv1D",
            "Leave them unquantized",
        ),
        *finding_for(
            quantized(inventory, lambda weights, _: weights.module.role == "lm_head" and inventory.is_tied),
            "loads wrong",
            "would be replaced by the tied embedding",
            "Set tie_word_embeddings to false in config.json",
        ),
        *finding_for(
            quantized(inventory, lambda weights, _: weights.name.endswith((".wo_a", ".o_a_proj"))),
            "unknown",
            "run as a grouped matmul, which is unconfirmed with requantized weights",
            "Try it, or decode them with a bf16 group",
        ),
        *finding_for(
            quantized(inventory, lambda weights, _: weights.module.is_stacked),
            "unknown",
            "are quantized as stacked experts, which is untested",
            "Select them in a preset to write them per expert",
        ),
    )


def fused_layers(inventory: Inventory, siblings: Siblings) -> Iterator[Finding]:
    """Servers stack siblings, and all the experts of a layer, into one weight with one scheme."""

    def splits_a_block(weights: WeightSet, scheme: Scheme) -> bool:
        if not scheme.block or weights.module.shape[0] % BLOCK_SIZE == 0:
            return False
        return weights.is_routed or any(weights is sibling for sibling in siblings(weights)[:-1])

    def differs_from_siblings(weights: WeightSet) -> bool:
        return any(sibling.scheme != weights.scheme for sibling in siblings(weights))

    yield from finding_for(
        filter(differs_from_siblings, inventory.weights),
        "refuses",
        "form fused sets, yet differ in scheme or are only partly quantized",
        "Select or exclude each fused set as a whole",
    )
    yield from finding_for(
        quantized(inventory, splits_a_block),
        "refuses",
        f"are fused with others, so their rows must fill whole blocks of {BLOCK_SIZE}",
        "Use FP8_DYNAMIC for their fused sets",
    )
    yield from finding_for(
        filter(inventory.in_mixed_layer, inventory.weights),
        "loads wrong",
        "differ in scheme within one layer's experts, of which only the first is checked",
        "Give all experts and all three projections of a layer one scheme",
    )


def cache_scheme(inventory: Inventory, strategies: tuple[str, ...]) -> Iterator[Finding]:
    cache = inventory.matching.declared.kv_cache
    if not cache:
        return
    if (cache.bits, cache.type, cache.symmetric) != (8, "float", True) or cache.strategy not in strategies:
        reason = f"the KV cache must be symmetric FP8 per {' or '.join(strategies)}"
        yield Finding("refuses", reason, "Remove kv_cache_scheme and its scales")


def unusual_modules(inventory: Inventory) -> Iterator[Finding]:
    """Flag quantized vision towers and modules without a role, for runtimes that were not tried on them."""
    yield from finding_for(
        quantized(inventory, lambda weights, _: weights.module.role in (None, "vision")),
        "unknown",
        "are built unquantized by some or all of its model classes",
        "Try it, or exclude them",
    )


def newer_gpu_needed(
    inventory: Inventory, least_capability: Callable[[Scheme], float | None], reason: str
) -> Iterator[Finding]:
    """Refuse each scheme on the GPUs that are older than its least compute capability."""
    needs = [(weights, least_capability(scheme)) for weights, scheme in inventory.quantized]
    for least in GENERATIONS:
        found = (weights for weights, needed in needs if needed == least)
        yield from finding_for(found, "refuses", reason, "Use a newer GPU", older_than(least))


def older_than(capability: float) -> tuple[float, ...]:
    return tuple(gpu for gpu in GENERATIONS if gpu < capability)
