"""Figures measured for each module: a job's errors, and a fit's sensitivities."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.errors import InputError
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions
from mqtui.fit.prediction import sensitivities
from mqtui.jobs.measure import MeasureRequest
from mqtui.jobs.recipe import Recipe
from mqtui.plan.plan import Plan
from mqtui.verification.manifest import read_manifest

ERROR, SENSITIVITY = "error", "sensitivity"


@dataclass(frozen=True, eq=False)
class ModuleMetric:
    values: Mapping[str, float]
    """A fraction, by module name."""
    is_share: bool
    """Shares of a whole add up, and are equal within a module set. Anything else is averaged."""

    def of(self, module_sets: Iterable[ModuleSet]) -> float | None:
        if self.is_share:
            totals = (self.values.get(module_set[0].name, 0) * len(module_set) for module_set in module_sets)
            return sum(totals) or None
        modules = chain.from_iterable(module_sets)
        known = [value for module in modules if (value := self.values.get(module.name))]
        return sum(known) / len(known) if known else None


def percent(fraction: float) -> str:
    decimals = 0 if fraction >= 0.1 else 1 if fraction >= 0.01 else 2
    return f"{fraction:.{decimals}%}"


def sensitivity(checkpoint: Checkpoint, measurement: Measurement) -> ModuleMetric:
    costs = ModuleMetric(sensitivities(checkpoint, measurement), is_share=True)
    total = costs.of(checkpoint.module_sets) or 1.0
    return ModuleMetric({name: cost / total for name, cost in costs.values.items()}, is_share=True)


def stored_measures(plan: Plan, outputs: Iterable[Path]) -> dict[str, ModuleMetric]:
    """Errors are those of the first output that is still there, or of the job that made this checkpoint."""
    checkpoint, measures = plan.checkpoint, {}
    for folder in (*outputs, Path(checkpoint.name)):
        manifest = read_manifest(folder)
        if manifest and checkpoint.address in (manifest.source.address, str(folder)):
            errors = {
                module.name: module.relative_error for module in manifest.modules if module.relative_error
            }
            measures[ERROR] = ModuleMetric(errors, is_share=False)
            break
    base = plan.preset.model_copy(update={"groups": ()})
    try:
        measurement = MeasureRequest(recipe=Recipe.pinning(checkpoint, base), options=FitOptions()).cached()
    except (InputError, OSError):  # a checkpoint with nothing to fit, or one that has since gone
        return measures
    return measures | ({SENSITIVITY: sensitivity(checkpoint, measurement)} if measurement else {})
