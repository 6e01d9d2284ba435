"""Which group of a preset decides each module."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.loaded import targeted
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS
from mqtui.containers.container import Container
from mqtui.containers.registry import container_of
from mqtui.errors import Problem, Severity
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import REGEX_PREFIX, ROLES, TARGET_PREFIX, parse_layers
from mqtui.text import did_you_mean, one_line, ranges_text, template

Hits = dict[int, frozenset[str] | None]
"""The module sets that a selector matches, by index, each with the matched names or `None` for all."""


class GroupMatch(NamedTuple):
    matched: tuple[int, ...] = ()
    """The index of every group that selects the module, in order."""
    excluded_by: str | None = None

    @property
    def group(self) -> int | None:
        return self.matched[-1] if self.matched and not self.excluded_by else None


def group_title(preset: Preset, index: int) -> str:
    name = preset.groups[index].name
    return f"group {index + 1}" + (f" ({one_line(name)})" if name else "")


def choose(
    checkpoint: Checkpoint, preset: Preset
) -> tuple[list[tuple[ModuleSet, GroupMatch]], list[Problem]]:
    """Every module set with its choice. A module set that a selector matches only in part is split."""
    problems: list[Problem] = []
    container = container_of(preset.container)
    claims: dict[int, list[tuple[int | str, frozenset[str] | None]]] = defaultdict(list)
    for index, group in enumerate(preset.groups):
        title = group_title(preset, index)
        spared = {selector: _select(checkpoint, selector, excluding=True) for selector in group.exclude}
        problems += (_unmatched(checkpoint, title, own, "warning") for own in spared if not spared[own])
        for selector in group.select:
            hits = _in_layers(
                checkpoint, _select(checkpoint, selector, decoding=group.format == "bf16"), group
            )
            if not hits:  # llm-compressor only warns, and its recipes serve several kinds of model
                severity: Severity = "warning" if selector.startswith(TARGET_PREFIX) else "error"
                problems.append(_unmatched(checkpoint, title, selector, severity))
            elif not (hits := _as_held(checkpoint, container, hits)) and group.target():
                cause = (
                    f"In {title}, {selector!r} matches only modules that {preset.container} never quantizes."
                )
                problems.append(Problem("warning", cause, "Remove it.", code="selector-unused", where=title))
            for position, names in _without(checkpoint, hits, spared).items():
                claims[position].append((index, names))
        problems += _missing_layers(checkpoint, group, title)
    for selector in preset.exclude:
        hits = _select(checkpoint, selector, excluding=True)
        if not hits:
            problems.append(_unmatched(checkpoint, "exclude", selector, "warning"))
        for position, names in _as_held(checkpoint, container, hits).items():
            claims[position].append((selector, names))

    choices = []
    for position, module_set in enumerate(checkpoint.module_sets):
        own = claims.get(position, [])
        if all(names is None for _, names in own):
            choices.append((module_set, _choice(tuple(claimant for claimant, _ in own))))
            continue
        parts: dict[tuple[int | str, ...], list[Module]] = defaultdict(list)
        for module in module_set:
            parts[tuple(who for who, names in own if names is None or module.name in names)].append(module)
        choices += ((tuple(modules), _choice(claimants)) for claimants, modules in parts.items())

    deciding = {choice.group for _, choice in choices}
    # A preset for any model may give the embedding and the head a group each, of which one decides both here.
    tied = container.tied_pair(checkpoint) or ()
    matched = {index for own, choice in choices if own[0] not in tied for index in choice.matched}
    for index in sorted(matched - deciding):
        title = group_title(preset, index)
        cause = f"Nothing is left for {title}: later groups or exclude take all its modules."
        remedy = "The last match wins: move it down or remove it."
        problems.append(Problem("warning", cause, remedy, code="group-overridden", where=title))
    return choices, problems


def _without(checkpoint: Checkpoint, hits: Hits, spared: dict[str, Hits]) -> Hits:
    every, left = checkpoint.module_set_names, dict(hits)
    for own in spared.values():
        for at in own.keys() & left.keys():
            left[at] = (left[at] or every[at]) - (own[at] or every[at])
            if not left[at]:
                del left[at]
    return left


def _as_held(checkpoint: Checkpoint, container: Container, hits: Hits) -> Hits:
    """Without the modules that the container gives no choice for. One tensor's two modules go together."""
    fixed, pair = _positions(checkpoint, container)
    held = {at: names for at, names in hits.items() if at not in fixed} if fixed else hits
    return held if pair.isdisjoint(held) else held | dict.fromkeys(pair)


@lru_cache(maxsize=4)
def _positions(checkpoint: Checkpoint, container: Container) -> tuple[set[int], set[int]]:
    firsts = [*enumerate(module_set[0] for module_set in checkpoint.module_sets)]
    pair = container.tied_pair(checkpoint) or ()
    fixed = {at for at, module in firsts if not container.slot(checkpoint, module).takes_scheme}
    return fixed, {at for at, module in firsts if module in pair}


