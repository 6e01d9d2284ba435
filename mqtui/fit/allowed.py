"""The choices that each unit may take, and their sizes.

Both come from resolving trial presets, so the planner's tables stay the only ones.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint, module_sets_text
from mqtui.errors import InputError, Problem
from mqtui.fit.options import KEEP, Fallbacks, carrying_over, divides
from mqtui.fit.units import Unit
from mqtui.fit.writer import PresetWriter
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.model import Group

_HEADER_BYTES_BESIDE_NAME = 82
"""Roughly what a tensor adds to its file's header. Only the ranking uses it; budgets are checked exactly."""


class ChoiceSize(NamedTuple):
    size_bytes: int
    lossless: bool


AllowedChoices = dict[Unit, dict[Group, ChoiceSize]]
"""The choices that each unit may take."""


def allowed_choices(
    checkpoint: Checkpoint, units: list[Unit], scheme_lists: list[Fallbacks], writer: PresetWriter
) -> AllowedChoices:
    trials = _Trials(checkpoint, units, writer)
    trials.attempt({unit: unit.follows or KEEP for unit in units})
    free = [unit for unit in units if not unit.follows]
    # With decode_foreign, a kept module of another tool's becomes BF16, so offer its own scheme as well.
    foreign = {unit: first.scheme for unit in free if (first := unit.module_sets[0][0]).is_foreign}
    trials.attempt(
        {unit: choice for unit, stored in foreign.items() if stored and (choice := carrying_over(stored))}
    )
    for fallbacks in scheme_lists:
        waiting = free
        for scheme, choice in fallbacks.choices.items():
            suited = [
                unit
                for unit in waiting
                if all(divides(scheme, module_set[0]) for module_set in unit.module_sets)
            ]
            if not scheme.symmetric and len(fallbacks.choices) > 1:
                # Expert kernels are the last to get zero points, so experts take them only on request.
                suited = [unit for unit in suited if not unit.is_routed]
            wanted = {unit: choice for unit in suited if choice not in trials.allowed[unit]}
            trials.attempt(wanted, fallbacks.needs_evidence)
            waiting = [unit for unit in waiting if choice not in trials.allowed[unit]]
    if any(unit.is_routed for unit in free):
        # Whether experts may stay unquantized depends on the format around them.
        by_format: dict[str, dict[Unit, Group]] = defaultdict(dict)
        for scheme, choice in (pair for fallbacks in scheme_lists for pair in fallbacks.choices.items()):
            suited = [unit for unit in free if not unit.is_routed and choice in trials.allowed[unit]]
            by_format[scheme.format] |= dict.fromkeys(suited, choice)
        for wanted in by_format.values():
            trials.attempt(wanted)
    return trials.finish()


class _Trials:
    def __init__(self, checkpoint: Checkpoint, units: list[Unit], writer: PresetWriter) -> None:
        self._checkpoint, self._units, self._writer = checkpoint, units, writer
        self._unit_of = {name: unit for unit in units for name in _names(unit)}
        self._refused: dict[tuple[object, Group], Problem] = {}
        self.allowed: AllowedChoices = {unit: {} for unit in units}

    def attempt(self, wanted: dict[Unit, Group], needs_evidence: bool = False) -> None:
        """Try these choices with the other units kept. One refused unit rules out all that are like it."""
        while wanted:
            assignment = {unit: wanted.get(unit) or unit.follows or KEEP for unit in self._units}
            plan = resolve(self._checkpoint, self._writer.write(assignment))
            for problem in plan.problems:
                unit = self._unit_of.get(problem.module or "")
                is_unproven = problem.code == "runtime-unknown" and problem.severity == "warning"
                is_unproven &= needs_evidence or bool(unit and unit.is_embedding)
                if (
                    unit
                    and not unit.follows
                    and (problem.severity == "error" or (is_unproven and unit in wanted))
                ):
                    self._refused[unit.signature, assignment[unit]] = problem
            accepted = {
                unit: choice
                for unit, choice in wanted.items()
                if (unit.signature, choice) not in self._refused
            }
            if len(accepted) == len(wanted):
                for unit, size in self._sizes(plan).items():
                    # A tied head that is kept has no bytes of its own in the first trial, and may in others.
                    self.allowed[unit].setdefault(assignment[unit], size)
                return
            wanted = accepted

    def _sizes(self, plan: Plan) -> dict[Unit, ChoiceSize]:
        sizes: dict[Unit, ChoiceSize] = defaultdict(lambda: ChoiceSize(0, lossless=True))
        for entry in plan.entries:
            if unit := self._unit_of.get(entry.module.name):
                header_bytes = entry.tensor_count * (len(entry.module.name) + _HEADER_BYTES_BESIDE_NAME)
                sizes[unit] = ChoiceSize(
                    sizes[unit].size_bytes + entry.size_bytes + header_bytes,
                    sizes[unit].lossless and (entry.action != "quantize" or entry.transcoded),
                )
        return sizes

    def finish(self) -> AllowedChoices:
        allowed = {
            unit: {
                choice: size for choice, size in own.items() if (unit.signature, choice) not in self._refused
            }
            for unit, own in self.allowed.items()
        }
        stuck = [unit for unit, own in allowed.items() if not own]
        if not stuck and all(own.keys() == {KEEP} and not unit.follows for unit, own in allowed.items()):
            stuck = self._units
        if stuck:
            reasons = [problem.message for problem in self._refused.values()]
            raise InputError(
                f"No scheme suits {module_sets_text(own for unit in stuck for own in unit.module_sets)}. "
                f"{reasons[-1] if reasons else 'No group size divides their input width.'}",
                "Name other schemes.",
                code="no-candidate-suits",
                module=stuck[0].module_sets[0][0].name,
                options=("schemes",),
            )
        return allowed


def _names(unit: Unit) -> Iterator[str]:
    for module_set in unit.module_sets:
        yield from (module.name for module in module_set)
        if module_set[0].slice:  # a tensor of experts that is kept stays stacked
            yield module_set[0].slice.stacked.name
