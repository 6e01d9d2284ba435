"""The jobs that measure for a fit: what each scheme costs each module, and whole plans."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from mqtui.errors import Problem
from mqtui.events import Emit
from mqtui.fit.measurement import Measurement, load_measurement
from mqtui.fit.options import FitOptions
from mqtui.formats.schemes import Scheme
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.request import Request
from mqtui.plan.destination import check_spelling
from mqtui.plan.plan import Plan, resolve
from mqtui.text import counted

if TYPE_CHECKING:
    from mqtui.engine.context import RunContext


class MeasureRequest(Request[Measurement], frozen=True):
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

    def summary(self, result: Measurement) -> str:
        return counted(len(result.schemes), "scheme")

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

    def _perform(self, emit: Emit) -> Measurement:
        from mqtui.engine.sensitivity.measure import measure

        recipe, context = self.recipe, self.context(emit)
        return measure(recipe.checkpoint, recipe.preset, self.options, context, self.device)

    def context(self, emit: Emit, other_schemes: Iterable[Scheme] = ()) -> "RunContext":
        """On a device that can compute with the source and with all the schemes."""
        from mqtui.engine.context import RunContext
        from mqtui.engine.hardware.devices import choose_hardware, reads_fp8

        schemes = *self.options.choices(), *other_schemes
        fp8 = reads_fp8(self.recipe.checkpoint) or not all(scheme.is_integer for scheme in schemes)
        hardware = choose_hardware(self.device, self.backend, emit, fp8=fp8)
        return RunContext(hardware, emit, trust_remote_code=self.trust_remote_code)


class RerankRequest(Request[Measurement], frozen=True):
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
        return f"Re-ranking for {Path(self.measuring.recipe.model).name}"

    @property
    def places(self) -> tuple[str, ...]:
        return self.measuring.places

    def summary(self, result: Measurement) -> str:
        return counted(len(self.recipes), "plan")

    def _perform(self, emit: Emit) -> Measurement:
        from mqtui.engine.sensitivity.measure import rerank

        first = self.measuring
        plans = [resolve(first.recipe.checkpoint, recipe.preset) for recipe in self.recipes]
        schemes = [entry.scheme for plan in plans for entry in plan.entries if entry.scheme]
        context = first.context(emit, schemes)
        return rerank(plans, first.recipe.preset, first.options, context, first.device)
