"""Hold a stored checkpoint's config against its tensors, without loading it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mqtui.checkpoint.checkpoint import Checkpoint, Cohort, cohorts_text
from mqtui.errors import Problem, errors_in, worst_first
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.plan.checks import storage_fault
from mqtui.runtimes.subject import Item, Subject
from mqtui.runtimes.verdicts import Verdict, judge
from mqtui.text import names_text


@dataclass(frozen=True)
class Verification:
    problems: tuple[Problem, ...]
    verdicts: dict[str, Verdict]
    values_checked: bool
    """Whether the scales were read, and not only the headers."""

    @property
    def ok(self) -> bool:
        return not errors_in(self.problems)


def verify(checkpoint: Checkpoint, *, values: bool | None = None, checksums: bool = True) -> Verification:
    """Find a checkpoint's faults. Values are read for a local one, and for one on the Hub if `values`.

    They are its scales and, unless `checksums` is off, every byte of the shards in an mqtui manifest.
    """
    subject = Subject.stored(checkpoint)
    problems = [*checkpoint.file_problems, *checkpoint.declared.problems, *_check_declaration(subject)]
    problems += _check_modules(subject)
    problems += _check_cache_scales(checkpoint)
    if values is None:
        values = checkpoint.source.revision is None
    if values:
        from mqtui.verification.value_checks import check_checksums, check_scales

        problems += check_scales(checkpoint)
        problems += check_checksums(checkpoint) if checksums else ()
    return Verification(worst_first(problems), judge(subject), values)


def _check_declaration(subject: Subject) -> Iterator[Problem]:
    unmatched = defaultdict(list)
    for hit in subject.matching.unmatched:
        unmatched[hit.group.name].append(hit.target)
    for group, targets in unmatched.items():
        yield Problem("error", f"In {group}, no module matches {names_text(targets, 5)}. Correct the target.")


def _check_modules(subject: Subject) -> Iterator[Problem]:
    faults: dict[str, list[Cohort]] = defaultdict(list)
    disputed = []
    for item in subject.items:
        if fault := _fault(subject, item):
            faults[fault].append(item.modules)
        if subject.matching.dissenters(item.name):
            disputed.append(item.modules)
    for fault, cohorts in faults.items():
        yield Problem(
            "error", f"{cohorts_text(cohorts)}: {fault}. Quantize it again.", module=cohorts[0][0].name
        )
    if disputed:
        first = disputed[0][0].name
        message = (
            f"Runtimes disagree on {cohorts_text(disputed)}. For {first}: {subject.matching.explain(first)}."
        )
        yield Problem("warning", message, module=first)
    if unknown := [item.modules for item in subject.items if item.module.kind == "unknown"]:
        yield Problem(
            "note",
            f"{cohorts_text(unknown)} have no known role; no role selects them.",
            module=unknown[0][0].name,
        )


def _fault(subject: Subject, item: Item) -> str | None:
    matching, module = subject.matching, item.module
    if not matching.declared.is_compressed:
        return None
    if item.scheme and module.name in matching.not_converted:
        return f"stored as {module.label}, but {matching.explain(module.name)}"
    if not matching.declared.is_foreign and subject.misread(item, "transformers"):
        hit = matching.winner(module.name)
        if hit and hit.group.scheme:
            stored = "dense" if module.main_tensor.dtype in FLOAT_DTYPES else "as"
            return (
                f"declared {hit.group.scheme.label} by {hit.group.name}, but stored {stored} {module.label}"
            )
        return f"stored quantized as {module.label}, but declared dense ({matching.explain(module.name)})"
    if not item.scheme and "weight_scale" in module.tensors and module.main_tensor.dtype in FLOAT_DTYPES:
        return "stored dense, but with a weight_scale"
    return storage_fault(module)


def _check_cache_scales(checkpoint: Checkpoint) -> Iterator[Problem]:
    declared = checkpoint.declared
    measured = declared.kv_cache and not declared.kv_cache.dynamic and not declared.is_foreign
    if measured and not any(name.endswith(".k_scale") for name in checkpoint.tensors):
        yield Problem(
            "error", "kv_cache_scheme is declared, but no k_scale is stored. Remove it or calibrate."
        )
