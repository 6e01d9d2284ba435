"""The job that compares candidates with their original."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from mqtui.checkpoint.addresses import PLUS
from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.gguf.files import model_name
from mqtui.checkpoint.side_files import require_cached
from mqtui.comparison.options import CompareOptions
from mqtui.comparison.report import card_section, check_report_path, write_report
from mqtui.comparison.result import Candidate, Comparison
from mqtui.comparison.wording import error_text
from mqtui.errors import (
    InputError,
    JobError,
    MqtuiError,
    Problem,
    errors_in,
    from_os_error,
    require_no_errors,
)
from mqtui.events import Emit
from mqtui.jobs import library
from mqtui.jobs.database import DatabaseError
from mqtui.jobs.request import Request
from mqtui.plan.destination import check_spelling
from mqtui.text import names_text
from mqtui.verification.checks import verify
from mqtui.verification.original import is_made_from, mismatch, recorded_original


class CompareRequest(Request[Comparison], CompareOptions, frozen=True):
    resumable: ClassVar[bool] = True
    keeps_result: ClassVar[bool] = True

    kind: Literal["compare"] = "compare"
    candidates: tuple[str, ...]
    against: str | None = None
    """The original; by default the one that the candidates' manifests name."""
    reports: tuple[Path, ...] = ()

    @property
    def title(self) -> str:
        return f"Comparison of {', '.join(Path(candidate).name for candidate in self.candidates)}"

    @property
    def places(self) -> tuple[str, ...]:
        return (self.against,) if self.against else ()

    def summary(self, result: Comparison) -> str:
        best = result.ranked[0]
        return f"{best.quality} · {result.measure.error} {error_text(best.error)} at best"

    @cached_property
    def _candidates(self) -> list[Checkpoint]:
        opened = map(open_checkpoint, self.candidates)
        return list({_address(checkpoint): checkpoint for checkpoint in opened}.values())

    @cached_property
    def _original(self) -> Checkpoint:
        return open_checkpoint(self.against) if self.against else _common_source(self._candidates)

    def _check(self) -> Iterator[Problem]:
        if not self.candidates:
            raise InputError(
                "No candidate is named.", "Name one or more.", code="no-source", options=("candidates",)
            )
        yield from self.option_problems()
        for path in self.reports:
            yield from check_report_path(path)
        for checkpoint in (*self._candidates, self._original):
            yield from check_spelling(checkpoint.name)
            yield from running_faults(checkpoint)
        yield from self._mismatches

    @cached_property
    def _mismatches(self) -> list[Problem]:
        """Whoever names the original may mean another model."""
        found = (mismatch(candidate, self._original) for candidate in self._candidates if self.against)
        return [replace(problem, remedy="", options=()) for problem in found if problem]

    def _perform(self, emit: Emit) -> Comparison:
        from mqtui.engine.evaluation.compare import compare

        original = self._original
        (name,), names = _short_names([original]), _short_names(self._candidates)
        # Outputs are named after their model by default, and only the rest tells them apart.
        rests = [candidate.removeprefix(f"{name}-") or candidate for candidate in names]
        candidates = dict(zip(rests if len({*rests}) == len(names) else names, self._candidates, strict=True))
        comparison = compare((name, original), candidates, self, emit)
        problems = [*(problem.json() for problem in self._mismatches), *comparison.problems]
        found = [self._with_library(comparison, own, candidates[own.name]) for own in comparison.candidates]
        comparison = comparison.model_copy(update={"problems": problems, "candidates": found})
        for path in self.reports:
            try:
                write_report(comparison, path)
            except OSError as error:
                failure: MqtuiError = from_os_error(error)
                raise type(failure).of(failure.problems, comparison.model_dump()) from None
        comparison = comparison.model_copy(update={"reports": list(map(str, self.reports))})
        if failures := list(self._above_max_kl(comparison)):
            raise JobError.of(failures, comparison.model_dump())
        return comparison

    def _with_library(
        self, comparison: Comparison, candidate: Candidate, checkpoint: Checkpoint
    ) -> Candidate:
        """The library knows the candidate's preset, and keeps its figures for when it is published."""
        if not (entry := library.read_entry(Path(candidate.source))):
            return candidate
        if is_made_from(checkpoint, self._original):
            entry.comparison = card_section(comparison, candidate)
            with suppress(DatabaseError):
                library.save_entries(entry)
        return candidate.model_copy(update={"preset": entry.recipe.label})

    def _above_max_kl(self, comparison: Comparison) -> Iterator[Problem]:
        for own in comparison.candidates:
            if self.max_kl is not None and not own.error <= self.max_kl:
                cause = (
                    f"{own.name} has a KL of {error_text(own.error)}, above the maximum of {self.max_kl:g}."
                )
                remedy = own.next_step or "Quantize it again with more bits."
                yield Problem("error", cause, remedy, code="kl-too-high", where=own.source)


def _address(checkpoint: Checkpoint) -> str:
    revision = checkpoint.source.revision
    return f"{checkpoint.name}@{revision[:8]}" if revision else checkpoint.name


def _short_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """The least of the end of each address that tells it from the others."""

    def endings(checkpoint: Checkpoint) -> list[str]:
        paths = [name.split("/") for name in checkpoint.name.split(PLUS, bool(checkpoint.adapter))]
        paths[-1][-1] = model_name(paths[-1][-1])
        counts = range(1, max(map(len, paths)) + 1)
        shortened = (PLUS.join("/".join(parts[-count:]) for parts in paths) for count in counts)
        return [*shortened, _address(checkpoint)]

    names = []
    for checkpoint in checkpoints:
        taken = {ending for other in checkpoints if other is not checkpoint for ending in endings(other)}
        names.append(
            next((ending for ending in endings(checkpoint) if ending not in taken), _address(checkpoint))
        )
    return names


def _common_source(candidates: Sequence[Checkpoint]) -> Checkpoint:
    """Candidates that name none, as other tools' do not, are taken to have the others'."""
    found: dict[str, Checkpoint] = {}
    for candidate in candidates:
        original = recorded_original(candidate)
        if isinstance(original, Problem):
            raise InputError.of([replace(original, severity="error")])
        if original:
            found[_address(original)] = original
    if len(found) == 1:
        (original,) = found.values()
        mismatches = filter(None, (mismatch(candidate, original) for candidate in candidates))
        require_no_errors(replace(problem, severity="error") for problem in mismatches)
        return original
    cause = f"The candidates were made from different models: {names_text(found)}."
    raise InputError(
        cause if found else "No candidate names an original that can be found.",
        "Name the model to compare them with: the original, or else its largest quantization.",
        code="no-original",
        options=("against",),
    )


def loading_faults(checkpoint: Checkpoint) -> Iterator[Problem]:
    """mqtui's own loader would get past some of these, and score what no runtime runs."""
    if faults := errors_in(verify(checkpoint, values=False).problems):
        cause, remedy = f"{checkpoint.name} is faulty.", "Repair it, or choose another checkpoint."
        yield Problem("error", cause, remedy, code="checkpoint-faulty", where=checkpoint.name)
        yield from faults


def running_faults(checkpoint: Checkpoint) -> Iterator[Problem]:
    require_cached(checkpoint.source, checkpoint.shards)
    yield from loading_faults(checkpoint)
    if transforms := checkpoint.declared.online_transforms:
        cause = f"{checkpoint.name} needs {names_text(transforms)} at run time, which mqtui cannot apply."
        yield Problem("error", cause, "Leave it out.", code="online-transform", where=checkpoint.name)
