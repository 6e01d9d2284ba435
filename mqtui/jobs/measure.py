"""The jobs that measure for a fit: what each scheme costs each module, and whole plans."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from mqtui.errors import Problem
from mqtui.events import Emit
from mqtui.fit.measurement import Measurement, load_measurement
from mqtui.fit.options import FitOptions
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.request import Request, Result
from mqtui.plan.destination import check_spelling
from mqtui.plan.plan import Plan, resolve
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
        return load_measurement(self.recipe.checkpoint, self.recipe.preset, self.options, self.device)

    def _check(self) -> Iterable[Problem]:
        from mqtui.fit.fitter import Choices, require_room  # imports NumPy

        choices = Choices.of(
            self.recipe.checkpoint, self.recipe.preset, self.options, not self.options.weights_only
        )
        require_room(choices.smallest(), self.size_bytes, self.bits)
        return check_spelling(self.recipe.model)

    def _perform(self, emit: Emit) -> Result:
        from mqtui.engine.sensitivity.measure import measure

        recipe, machine = self.recipe, (self.device, self.backend, self.trust_remote_code)
        return measure(recipe.checkpoint, recipe.preset, self.options, emit, *machine).model_dump()


class FinalistsRequest(Request, frozen=True):
    """Its result is the `Measurement`, with these plans' KL added."""

    kind: Literal["finalists"] = "finalists"
    measuring: MeasureRequest
    recipes: tuple[Recipe, ...]

    @classmethod
    def of(cls, measuring: MeasureRequest, plans: Iterable[Plan]) -> Self:
        recipes = tuple(Recipe.pinning(plan.checkpoint, plan.preset) for plan in plans)
        return cls(measuring=measuring, recipes=recipes)

    @property
    def title(self) -> str:
        return f"Finalists for {Path(self.measuring.recipe.model).name}"

    @property
    def places(self) -> tuple[str, ...]:
        return self.measuring.places

    def summary(self, result: Result) -> str:
        return counted(len(self.recipes), "plan")

    def _perform(self, emit: Emit) -> Result:
        from mqtui.engine.sensitivity.measure import measure_finalists

        first = self.measuring
        checkpoint, machine = first.recipe.checkpoint, (first.device, first.backend, first.trust_remote_code)
        plans = [resolve(checkpoint, recipe.preset) for recipe in self.recipes]
        return measure_finalists(plans, first.recipe.preset, first.options, emit, *machine).model_dump()
