"""The job that measures what each scheme costs each module, for a fit."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from mqtui.errors import Problem
from mqtui.events import Emit
from mqtui.fit.measurement import Measurement, load_measurement
from mqtui.fit.options import FitOptions
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.request import Request, Result
from mqtui.plan.destination import check_spelling
from mqtui.text import counted


class MeasureRequest(Request, frozen=True):
    """Its result is a `Measurement`."""

    kind: Literal["measure"] = "measure"
    recipe: Recipe
    """Its preset is the base of the fit."""
    options: FitOptions
    size_bytes: int | None = None
    bits: float | None = None
    """With either budget, one that nothing can meet is refused before the minutes of measuring."""
    device: str = "auto"
    backend: str = "auto"
    trust_remote_code: bool = False

    @property
    def title(self) -> str:
        return f"Measurement of {Path(self.recipe.model).name}"

    @property
    def places(self) -> tuple[str, ...]:
        return (self.recipe.model,)

    def summary(self, result: Result) -> str:
        return counted(len(result["schemes"]), "candidate")

    def cached(self) -> Measurement | None:
        """An earlier result, which makes the job needless."""
        return load_measurement(self.recipe.checkpoint, self.recipe.preset, self.options)

    def _check(self) -> Iterable[Problem]:
        from mqtui.fit.fitter import Choices, require_room  # imports NumPy

        tiers = self.options.tiers(model_runs=not self.options.weights_only)
        smallest = Choices.of(self.recipe.checkpoint, self.recipe.preset, tiers).smallest()
        require_room(smallest, self.size_bytes, self.bits)
        return check_spelling(self.recipe.model)

    def _perform(self, emit: Emit) -> Result:
        from mqtui.engine.evaluation.measure import measure

        recipe, machine = self.recipe, (self.device, self.backend, self.trust_remote_code)
        return measure(recipe.checkpoint, recipe.preset, self.options, emit, *machine).model_dump()
