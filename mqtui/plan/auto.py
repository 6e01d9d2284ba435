"""Choose what a preset leaves open: group sizes, signed scales, and the method that `auto` stands for."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.tasks import takes_images
from mqtui.formats.schemes import GROUP_SIZES, Scheme
from mqtui.plan.calibration_cost import CalibrationCost, Demand
from mqtui.plan.duration import runs_on_text
from mqtui.plan.entries import transcodable_scale
from mqtui.plan.machine import Machine
from mqtui.plan.runnable import calibration_obstacle, is_plain_text_model, needs_own_code, writes_text
from mqtui.plan.selection import GroupMatch
from mqtui.preset.methods import AUTO, BEST_FIRST, METHODS, UNCALIBRATED, Needs
from mqtui.preset.model import Group, Preset
from mqtui.runtimes.verdicts import computes_signed_scales
from mqtui.text import duration_text, size_text

MOST_CALIBRATION_S = 2 * 3600
"""What `auto` may add to a job. It admits the best method for 70 billion weights on one 24 GB card."""
_LARGER_GROUPS = {20 * 10**9: 128, 4 * 10**9: 64}
"""The group size of a model with at least so many weights. Larger models lose less to coarse scales."""
LOSSLESS_BITS = 8


class Auto(NamedTuple):
    """What `auto` became in the groups that calibration can improve."""

    method: str
    reason: str = ""
    """Why it is not the most accurate method, as a sentence."""


def settle(
    checkpoint: Checkpoint, preset: Preset, choices: Sequence[tuple[ModuleSet, GroupMatch]], machine: Machine
) -> tuple[tuple[Group, ...], Auto | None]:
    """The preset's groups with nothing left open."""
    members: dict[int | None, list[ModuleSet]] = defaultdict(list)
    for module_set, choice in choices:
        if len(module_set[0].shape) == 2:
            members[choice.group].append(module_set)
    groups = [_settled(checkpoint, preset, own, members[index]) for index, own in enumerate(preset.groups)]
    quantizing = [(group, members[index]) for index, group in enumerate(groups) if group.target()]
    if not any(group.method == AUTO for group, _ in quantizing):
        return tuple(groups), None
    auto = _choose_method(checkpoint, preset, quantizing, machine.idle())
    return with_method(groups, auto.method), auto


def with_method(groups: Sequence[Group], method: str) -> tuple[Group, ...]:
    """The groups with this method in place of `auto`."""
    return tuple(
        group.model_copy(update={"method": method}) if group.method == AUTO and group.target() else group
        for group in groups
    )


def _settled(checkpoint: Checkpoint, preset: Preset, group: Group, members: list[ModuleSet]) -> Group:
    """The method stays `auto` only where calibration would gain something."""
    if not (scheme := group.target()):
        return group
    if scheme.has_free_group_size and scheme.group_size and not group.group_size:
        size = _group_size(checkpoint, preset, group, scheme, members)
        group = group.model_copy(update={"group_size": size})
        scheme = group.target() or scheme
    keeps_codes = not group.needs_calibration and all(
        transcodable_scale(checkpoint, own[0], scheme) for own in members
    )
    chosen: dict[str, Any] = {}
    if group.signed_scales is None and scheme.admits_signed_scales:
        is_computed = preset.runtimes and computes_signed_scales(preset.runtimes, scheme)
        chosen["signed_scales"] = bool(is_computed) and not keeps_codes
    if group.method == AUTO:
        is_reached = any(_is_calibrated(checkpoint, own) for own in members)
        if keeps_codes or scheme.bits >= LOSSLESS_BITS or not is_reached:
            chosen["method"] = UNCALIBRATED
    return group.model_copy(update=chosen) if chosen else group


def _is_calibrated(checkpoint: Checkpoint, module_set: ModuleSet) -> bool:
    first = module_set[0]
    is_tower = first.role == "vision" and takes_images(checkpoint)
    return runs_on_text(module_set) or is_tower or (first.kind == "embedding" and writes_text(checkpoint))


def _group_size(
    checkpoint: Checkpoint, preset: Preset, group: Group, scheme: Scheme, members: list[ModuleSet]
) -> int:
    """The stored size if the codes can be kept. Otherwise the usual one, or the next that divides."""
    usual = scheme.group_width
    if not group.scheme:
        stored = {own[0].scheme for own in members}
        if len(stored) == 1 and (kept := stored.pop()) and kept.format == scheme.format and kept.group_size:
            usual = kept.group_size
        elif scheme.bits > 2:
            weights = sum(own[0].weight_count * len(own) for own in checkpoint.module_sets)
            usual = max([usual, *(size for least, size in _LARGER_GROUPS.items() if weights >= least)])
    sizes = [usual, *(size for size in reversed(GROUP_SIZES) if size < usual)]
    widths = {own[0].shape[1] for own in members}
    # Under tensor parallelism each GPU gets a part of the width, which must hold whole groups too.
    for parts in (preset.serve.gpus if preset.serve else 1, 1):
        for size in sizes:
            if all(width % (size * parts) == 0 for width in widths) and (parts == 1 or size >= 32):
                return size
    return usual


def _choose_method(
    checkpoint: Checkpoint, preset: Preset, groups: list[tuple[Group, list[ModuleSet]]], machine: Machine
) -> Auto:
    if obstacle := calibration_obstacle(checkpoint):
        return Auto(UNCALIBRATED, f"The model {obstacle.reason}, so it cannot be calibrated.")
    if needs_own_code(checkpoint) and not machine.trusts_code:
        return Auto(UNCALIBRATED, "Calibration would run the model's own code, which is not trusted.")
    if not is_plain_text_model(checkpoint):
        return Auto(UNCALIBRATED, "The model may need more than text to run, so it is not calibrated.")

    def cost(method: str) -> CalibrationCost:
        demands = [
            Demand(own, needs.for_role(own[0].role), bool(group.applied_transform))
            for group, members in groups
            for needs in [METHODS[method if group.method == AUTO else group.rounding].needs]
            for own in members
        ]
        return CalibrationCost(checkpoint, preset.calibration, demands, machine)

    calibrates_anyway = preset.kv_cache or any(group.runs_the_model for group, _ in groups)
    most_s = MOST_CALIBRATION_S + (cost(UNCALIBRATED).elapsed_s() if calibrates_anyway else 0)
    reason = ""
    for method in BEST_FIRST:
        if Needs.GRADIENTS in METHODS[method].needs and not writes_text(checkpoint):
            continue
        calibration = cost(method)
        if not calibration.has_room() or calibration.peak().host_bytes > machine.free_bytes:
            needed_bytes, where, _ = calibration.shortage()
            reason = f"{method} would need {size_text(needed_bytes)} of memory on {where}."
        elif (elapsed_s := calibration.elapsed_s()) > most_s:
            limit = duration_text(MOST_CALIBRATION_S).removeprefix("about ")
            reason = f"{method} would take {duration_text(elapsed_s)}, and auto allows {limit}."
        else:
            return Auto(method, reason)
    return Auto(UNCALIBRATED, reason)
