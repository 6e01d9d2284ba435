"""The module tree as data: names split at their dots, with numbered siblings folded into one branch."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Self

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import fused_siblings
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan
from mqtui.preset.selectors import ROLES
from mqtui.text import natural_key, ranges_text, template

_MOST_PATTERNS = 3


@dataclass(frozen=True, slots=True)
class Share:
    """The modules of one module set that fall under one entry of a plan."""

    entry: ModulePlan
    module: Module
    count: int
    source_bytes: int
    size_bytes: int

    @classmethod
    def of(cls, entry: ModulePlan, module: Module, count: int) -> Self:
        if entry.module.is_stacked and module.slice:
            size_bytes = entry.size_bytes * count * prod(module.shape) // prod(entry.module.shape)
        else:
            size_bytes = entry.size_bytes * count // len(entry.modules)
        return cls(entry, module, count, module.size_bytes * count, size_bytes)


def entry_for(plan: Plan, module: Module) -> ModulePlan:
    """Experts that stay stacked have only the stacked tensor's entry."""
    stacked = module.slice and module.name not in plan.entry_of
    return plan.entry_of[module.slice.stacked.name if module.slice and stacked else module.name]


def shares(plan: Plan, module_sets: Iterable[ModuleSet]) -> list[Share]:
    whole, found = _whole_shares(plan), []
    for module_set in module_sets:
        share = whole.get(module_set[0])
        found += (
            [share] if share and share.entry.modules is module_set else _module_set_shares(plan, module_set)
        )
    return found


@lru_cache(maxsize=8)  # every row from the root down asks for the same module sets, and so does an undo
def _whole_shares(plan: Plan) -> dict[Module, Share]:
    return {entry.module: Share.of(entry, entry.module, len(entry.modules)) for entry in plan.entries}


@lru_cache(maxsize=4096)
def _module_set_shares(plan: Plan, module_set: ModuleSet) -> list[Share]:
    entry = entry_for(plan, module_set[0])
    if entry.modules == module_set or entry.module.is_stacked:
        return [Share.of(entry, module_set[0], len(module_set))]
    counts = Counter(entry_for(plan, module) for module in module_set)
    return [Share.of(own, own.module, count) for own, count in counts.items()]


def kinds(found: Iterable[Share]) -> list[list[Share]]:
    """Shares that are stored alike and decided alike. A large branch has thousands, but few kinds."""
    alike: dict[object, list[Share]] = defaultdict(list)
    for share in found:
        alike[id(share.module.stored), share.entry.choice].append(share)
    return list(alike.values())


def telling(found: Sequence[Share]) -> Sequence[Share]:
    """Leave out norms, routers and the like, unless they are quantized or there is nothing else."""
    return [
        share for share in found if share.module.role or share.entry.scheme or share.module.scheme
    ] or found


def matching(plan: Plan, query: str) -> list[ModuleSet]:
    """The modules that have every word of the query in their name, role or either scheme."""
    words = query.lower().split()
    if not words:
        return plan.checkpoint.module_sets
    found = []
    for module_set in plan.checkpoint.module_sets:
        lacking: dict[ModulePlan, list[str]] = {}
        kept = []
        for module in module_set:
            entry = entry_for(plan, module)
            if entry not in lacking:
                facts = f"{module.role or module.kind} {module.label} {entry.label}".lower()
                lacking[entry] = [word for word in words if word not in facts]
            if all(map(module.name.lower().__contains__, lacking[entry])):
                kept.append(module)
        if kept:
            found.append(tuple(kept))
    return found


@dataclass(frozen=True, eq=False)
class Branch:
    title: str
    path: tuple[str | None, ...]
    """The parts that its modules' names start with; `None` stands for any number."""
    module_sets: Sequence[ModuleSet]
    is_leaf: bool = False
    unfolds: bool = False
    """Its children are the numbered siblings themselves."""

    @property
    def pattern(self) -> str:
        return ".".join("*" if part is None else part for part in self.path)

    @property
    def has_matrices(self) -> bool:
        return any(module_set[0].kind != "other" for module_set in self.module_sets)

    def holds(self, name: str) -> bool:
        parts = name.split(".")
        deep_enough = len(parts) == len(self.path) if self.is_leaf else len(parts) >= len(self.path)
        return deep_enough and all(own in (None, part) for own, part in zip(self.path, parts, strict=False))

    @cached_property
    def numbers(self) -> list[int]:
        """The numbers that it folds: none unless all that comes next is numbered."""
        depth = len(self.path)
        numbers: set[str] = set()
        for module_set in self.module_sets:
            first = _part(module_set[0], depth)
            if first is not None and not first.isdecimal():
                return []
            varies = first != _part(module_set[-1], depth)
            numbers.update(
                filter(None, [_part(module, depth) for module in module_set] if varies else [first])
            )
        return sorted(map(int, numbers)) if len(numbers) > 1 and not self.is_leaf else []

    @cached_property
    def children(self) -> list["Branch"]:
        if self.is_leaf:
            return []
        if self.unfolds or not self.numbers:
            return _split(self.path, self.module_sets)
        depth = len(self.path)
        own = [module_set for module_set in self.module_sets if _part(module_set[0], depth) is None]
        numbered = [module_set for module_set in self.module_sets if _part(module_set[0], depth) is not None]
        title = f"{self.numbers[0]}–{self.numbers[-1]} one by one"
        return [
            *_split(self.path, own),
            *_split((*self.path, None), numbered),
            Branch(title, self.path, numbered, unfolds=True),
        ]


