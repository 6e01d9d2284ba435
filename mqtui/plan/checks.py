"""What is wrong with a plan, or worth knowing about it, whatever the runtime."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mqtui.checkpoint.checkpoint import Checkpoint, cohorts_text
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import DENSE_BY_DEFAULT
from mqtui.errors import Problem, Severity
from mqtui.formats.compressed_tensors import layout_fault
from mqtui.formats.tensors import UNREADABLE, Spec
from mqtui.plan.entries import Entry
from mqtui.plan.selection import group_title
from mqtui.preset.model import Preset
from mqtui.text import counted, size_text

GROUP_SIZES = (16, 32, 64, 128, 256)
Remark = tuple[Severity, str]
"""A message in which `{modules}` stands for every module that it applies to."""


def check_entries(checkpoint: Checkpoint, preset: Preset, entries: Sequence[Entry]) -> Iterator[Problem]:
    concerned: dict[Remark, list[Entry]] = defaultdict(list)
    for entry in entries:
        for remark in _about_quantizing(entry) if entry.action == "quantize" else _about_the_rest(entry):
            concerned[remark].append(entry)
        if fault := storage_fault(entry.module):
            concerned[
                "error", f"The source is faulty in {{modules}}: {fault}. Use another copy of it."
            ].append(entry)
    for (severity, message), own in concerned.items():
        modules = cohorts_text(entry.modules for entry in own)
        yield Problem(severity, message.replace("{modules}", modules, 1), module=own[0].module.name)
    for index in range(len(preset.groups)):
        own = [entry for entry in entries if entry.choice.group == index and entry.action == "quantize"]
        yield from _check_widths(own, group_title(preset, index))
    yield from _check_totals(checkpoint, entries)


def storage_fault(module: Module) -> str | None:
    """Why a module's tensors cannot be decoded as its stored scheme."""
    if module.layout == UNREADABLE and len(module.shape) > 1:
        return f"{module.main_tensor.dtype} weights in a layout that mqtui does not know"
    if not module.scheme or module.is_foreign:
        return None
    specs = {parameter: Spec(tensor.dtype, tensor.shape) for parameter, tensor in module.tensors.items()}
    fault = layout_fault(specs, module.stored)
    return fault and f"as {module.scheme.label}, {fault}"


def _about_quantizing(entry: Entry) -> Iterator[Remark]:
    module = entry.module
    if module.kind == "conv1d":
        advice = "loaders do not take quantized Conv1D. Exclude them, or choose a model with linear layers"
        yield "error", f"{{modules}} are Conv1D layers, stored [in, out], and {advice}."
    if module.kind in DENSE_BY_DEFAULT:
        why = DENSE_BY_DEFAULT[module.kind]
        yield "warning", f"{{modules}} are quantized by name, though roles leave out {why}."
    if module.tied:
        cost = size_text(entry.size_bytes)
        yield (
            "warning",
            f"{{modules}} is tied to the embedding. It is untied, and its own weight adds {cost}.",
        )
    if entry.group and entry.group.rounding == "imatrix" != entry.rounding:
        why = "n_candidates = 1" if entry.group.n_candidates == 1 else entry.format.upper()
        yield "warning", f"imatrix has no effect on {{modules}}: {why} leaves no scale to choose."
    if entry.transcoded:
        severity: Severity = "note" if module.is_foreign else "warning"
        yield (
            severity,
            "{modules} are already quantized in this format; their codes are carried over without loss.",
        )
    elif module.scheme:
        advice = "The errors add up: start from the unquantized model if there is one"
        yield "warning", f"{{modules}} are already quantized, and are decoded and requantized. {advice}."
    if module.place.mtp or module.role == "vision":
        if entry.measured_scale:
            advice = "calibration runs only the language model. Exclude them or give them a dynamic scheme"
            yield "error", f"{{modules}} need a measured activation scale, but {advice}."
        elif entry.is_calibrated:
            yield "warning", "{modules} are not run by calibration, so they use the mse method."


def _about_the_rest(entry: Entry) -> Iterator[Remark]:
    module = entry.module
    if module.is_bank and entry.group and entry.group.target():
        advice = "Their shapes and the model_type do not tell gate from up. Exclude them"
        yield "error", f"{{modules}} are expert banks of an ambiguous layout. {advice}."
    elif (
        entry.action == "decode" and module.is_foreign and not (entry.group and entry.group.format == "bf16")
    ):
        yield (
            "note",
            "{modules} are in another tool's format and not quantized by any group: decoded to BF16.",
        )
    elif module.kind == "unknown" and not entry.scheme:
        yield "note", "{modules} have no known role and stay unquantized."


def _check_widths(entries: list[Entry], title: str) -> Iterator[Problem]:
    """All the modules of one group whose input width the scheme does not divide, and what would."""
    if not entries or not (scheme := entries[0].scheme):
        return
    step, word = scheme.group_width, scheme.word_width
    offenders = [entry for entry in entries if not scheme.divides(entry.module.shape[1])]
    if not offenders:
        return
    widths = {entry.module.shape[1] for entry in entries}
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if scheme.group_size and fitting and not scheme.scale_type:
        advice = f"Set group_size to {' or '.join(map(str, fitting))}"
    else:
        advice = "Give them another scheme, such as FP8_DYNAMIC or W8A8, or exclude them"
    bad = sorted({entry.module.shape[1] for entry in offenders})
    unit = (
        f"the group size {step}"
        if any(width % step for width in bad)
        else f"the {word} codes of a packed word"
    )
    count = counted(sum(len(entry.modules) for entry in offenders), "module")
    message = (
        f"In {title}, {unit} does not divide the input width ({', '.join(map(str, bad))}) of {count}: "
        f"{cohorts_text(entry.modules for entry in offenders)}. {advice}."
    )
    yield Problem("error", message, module=offenders[0].module.name)


def _check_totals(checkpoint: Checkpoint, entries: Sequence[Entry]) -> Iterator[Problem]:
    before, after = sum(entry.source_bytes for entry in entries), sum(entry.size_bytes for entry in entries)
    if after > before and any(entry.action == "quantize" for entry in entries):
        sizes = f"{size_text(after)} against {size_text(before)}"
        yield Problem("warning", f"The output is larger than its source: {sizes}.")
    sparsity = checkpoint.declared.raw.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        yield Problem(
            "error", "The source is stored sparse, which mqtui does not read. Use its dense release."
        )
