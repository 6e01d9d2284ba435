"""Modules that no group quantizes, and that are still written in another form than the source has."""

from collections import defaultdict
from dataclasses import replace

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.families import stacking_of
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS
from mqtui.checkpoint.stacked_experts import restack
from mqtui.formats.tensors import Spec
from mqtui.plan.entries import ModulePlan
from mqtui.plan.selection import GroupMatch


def in_final_form(checkpoint: Checkpoint, entries: list[ModulePlan]) -> list[ModulePlan]:
    if not any(entry.scheme for entry in entries):
        return _with_stacked_experts(checkpoint, entries)
    if checkpoint.float_dtype == "F32" and any(entry.action == "quantize" for entry in entries):
        return [_in_bf16(entry) if _is_unselected_fp32_vocabulary(entry) else entry for entry in entries]
    return entries


def _is_unselected_fp32_vocabulary(entry: ModulePlan) -> bool:
    """In FP32, an embedding and a head can be most of a quantized model. Servers run them in 16 bits."""
    module = entry.module
    is_embedding = module.kind == "embedding" and module.name.rpartition(".")[2] in (
        *TOKEN_EMBEDDINGS,
        "shared",
    )
    is_vocabulary = is_embedding or module.role == "lm_head"
    return (
        is_vocabulary
        and entry.choice == GroupMatch()
        and module.format == "fp32"
        and "weight" in entry.tensors
    )


def _in_bf16(entry: ModulePlan) -> ModulePlan:
    carried = tuple(parameter for parameter in entry.carried if parameter != "weight")
    return replace(
        entry, action="decode", carried=carried, outputs={"weight": Spec("BF16", entry.module.shape)}
    )


def _is_decoded(entry: ModulePlan) -> bool:
    return entry.action == "decode" or bool(entry.group and entry.group.format == "bf16")


def _with_stacked_experts(checkpoint: Checkpoint, entries: list[ModulePlan]) -> list[ModulePlan]:
    """Quantizing splits stacked experts, but unquantized models of some families load only stacked ones."""
    if not (stacking := stacking_of(checkpoint.model_type)):
        return entries
    blocks: dict[str, list[ModulePlan]] = defaultdict(list)
    for entry in entries:
        if entry.is_split_expert:
            blocks[entry.name.rpartition(".experts.")[0]].append(entry)
    replaced: dict[ModulePlan, list[ModulePlan]] = {}
    for block, own in blocks.items():
        experts = [module for entry in own for module in entry.modules]
        if all(map(_is_decoded, own)) and (tensors := restack(block, experts, stacking)):
            replaced |= {entry: [] for entry in own}
            replaced[own[0]] = [
                replace(
                    own[0], modules=(stacked,), action="decode", carried=(), outputs=stacked.specs("BF16")
                )
                for stacked in tensors
            ]
    return [final for entry in entries for final in replaced.get(entry, [entry])]
