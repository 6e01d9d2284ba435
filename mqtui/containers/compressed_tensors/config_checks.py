"""Check a stored checkpoint's `quantization_config` against its tensors."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet, module_sets_text
from mqtui.checkpoint.files import CONFIG
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.errors import Problem
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.text import excerpt, names_text, one_line


def check_config(checkpoint: Checkpoint) -> Iterator[Problem]:
    inventory = Inventory.stored(checkpoint)
    yield from _check_declaration(inventory)
    yield from _check_modules(inventory)
    yield from _check_cache_scales(checkpoint)
    yield from _check_status(checkpoint)


def _check_declaration(inventory: Inventory) -> Iterator[Problem]:
    unmatched = defaultdict(list)
    for hit in inventory.matching.unmatched:
        unmatched[hit.group.name].append(hit.target)
    for group, targets in unmatched.items():
        cause = f"In {one_line(group)}, no module matches {names_text(targets, 5)}."
        yield Problem("error", cause, "Correct the target.", code="target-unmatched", where=CONFIG)
    if transforms := inventory.matching.declared.online_transforms:
        cause = f"The transforms {names_text(transforms)} act at run time, and are not checked."
        yield Problem("warning", cause, code="online-transform", where=CONFIG)


def _check_modules(inventory: Inventory) -> Iterator[Problem]:
    faults: dict[str, list[ModuleSet]] = defaultdict(list)
    disputed = []
    for weights in inventory.weights:
        if fault := _fault(inventory, weights):
            faults[fault].append(weights.modules)
        if inventory.matching.dissent(weights.name):
            disputed.append(weights.modules)
    for fault, module_sets in faults.items():
        cause = one_line(f"{module_sets_text(module_sets)}: {fault}.")
        yield Problem(
            "error", cause, "Quantize it again.", code="module-misdeclared", module=module_sets[0][0].name
        )
    if disputed:
        first = disputed[0][0].name
        why = inventory.matching.explain(first)
        cause = f"Runtimes disagree on {module_sets_text(disputed)}. For {first}: {why}."
        yield Problem("warning", one_line(cause), code="targets-overlap", module=first)
    if unknown := [weights.modules for weights in inventory.weights if weights.module.kind == "unknown"]:
        cause = f"{module_sets_text(unknown)} have no known role; no role selects them."
        yield Problem("note", cause, code="no-role", module=unknown[0][0].name)


def _fault(inventory: Inventory, weights: WeightSet) -> str | None:
    matching, module = inventory.matching, weights.module
    if not matching.declared.is_compressed:
        return module.storage_fault
    if weights.scheme and module.name in matching.not_converted:
        return f"stored as {module.label}, but {matching.explain(module.name)}"
    if not matching.declared.is_foreign and inventory.misread(weights):
        hit = matching.winner(module.name)
        if hit and hit.group.scheme:
            stored = "dense" if module.main_tensor.dtype in FLOAT_DTYPES else "as"
            return (
                f"declared {hit.group.scheme.label} by {hit.group.name}, but stored {stored} {module.label}"
            )
        return f"stored quantized as {module.label}, but declared dense ({matching.explain(module.name)})"
    if not weights.scheme and "weight_scale" in module.tensors and module.main_tensor.dtype in FLOAT_DTYPES:
        return "stored dense, but with a weight_scale"
    return module.storage_fault


def _check_cache_scales(checkpoint: Checkpoint) -> Iterator[Problem]:
    declared = checkpoint.declared
    measured = declared.kv_cache and not declared.kv_cache.dynamic and not declared.is_foreign
    if measured and not any(name.endswith(".k_scale") for name in checkpoint.tensors):
        cause = "kv_cache_scheme is declared, but no k_scale is stored."
        yield Problem("error", cause, "Remove it or calibrate.", code="cache-scales-missing", where=CONFIG)


def _check_status(checkpoint: Checkpoint) -> Iterator[Problem]:
    """transformers goes by `quantization_status`: without "compressed", it expects float weights."""
    declared = checkpoint.declared
    packed = [module_set for module_set in checkpoint.module_sets if module_set[0].scheme]
    if declared.is_foreign or not declared.groups or not packed:
        return
    status = declared.raw.get("quantization_status")
    stored = f"{module_sets_text(packed)} are stored compressed"
    problem = partial(Problem, code="status-contradicts-tensors", where=CONFIG)
    if status is None:
        yield problem("warning", f"quantization_status is missing, but {stored}.", 'Set it to "compressed".')
    elif status != "compressed":
        cause = f"quantization_status is {excerpt(status)}, but {stored}."
        yield problem("error", cause, 'Set it to "compressed".')
    elif not declared.is_compressed:
        cause = f"The format is {excerpt(declared.raw['format'])}, but {stored}."
        yield problem("error", cause, f"Set it to {packed[0][0].layout!r}.")
