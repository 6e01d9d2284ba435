"""The entries for a container that copies nothing, such as GGUF: every tensor gets a form that it has."""

from dataclasses import replace
from functools import lru_cache

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.containers.container import Container
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import Spec
from mqtui.plan.entries import ModulePlan, quantized_entry, targets_in
from mqtui.plan.selection import GroupMatch
from mqtui.preset.model import Group, Preset


def converted_entries(
    checkpoint: Checkpoint, preset: Preset, container: Container, choices: list[tuple[ModuleSet, GroupMatch]]
) -> list[ModulePlan]:
    if checkpoint.gguf:  # nothing is made from it, so its plan shows it as it is stored
        return [
            ModulePlan(own, own[0].scheme, choice, None, "keep", () if own[0].tied else tuple(own[0].tensors))
            for own, choice in choices
        ]
    decided: dict[int | None, tuple[Group | None, Scheme | None]] = {None: (None, None)}
    decided.update(enumerate(zip(preset.groups, targets_in(container, preset), strict=True)))
    entries = [_entry(checkpoint, container, own, choice, *decided[choice.group]) for own, choice in choices]
    if not (pair := container.tied_pair(checkpoint)):
        return entries
    # The head shows what the embedding becomes, and has no tensor of its own.
    embedding = next(entry for entry in entries if entry.module is pair[0])
    return [
        ModulePlan(entry.modules, embedding.scheme, entry.choice, entry.group, "keep", ())
        if entry.module is pair[1]
        else entry
        for entry in entries
    ]


@lru_cache(maxsize=4096)  # an edit leaves most entries as they were
def _entry(
    checkpoint: Checkpoint,
    container: Container,
    module_set: ModuleSet,
    choice: GroupMatch,
    group: Group | None,
    target: Scheme | None,
) -> ModulePlan:
    module = module_set[0]
    slot = container.slot(checkpoint, module)
    entry = ModulePlan(
        module_set, None, choice, group, "keep", slot.parameters, is_left_out=not slot.is_written
    )
    if len(module.shape) == 2 and slot.is_written:
        if group and target and (scheme := target.nearest_dividing(module.shape[1])):
            entry = quantized_entry(checkpoint, container, module_set, choice, group, scheme)
        elif not slot.takes_scheme:
            entry = replace(entry, outputs={"weight": Spec(container.vector_dtype, module.shape)})
        elif _keeps_dtype(entry):
            entry = replace(entry, outputs={"weight": Spec(module.main_tensor.dtype, module.shape)})
        else:
            entry = replace(entry, action="decode", outputs={"weight": Spec("BF16", module.shape)})
    carried = tuple(name for name in slot.parameters if name in module.tensors and name not in entry.outputs)
    return replace(entry, carried=carried, carried_dtype=container.vector_dtype)


def _keeps_dtype(entry: ModulePlan) -> bool:
    """A matrix that is not quantized has 16 bits, unless the preset says to keep its 32."""
    asked = entry.group.format if entry.group else "keep" if entry.choice.excluded_by else None
    kept = {"keep": ("bf16", "fp16", "fp32"), "bf16": ("bf16",)}.get(asked or "", ("bf16", "fp16"))
    return entry.module.format in kept
