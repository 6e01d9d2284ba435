"""Write a choice for each unit as a few groups: roles or projections, with ranges of layers."""

import glob
from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import filter as matching

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.fit.measurement import is_end, is_token_embedding
from mqtui.fit.options import KEEP
from mqtui.fit.units import Unit
from mqtui.preset.methods import UNCALIBRATED
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import ranges_text, template

Assignment = Mapping[Unit, Group]

_WIDEST_FIRST = ("linear", "attention", "mlp", "moe.routed", "moe.shared", "lm_head", "embedding", "vision")


class PresetWriter:
    def __init__(
        self, checkpoint: Checkpoint, base: Preset, pinned: Collection[str], plain_ends: bool
    ) -> None:
        self._base, self._plain_ends = base, plain_ends
        firsts = [module_set[0] for module_set in checkpoint.module_sets if module_set[0].kind != "other"]
        # What a glob must not reach by mistake. The group in `_shield` takes back MTP modules.
        self._everything = list(
            {template(module.name) for module in firsts if not (module.place.mtp and module.role)}
        )
        self._selectors: dict[str, str] = {}
        unpinned = [
            module_set[0]
            for module_set in checkpoint.module_sets
            if any(module.name not in pinned for module in module_set)
        ]
        self._roles = {
            role: {
                template(module.name)
                for module in unpinned
                if (is_token_embedding(module) if role == "embedding" else module.role in ROLES[role])
                and not module.place.mtp
            }
            for role in _WIDEST_FIRST
        }
        # Roles and globs reach into MTP blocks, which were not measured.
        has_mtp = any(module.place.mtp and module.role for module in unpinned)
        self._shield = [Group(name="not measured", select=("mtp",), format="keep")] if has_mtp else []

    def write(self, assignment: Assignment) -> Preset:
        """First each kind's commonest choice, then the layers that differ, then the pinned groups."""
        by_kind: dict[str, dict[Group, list[Unit]]] = defaultdict(lambda: defaultdict(list))
        for unit, choice in assignment.items():
            is_plain = self._plain_ends and choice != KEEP and is_end(unit.module_sets[0][0])
            written = choice.model_copy(update={"method": UNCALIBRATED}) if is_plain else choice
            by_kind[unit.kind][written].append(unit)
        clauses: dict[tuple[Group, str | None], list[Unit]] = defaultdict(list)
        for units_by_choice in by_kind.values():
            usual = max(units_by_choice, key=lambda choice: len(units_by_choice[choice]))
            if usual != KEEP:
                clauses[usual, None] += units_by_choice[usual]
            for choice in units_by_choice:
                if choice != usual:
                    layers = ranges_text(unit.layer or 0 for unit in units_by_choice[choice])
                    clauses[choice, layers] += units_by_choice[choice]
        groups = [
            choice.model_copy(update={"select": self._select(units), "layers": layers})
            for (choice, layers), units in sorted(
                clauses.items(), key=lambda clause: clause[0][1] is not None
            )
        ]
        shield = self._shield if groups else []
        return self._base.model_copy(update={"groups": (*groups, *shield, *self._base.groups)})

    def _select(self, units: list[Unit]) -> tuple[str, ...]:
        left = dict.fromkeys(name for unit in units for name in unit.templates)
        roles = []
        for role, templates in self._roles.items():
            if templates and templates <= left.keys():
                roles.append(role)
                left = {name: None for name in left if name not in templates}
        return *roles, *map(self._shortest_glob, left)

    def _shortest_glob(self, name: str) -> str:
        """`*.down_proj`, with as many parents as it takes to reach nothing else."""
        if name not in self._selectors:
            parts = [part if part == "*" else glob.escape(part) for part in name.split(".")]
            tails = [".".join(["*", *parts[start:]]) for start in range(len(parts) - 1, 0, -1)]
            exact = (tail for tail in tails if matching(self._everything, tail) == [name])
            self._selectors[name] = next(exact, ".".join(parts))
        return self._selectors[name]
