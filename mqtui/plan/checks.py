"""What is wrong with a plan, or worth knowing about it, whatever the runtime."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from mqtui.checkpoint.adapter import ADAPTER_WEIGHTS
from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG
from mqtui.checkpoint.checkpoint import Checkpoint, module_sets_text
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import DENSE_BY_DEFAULT, text_config
from mqtui.checkpoint.strays import modifiers
from mqtui.checkpoint.tasks import takes_images
from mqtui.errors import Problem, Severity
from mqtui.formats.schemes import GROUP_SIZES, Scheme
from mqtui.plan.duration import runs_on_text
from mqtui.plan.entries import ModulePlan, repacking_obstacle
from mqtui.plan.runnable import calibration_obstacle, writes_text
from mqtui.plan.selection import group_title
from mqtui.plan.source_checks import check_source
from mqtui.preset.methods import METHODS, Needs
from mqtui.preset.model import Calibration, Group, Preset
from mqtui.runtimes.serving.architecture import size_in
from mqtui.text import counted, one_line, size_text

_NOTABLE_SHARE = 0.2  # matrices without a role get a warning if they exceed this share of the source


def check_entries(checkpoint: Checkpoint, preset: Preset, entries: Sequence[ModulePlan]) -> Iterator[Problem]:
    """Report each remark once. `{modules}` in it becomes all that it concerns, and `{size}` their size."""
    concerned: dict[Problem, list[ModulePlan]] = defaultdict(list)
    for entry in entries:
        for remark in _remarks(entry):
            concerned[remark].append(entry)
        for remark in _about_the_rest(entry, preset) if entry.action != "quantize" else ():
            concerned[remark].append(entry)
        for remark in _about_calibrating(entry, checkpoint, preset) if entry.needs_calibration else ():
            concerned[remark].append(entry)
    source_bytes = sum(entry.source_bytes for entry in entries)
    total_bytes = sum(entry.size_bytes for entry in entries)
    embeddings = [entry for entry in entries if entry.module.kind == "embedding"]
    saved_bytes = sum(entry.source_bytes - entry.size_bytes for entry in embeddings)
    for remark, own in concerned.items():
        size_bytes = sum(entry.size_bytes for entry in own)
        if remark.code == "head-untied" and size_bytes < saved_bytes:  # the two copies are smaller than one
            continue
        cause = remark.cause.replace("{size}", size_text(size_bytes), 1)
        cause = cause.replace("{modules}", module_sets_text(entry.modules for entry in own), 1)
        is_notable = remark.code == "no-role" and size_bytes > _NOTABLE_SHARE * source_bytes
        severity = "warning" if is_notable else remark.severity
        yield replace(remark, severity=severity, cause=cause, module=own[0].module.name)
    by_group: dict[int, list[ModulePlan]] = defaultdict(list)
    for entry in entries:
        if entry.action == "quantize" and entry.choice.group is not None:
            by_group[entry.choice.group].append(entry)
    for index in sorted(by_group):
        yield from _check_widths(by_group[index], group_title(preset, index))
    if by_group and total_bytes > source_bytes:
        sizes = f"{size_text(total_bytes)} against {size_text(source_bytes)}"
        yield Problem("warning", f"The output is larger than its source: {sizes}.", code="output-larger")
    yield from check_source(checkpoint, entries)


def check_unused(checkpoint: Checkpoint, preset: Preset, is_calibrated: bool) -> Iterator[Problem]:
    """Report settings, and parts of the source, that would have no effect."""
    if not is_calibrated and preset.calibration != Calibration():
        # `fit` leaves the size of the text that it measured on.
        yield Problem(
            "note" if preset.calibration.is_sampled else "warning",
            "The calibration settings are not used, since no module is calibrated.",
            'To use them, give a group a method such as "gptq".',
            code="calibration-unused",
            where="calibration",
        )
    for index, group in enumerate(preset.groups):
        is_set = group.n_candidates != Group.model_fields["n_candidates"].default
        if is_set and not METHODS[group.rounding].searches_scales:
            title, remedy = group_title(preset, index), 'Use method = "mse".'
            cause = f"n_candidates is not used in {title}: {group.rounding} makes no search."
            yield Problem("warning", cause, remedy, code="setting-unused", where="n_candidates")
    files = checkpoint.source.files.keys()
    has_adapter = ADAPTER_CONFIG in files and files & {ADAPTER_WEIGHTS, "adapter_model.bin"}
    if has_adapter and not (checkpoint.adapter or preset.adapter or preset.ignore_adapter):
        yield Problem(
            "error",
            f"{checkpoint.name} holds an adapter beside its own weights, which may or may not include it.",
            "To merge it, give that same source as the preset's adapter. If it is merged already, "
            "or is not wanted, set ignore_adapter = true.",
            code="adapter-beside-model",
            where="adapter",
        )


def check_calibration(
    checkpoint: Checkpoint, entries: Sequence[ModulePlan], cached_attention: Mapping[str, Module]
) -> Iterator[Problem]:
    """Report what would keep a plan that needs calibration from getting it."""

    def refusal(reason: str, remedy: str, code: str = "cannot-calibrate") -> Problem:
        cause = f"{checkpoint.name} {reason}, so it cannot be calibrated."
        return Problem("error", cause, remedy, code=code, where=checkpoint.name)

    if obstacle := calibration_obstacle(checkpoint):
        ways = ['method = "auto"'] * any(entry.is_calibrated for entry in entries)
        ways += ["no transform"] * any(entry.transform for entry in entries)
        ways += ["a scheme such as FP8_DYNAMIC or NVFP4A16"] * any(own.measured_scale for own in entries)
        ways += ["no kv_cache"] * bool(cached_attention)
        remedy = f"{obstacle.remedy} To do without calibration, use {' and '.join(ways)}.".lstrip()
        yield refusal(obstacle.reason, remedy, obstacle.code)
        return
    if not writes_text(checkpoint) and any(
        Needs.GRADIENTS in entry.needs for entry in entries if runs_on_text(entry.modules)
    ):
        yield refusal("predicts no tokens, whose gradient the method needs", 'Use method = "auto" or "gptq".')
    shared = size_in(text_config(checkpoint.config), "num_kv_shared_layers") or 0
    if shared and any(
        (own.layer or 0) >= checkpoint.layer_count - shared for own in cached_attention.values()
    ):
        reason = "has layers that read other layers' keys and values, where kv_cache needs a scale"
        yield refusal(reason, "Remove kv_cache.")


@lru_cache(maxsize=4096)  # an edit leaves most entries as they were
def _remarks(entry: ModulePlan) -> list[Problem]:
    remarks = [*_about_quantizing(entry)] if entry.action == "quantize" else []
    if entry.carried_dtype and entry.group and (asked := entry.group.target()):
        remarks += _about_the_width(entry, asked)
    if not entry.is_left_out and (fault := entry.module.storage_fault):
        cause = f"mqtui cannot read {{modules}} of the source: {fault}."
        remedy = "Use another copy of it, or the unquantized release."
        remarks.append(Problem("error", cause, remedy, code="module-unreadable"))
    return remarks


def _about_the_width(entry: ModulePlan, asked: Scheme) -> Iterator[Problem]:
    if asked.definition.block_bytes and not asked.divides(width := entry.module.shape[1]):
        cause = f"{asked.label} does not divide the width {width}, so {entry.label} is used for {{modules}}."
        yield Problem("note", cause, code="type-fell-back")


def _about_quantizing(entry: ModulePlan) -> Iterator[Problem]:
    module = entry.module
    if module.kind == "conv1d":
        cause = "{modules} are Conv1D layers, stored [in, out], and loaders do not take quantized Conv1D."
        yield Problem("error", cause, "Exclude them, or choose a model with linear layers.", code="conv1d")
    by_role = module.kind == "embedding" and entry.group and {"embedding", "lm_head"} & {*entry.group.select}
    if module.kind in DENSE_BY_DEFAULT and not by_role:
        cause = f"{{modules}} are quantized by name, though roles leave out {DENSE_BY_DEFAULT[module.kind]}."
        yield Problem("warning", cause, code="quantized-by-name")
    if not module.tied and (strays := modifiers(module)):
        cause = f"{{modules}} hold {one_line(strays[0])} beside their weight, so are not plain linear layers."
        yield Problem("error", cause, "Exclude them.", code="not-linear")
    if module.tied:
        cause = "{modules} is tied to the embedding. It is untied, and its own weight adds {size}."
        yield Problem("warning", cause, code="head-untied")
    if entry.group and METHODS[entry.group.rounding].needs and not entry.needs:
        why = "n_candidates = 1" if entry.group.n_candidates == 1 else entry.format.upper()
        cause = f"{entry.group.rounding} has no effect on {{modules}}: {why} leaves no scale to choose."
        yield Problem("warning", cause, code="method-has-no-effect")
    if entry.transcoded:
        severity: Severity = "note" if module.is_foreign else "warning"
        cause = "{modules} are already quantized in this format; their codes are carried over without loss."
        yield Problem(severity, cause, code="transcoded")
    elif module.scheme:
        cause = "{modules} are already quantized, and are decoded and requantized. The errors add up."
        yield Problem(
            "warning", cause, "Start from the unquantized model if there is one.", code="requantized"
        )
    if module.kind == "embedding" and entry.measured_scale:
        cause = "{modules} would need an activation scale, but an embedding's input is token ids."
        yield Problem(
            "error", cause, "Give it a weight-only scheme, such as W8A16.", code="scale-not-measured"
        )


def _about_calibrating(entry: ModulePlan, checkpoint: Checkpoint, preset: Preset) -> Iterator[Problem]:
    module = entry.module
    if module.place.mtp or (module.role == "vision" and not takes_images(checkpoint)):
        if entry.measured_scale:
            cause = (
                "{modules} need a measured activation scale, but calibration runs only the language model."
            )
            yield Problem(
                "error", cause, "Exclude them or give them a dynamic scheme.", code="scale-not-measured"
            )
        else:
            cause = "{modules} are not run by calibration, so they use the mse method."
            yield Problem("note", cause, code="not-calibrated")
    elif module.role == "vision" and not preset.calibration.names_data:
        if entry.measured_scale:
            cause = "{modules} need a measured activation scale, which takes real images."
            remedy = "Calibrate on chats with images, exclude them or give them a dynamic scheme."
            yield Problem("error", cause, remedy, code="scale-not-measured")
        else:
            cause = "The vision tower is calibrated on pictures that mqtui draws."
            remedy = 'Chats with real images do better: [calibration] data = "chats.jsonl".'
            yield Problem("note", cause, remedy, code="tower-on-drawn-pictures", where="calibration.data")


def _about_the_rest(entry: ModulePlan, preset: Preset) -> Iterator[Problem]:
    module = entry.module
    if entry.is_left_out:
        return
    if entry.carried_dtype and entry.action == "decode" and module.scheme:
        if not (entry.group and entry.group.format == "bf16"):
            cause = f"{{modules}} are in a format that {preset.container} lacks: decoded to BF16, {{size}}."
            yield Problem("warning", cause, "To quantize them again, select them in a group.", code="decoded")
    elif module.is_stacked and entry.group and entry.group.target():
        cause = (
            "{modules} are stacked experts of an ambiguous layout. "
            "Their shapes and the model_type do not tell gate from up."
        )
        yield Problem("error", cause, "Exclude them.", code="bank-ambiguous")
    elif entry.repacked:
        cause = "{modules} keep their scheme and their values, and are repacked as compressed-tensors."
        yield Problem("note", cause, 'To decode them, give them format = "bf16".', code="repacked")
    elif (
        entry.action == "decode" and module.is_foreign and not (entry.group and entry.group.format == "bf16")
    ):
        cause = (
            "{modules} are in another tool's format and not quantized by any group: decoded to BF16, {size}."
        )
        obstacle = repacking_obstacle(module, preset)
        if not preset.decode_foreign:
            remedy = f"They cannot be kept: {obstacle}."
            yield Problem("warning", cause, remedy, code="decoded")
        else:
            remedy = "" if obstacle else "With decode_foreign = false, a preset keeps them as they are."
            yield Problem("note", cause, remedy, code="decoded")
    elif entry.action == "decode" and not entry.group:
        cause = "{modules} are FP32, and are written in BF16: {size}."
        yield Problem("note", cause, "To keep them as they are, exclude them.", code="fp32-narrowed")
    elif module.kind == "unknown" and not entry.scheme:
        cause = "{modules} have no known role and stay unquantized: {size}."
        yield Problem("note", cause, "Select by name those that are linear layers.", code="no-role")
    elif module.holds_unknown_experts:
        cause = (
            "{modules} hold experts stacked in a way that mqtui cannot split, and stay unquantized: {size}."
        )
        yield Problem("note", cause, "Use a release with a tensor for each expert.", code="no-role")


def _check_widths(entries: list[ModulePlan], title: str) -> Iterator[Problem]:
    """Report a group's modules whose input width its scheme does not divide, with group sizes that work."""
    scheme = entries[0].scheme
    assert scheme
    offenders = [own for own in entries if own.scheme and not own.scheme.divides(own.module.shape[1])]
    if not offenders:
        return
    widths = {entry.module.shape[1] for entry in entries}
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if scheme.group_size and fitting and not scheme.scale_type:
        remedy = f"Set group_size to {' or '.join(map(str, fitting))}."
    else:
        remedy = "Give them another scheme, such as FP8_DYNAMIC or W8A8, or exclude them."
    bad = sorted({entry.module.shape[1] for entry in offenders})
    unit = (
        f"the group size {scheme.group_width}"
        if any(width % scheme.group_width for width in bad)
        else f"the {scheme.word_width} codes of a packed word"
    )
    count = counted(sum(len(entry.modules) for entry in offenders), "module")
    cause = (
        f"In {title}, {unit} does not divide the input width ({', '.join(map(str, bad))}) of {count}: "
        f"{module_sets_text(entry.modules for entry in offenders)}."
    )
    yield Problem(
        "error", cause, remedy, code="width-not-divided", module=offenders[0].module.name, where=title
    )
