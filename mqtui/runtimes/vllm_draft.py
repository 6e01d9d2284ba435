"""vLLM's draft model, which loads a checkpoint's MTP head for speculative decoding.

Its blocks are the family's usual layers, so the model's own checks hold for them. These are the others.
"""

from collections import defaultdict
from collections.abc import Iterator

from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import text_config
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.compressed_tensors import CACHE_PARAMETERS
from mqtui.runtimes.evidence import (
    EMBEDDING,
    HEAD,
    REASONS,
    DraftResults,
    Evidence,
    kind_of,
    short_name,
    split_layer,
)
from mqtui.runtimes.runtime import Finding, Status, finding_for
from mqtui.runtimes.serving.architecture import size_in
from mqtui.text import counted, names_text

BLOCK = "block"
_RESTORE = "To use speculative decoding, take the head's tensors from the original model"


def declared_blocks(inventory: Inventory) -> int:
    return size_in(text_config(inventory.config), "num_nextn_predict_layers", "mtp_num_hidden_layers") or 0


def layer_contents(inventory: Inventory) -> dict[str, set[str]]:
    """The short names in each numbered layer of the language model, and under "" those outside any."""
    layers = defaultdict(set)
    for weights in inventory.modules:
        is_optional = weights.module.tensors.keys() <= CACHE_PARAMETERS
        if not (is_optional or "visual" in weights.name):
            layers[split_layer(weights.name)[0]].add(short_name(weights.module))
    return layers


def draft_part(module: Module, own_names: list[str]) -> str | None:
    """The module's key in `DraftResults.outcomes`, unless the draft has no use for it."""
    if module.place.mtp:
        return short_name(module) if short_name(module) in own_names else BLOCK
    return kind_of(module) if kind_of(module) in (HEAD, EMBEDDING) else None


def check_draft(evidence: Evidence, inventory: Inventory) -> list[Finding] | None:
    """None if the checkpoint neither has a head nor declares one."""
    if not inventory.mtp.modules:
        if not (declared := declared_blocks(inventory)):
            return None
        reason = (
            f"config.json declares {counted(declared, 'MTP block')}, but the checkpoint has no such tensors"
        )
        return [Finding("loads wrong", reason, _RESTORE)]
    family = evidence.implemented(inventory.model_type)
    if not (family and family.draft):
        reason = f"no MTP head of the family {inventory.model_type!r} has been tested in it"
        return [Finding("unknown", reason, "Verify the output with your own vLLM")]
    results = DraftResults(**family.draft)
    return [*_missing(inventory, results), *_schemes(evidence, inventory, results)]


def _missing(inventory: Inventory, results: DraftResults) -> Iterator[Finding]:
    """vLLM does not look for missing weights in a quantized model."""
    blocks = layer_contents(inventory.mtp)
    outside = blocks.pop("", set())
    if len(blocks) < (declared := declared_blocks(inventory) or 1):
        reason = f"it builds {counted(declared, 'MTP block')}, but the checkpoint has {len(blocks)}"
        yield Finding("loads wrong", reason, _RESTORE)
    usual = layer_contents(inventory.main)
    layers = [names for prefix, names in usual.items() if prefix]
    missing = set()
    for names in blocks.values():
        missing |= set(results.needs) - names - outside
        missing |= min((layer - names for layer in layers), key=len, default=set())
    if missing:
        yield Finding("loads wrong", f"the MTP head lacks {names_text(sorted(missing), 3)}", _RESTORE)


def _schemes(evidence: Evidence, inventory: Inventory, results: DraftResults) -> Iterator[Finding]:
    faults: dict[tuple[Status, str], list[WeightSet]] = defaultdict(list)
    for weights, scheme in inventory.quantized:
        if part := draft_part(weights.module, results.modules):
            status = evidence.closest(results.outcomes.get(part, ""), kind_of(weights.module), scheme)
            faults[status, scheme.label].append(weights)
    for (status, label), sets in faults.items():
        if status != "loads":
            remedy = "To use speculative decoding, leave them unquantized"
            yield from finding_for(sets, status, REASONS[status].format(label), remedy)