@lru_cache(maxsize=1024)
def _choice(claimants: tuple[int | str, ...]) -> GroupMatch:
    """Each claimant is the index of a group that selects the module, or an exclude pattern that does."""
    matched = tuple(dict.fromkeys(who for who in claimants if isinstance(who, int)))
    return GroupMatch(matched, next((who for who in claimants if isinstance(who, str)), None))


def _has_role(module: Module, selector: str) -> bool:
    if selector == "embedding":  # not those of positions or of patches
        return module.kind == "embedding" and module.name.rpartition(".")[2] in TOKEN_EMBEDDINGS
    if selector == "mtp":
        return module.place.mtp and module.role is not None
    return module.role in ROLES[selector]


def _is_dense_in_draft(module: Module) -> bool:
    """A draft model builds these without quantization, and so could not load them quantized."""
    return module.place.mtp and (module.kind == "embedding" or module.name.endswith("eh_proj"))


@lru_cache(maxsize=64)  # an edit leaves most selectors as they were
def _select(checkpoint: Checkpoint, selector: str, excluding: bool = False, decoding: bool = False) -> Hits:
    module_sets = checkpoint.module_sets
    if selector in ROLES:
        whole_mtp = excluding and selector == "mtp"
        return {
            position: None
            for position, module_set in enumerate(module_sets)
            if _has_role(module_set[0], selector) or (whole_mtp and module_set[0].place.mtp)
            if excluding or decoding or not _is_dense_in_draft(module_set[0])
        }
    is_target = selector.startswith(TARGET_PREFIX)
    target = selector.removeprefix(TARGET_PREFIX)
    taken = targeted(checkpoint, target, excluding) if is_target else checkpoint.named_by(selector)
    if not taken:
        return {}
    hits: Hits = {}
    for position, names in enumerate(checkpoint.module_set_names):
        first = module_sets[position][0]
        if (excluding or first.kind != "other" or first.scheme) and not names.isdisjoint(taken):
            hits[position] = None if names <= taken else names & taken
    if excluding or is_target:
        return hits
    # A broad pattern means the linear layers; an embedding has to be named, except to decode it.
    firsts = ((at, module_sets[at][0]) for at in hits)
    return {
        at: hits[at] for at, first in firsts if first.kind != "embedding" or (decoding and first.scheme)
    } or hits


def _in_layers(checkpoint: Checkpoint, hits: Hits, group: Group) -> Hits:
    if group.layers is None:
        return hits
    layers = parse_layers(group.layers, checkpoint.layer_count)
    return {at: names for at, names in hits.items() if checkpoint.module_sets[at][0].layer in layers}


def _layers(checkpoint: Checkpoint) -> set[int]:
    return {module_set[0].layer for module_set in checkpoint.module_sets if module_set[0].layer is not None}


def _missing_layers(checkpoint: Checkpoint, group: Group, title: str) -> list[Problem]:
    missing = parse_layers(group.layers) - _layers(checkpoint) if group.layers else set()
    if not missing:
        return []
    present = ranges_text(_layers(checkpoint)) or "none"
    cause = f"In {title}, there is no layer {ranges_text(missing)}."
    return [Problem("warning", cause, f"The model has {present}.", code="no-such-layer", where=title)]


def _unmatched(checkpoint: Checkpoint, where: str, selector: str, severity: Severity) -> Problem:
    if hits := _select(checkpoint, selector):
        layers = ranges_text(
            layer for at in hits if (layer := checkpoint.module_sets[at][0].layer) is not None
        )
        condition, remedy = " in the given layers", f"Its modules are in layers: {layers or 'none'}."
    elif selector not in ROLES and checkpoint.named_by(selector):
        condition = " that has a weight matrix"
        remedy = f"For the modules below a parent, write {selector + '.*'!r}."
    else:
        condition, remedy = "", one_line(_suggestion(checkpoint, selector).strip())
    cause = f"In {where}, {selector!r} matches no module{condition}."
    return Problem(severity, cause, remedy, code="selector-unmatched", where=where)


def _suggestion(checkpoint: Checkpoint, selector: str) -> str:
    matrices = [module_set[0] for module_set in checkpoint.module_sets if module_set[0].kind != "other"]
    roles = [role for role in ROLES if any(_has_role(module, role) for module in matrices)]
    listing = f" The roles here are: {', '.join(roles) or 'none'}. Inspecting the model lists the names."
    if selector in ROLES:
        return listing
    selector = selector.removeprefix(TARGET_PREFIX)
    if any(module.name.startswith(f"{selector}.") for module in matrices):
        return f" For the modules below it, write {selector + '.*'!r}."
    globs = {template(module.name) for module in matrices}
    names = {*roles, *globs, *(f"*.{name.rpartition('.')[2]}" for name in globs)}
    names |= {module.name for module in matrices if any(map(str.isdigit, selector))}
    bare = selector.removeprefix(REGEX_PREFIX).replace("\\", "").replace(".*", "*").strip("^$")
    return did_you_mean(bare, names) + listing