def outline(module_sets: Sequence[ModuleSet]) -> Branch:
    return Branch("", (), module_sets)


def _part(module: Module, depth: int) -> str | None:
    parts = module.name.split(".")
    return parts[depth] if depth < len(parts) else None


def _split(path: tuple[str | None, ...], module_sets: Iterable[ModuleSet]) -> list[Branch]:
    depth = len(path)
    by_part: dict[str | None, list[ModuleSet]] = defaultdict(list)
    for module_set in module_sets:
        if (part := _part(module_set[0], depth)) == _part(module_set[-1], depth):
            by_part[part].append(module_set)
        else:
            for module in module_set:
                by_part[_part(module, depth)].append((module,))
    own = by_part.pop(None, None)
    named = (_branch((*path, part), part, members) for part, members in by_part.items() if part is not None)
    branches = sorted(named, key=_reading_order)
    return [*branches, Branch("(own tensors)", path, own, is_leaf=True)] if own else branches


def _reading_order(branch: Branch) -> tuple[bool, bool, list[str]]:
    """Natural order, with the head after the body and the norms after both, so that 24 rows go far."""
    if branch.title[:1].isdecimal():
        return False, False, natural_key(branch.title)
    is_head = branch.is_leaf and branch.module_sets[0][0].role == "lm_head"
    return not branch.has_matrices, is_head, natural_key(branch.title)


def _branch(path: tuple[str | None, ...], title: str, module_sets: list[ModuleSet]) -> Branch:
    """A chain of only children becomes one row, such as `model.language_model`."""
    while True:
        following = {
            _part(module, len(path))
            for module_set in module_sets
            for module in (module_set[0], module_set[-1])
        }
        if len(following) > 1:
            return Branch(title, path, module_sets)
        if (part := following.pop()) is None:
            return Branch(title, path, module_sets, is_leaf=True)
        path, title = (*path, part), f"{title}.{part}"


def selection(checkpoint: Checkpoint, branch: Branch, by_layer: bool = True) -> tuple[list[str], str | None]:
    """The plainest `select` and `layers` for the branch's weights: a role if one says it, else patterns."""
    matrices = [module_set for module_set in branch.module_sets if module_set[0].kind != "other"]
    wanted = (
        [module_set for module_set in matrices if module_set[0].role] or matrices or list(branch.module_sets)
    )
    if len(wanted) == len(wanted[0]) == 1:
        return [_typable(wanted[0][0].name, escape=False)], None

    count, roles = sum(map(len, wanted)), {module_set[0].role for module_set in wanted}
    layers = {module_set[0].layer for module_set in wanted}
    for role in sorted(ROLES, key=lambda role: len(ROLES[role])):
        if roles <= set(ROLES[role]):
            reach = [module_set for module_set in checkpoint.module_sets if module_set[0].role in ROLES[role]]
            if sum(map(len, reach)) == count:
                return [role], None
            within = sum(len(module_set) for module_set in reach if module_set[0].layer in layers)
            if by_layer and None not in layers and within == count:
                return [role], ranges_text(layer for layer in layers if layer is not None)

    prefix = ["*" if part is None else _typable(part) for part in branch.path]
    tails = (_typable(module_set[0].name).split(".")[len(prefix) :] for module_set in wanted)
    patterns = list(dict.fromkeys(".".join(prefix) + template(".".join(["", *tail])) for tail in tails))
    whole = ".".join([*prefix, "*"])
    if len(patterns) > _MOST_PATTERNS:
        taken = checkpoint.named_by(whole)
        reach = [
            module_set
            for module_set in checkpoint.module_sets
            if module_set[0].kind != "other" and module_set[0].name in taken
        ]
        if sum(map(len, reach)) == count:
            return [whole], None
    return [pattern.removeprefix(".") for pattern in patterns], None


def with_fused_siblings(checkpoint: Checkpoint, selectors: Iterable[str]) -> list[str]:
    """Servers join `q_proj` to `k_proj` and `v_proj`, so they refuse a scheme for one of these alone."""
    widened = (
        sibling
        for selector in selectors
        for sibling in fused_siblings(selector)
        if sibling == selector or checkpoint.named_by(sibling)
    )
    return list(dict.fromkeys(widened))


def _typable(name: str, escape: bool = True) -> str:
    """A selector for the name that survives an input field, where commas separate selectors."""
    awkward = re.compile(r"[\x00-\x20\x7f-\x9f,:]")
    return awkward.sub("?", glob.escape(name)) if escape or awkward.search(name) else name
