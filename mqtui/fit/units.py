"""Units: the sets of modules that must share one scheme for runtimes to load them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import fused_siblings
from mqtui.containers.offer import offer_of
from mqtui.containers.registry import container_of
from mqtui.fit.measurement import fittable_module_sets
from mqtui.fit.options import KEEP
from mqtui.plan.selection import choose
from mqtui.preset.model import Group, Preset
from mqtui.text import template

EXPERTS = "moe.routed"


@dataclass(frozen=True, eq=False)
class Unit:
    kind: str
    """The same for this unit's counterpart in every layer."""
    layer: int | None
    module_sets: tuple[ModuleSet, ...]
    follows: Group | None
    """The choice that it must take because the base preset pins some of its modules."""

    @cached_property
    def templates(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(template(module_set[0].name) for module_set in self.module_sets))

    @property
    def is_embedding(self) -> bool:
        """Whether the unit has the token embedding, or a head that is tied to it."""
        return any(first.tied or first.kind == "embedding" for first, *_ in self.module_sets)

    @property
    def is_routed(self) -> bool:
        return self.module_sets[0][0].role == EXPERTS

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Units that agree in this get the same verdict from every runtime."""
        return self.kind, *(module_set[0].stored for module_set in self.module_sets)


def pinned_groups(checkpoint: Checkpoint, base: Preset) -> dict[str, Group]:
    """The modules that the base preset decides. An excluded one is kept."""
    choices, _ = choose(checkpoint, base)
    return {
        module.name: KEEP if choice.group is None else base.groups[choice.group]
        for module_set, choice in choices
        if choice.matched or choice.excluded_by
        for module in module_set
    }


def make_units(
    checkpoint: Checkpoint, base: Preset, pinned: dict[str, Group], embeddings: bool, tower: bool = False
) -> list[Unit]:
    """Every unit with a module that the base preset leaves open."""
    # transformers decodes the routed experts of all layers by one scheme.
    one_scheme = "transformers" in base.runtimes
    fuses = offer_of(base.container).fuses_siblings
    shared = container_of(base.container).tied_pair(checkpoint)
    members: dict[tuple[str, int | None], list[ModuleSet]] = defaultdict(list)
    for module_set in fittable_module_sets(checkpoint, embeddings, tower):
        first = module_set[0]
        leader = shared[0] if shared and first in shared else first
        kind = _fused_kind(leader) if fuses else template(leader.name)
        members[kind, None if one_scheme and kind == EXPERTS else first.layer].append(module_set)
    units = []
    for (kind, layer), module_sets in members.items():
        groups = [pinned.get(module.name) for module_set in module_sets for module in module_set]
        if not all(groups):
            given = next(filter(None, groups), None)
            follows = given and given.model_copy(
                update={"name": None, "select": KEEP.select, "exclude": (), "layers": None}
            )
            units.append(Unit(kind, layer, tuple(module_sets), follows))
    ends = [unit for unit in units if unit.is_embedding]
    if checkpoint.tied_head and not shared and len(ends) < 2:  # the base decides one of the pair, and so both
        return [unit for unit in units if unit not in ends]
    return units


def _fused_kind(module: Module) -> str:
    return EXPERTS if module.role == EXPERTS else template(fused_siblings(module.name)[0])
