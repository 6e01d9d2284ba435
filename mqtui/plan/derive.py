"""The preset that would give an unquantized model the schemes of an already quantized one."""

import glob
from collections import defaultdict
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet, module_sets_text
from mqtui.errors import InputError, Problem
from mqtui.formats.schemes import SHORTHANDS, Scheme, make_scheme
from mqtui.preset.files import build_preset
from mqtui.preset.model import PRESET_VERSION, Group, Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import ranges_text, template

_WIDEST_FIRST = ("linear", "attention", "mlp", "moe", "moe.routed", "moe.shared", "lm_head", "vision")


def scheme_keys(scheme: Scheme) -> dict[str, Any]:
    """A group's keys for the scheme: a shorthand where one fits."""
    if scheme.definition.block_bytes:  # a ggml type has no settings
        return {"scheme": scheme.format}
    for name, shorthand in SHORTHANDS.items():
        if make_scheme(*shorthand) == scheme:
            return {"scheme": name}
        if scheme.is_integer and make_scheme(*shorthand._replace(group_size=scheme.group_size)) == scheme:
            return {"scheme": name, "group_size": scheme.group_size}
    keys: dict[str, Any] = {
        "format": scheme.format,
        "activation_bits": scheme.activation_bits,
        "strategy": scheme.strategy,
    }
    if scheme.group_size:
        keys["group_size"] = scheme.group_size
    if not scheme.symmetric:
        keys["symmetric"] = False
    if scheme.input_scale_name == "input_scale":
        keys["dynamic"] = False
    return keys


def derive_preset(checkpoint: Checkpoint) -> tuple[Preset, list[Problem]]:
    """The problems list what a preset cannot express. A checkpoint does not show the rounding method."""
    by_scheme: dict[Scheme, list[ModuleSet]] = defaultdict(list)
    for module_set in checkpoint.module_sets:
        if module_set[0].scheme:
            by_scheme[module_set[0].scheme].append(module_set)
    if not by_scheme:
        cause = f"{checkpoint.name} is not quantized, so it has no recipe."
        raise InputError(cause, "Name one that is.", code="not-quantized", where=checkpoint.name)

    mtp = [module_set[0] for module_set in checkpoint.module_sets if module_set[0].place.mtp]
    exclude_mtp = bool(mtp) and not any(module.scheme for module in mtp)
    selectable = [own for own in checkpoint.module_sets if not (exclude_mtp and own[0].place.mtp)]
    groups, problems = [], []
    for scheme, module_sets in by_scheme.items():
        written = nearest_writable(scheme)
        if written != scheme:
            fate = f"they get {written.label} with mqtui's own settings" if written else "they are left out"
            message = (
                f"A preset cannot describe the {scheme.label} of {module_sets_text(module_sets)}: {fate}."
            )
            first = module_sets[0][0].name
            problems.append(Problem("warning", message, code="scheme-not-expressible", module=first))
        if written:
            for layers, selectors in _selectors_for(checkpoint, selectable, module_sets).items():
                groups.append({"select": selectors, "layers": layers} | scheme_keys(written))

    table: dict[str, Any] = {
        "version": PRESET_VERSION,
        "container": checkpoint.container,
        "group": groups,
        "exclude": ["mtp"] if exclude_mtp else [],
    }
    if (cache := checkpoint.declared.kv_cache) and (cache.bits, cache.type) == (8, "float"):
        table["kv_cache"] = "fp8"
    return build_preset(table), problems


def nearest_writable(scheme: Scheme) -> Scheme | None:
    try:
        return Group(select=("linear",), **scheme_keys(scheme)).target()
    except ValueError:
        return None


def _selectors_for(
    checkpoint: Checkpoint, module_sets: list[ModuleSet], wanted: list[ModuleSet]
) -> dict[str | None, list[str]]:
    """Selectors that take exactly the wanted module sets, by the `layers` filter that each needs."""
    allowed = {module_set[0] for module_set in wanted}
    left = set(allowed)
    found: dict[str | None, list[str]] = defaultdict(list)

    def take(selector: str, matched: list[ModuleSet], by_layer: bool) -> None:
        modules = [module_set[0] for module_set in matched]
        mixed_layers = {module.layer for module in modules if module not in allowed}
        covered = [module for module in modules if module in left]
        if mixed_layers:
            covered = [module for module in covered if by_layer and module.layer not in {None, *mixed_layers}]
        if covered:
            layers = ranges_text(module.layer for module in covered if module.layer is not None)
            found[layers if mixed_layers else None].append(selector)
            left.difference_update(covered)

    for by_layer in (False, True):
        for role in _WIDEST_FIRST:
            matched = [module_set for module_set in module_sets if module_set[0].role in ROLES[role]]
            roles_left = {module_set[0].role for module_set in matched if module_set[0] in left}
            # A wide role is worth naming only where it saves naming several narrow ones.
            if len(ROLES[role]) == 1 or len(roles_left) > 1:
                take(role, matched, by_layer)
    uncovered = [module_set[0].name for module_set in wanted if module_set[0] in left]
    for pattern in dict.fromkeys(template(glob.escape(name)) for name in uncovered):
        names = checkpoint.named_by(pattern)
        matched = [module_set for module_set in module_sets if module_set[0].name in names]
        take(pattern, matched, by_layer=True)
    if rest := [module.name for module_set in wanted if module_set[0] in left for module in module_set]:
        found[None] += rest
    return found
