"""The jobs that measure for a fit: what each scheme costs each module, and whole plans."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from mqtui.containers.offer import offer_of
from mqtui.errors import Problem
from mqtui.events import Emit
from mqtui.fit.budget import Budget
from mqtui.fit.choices import require_room, takes_integers
from mqtui.fit.effort import measuring_work, reranking_work, settle, why_unrun
from mqtui.fit.measurement import Measurement, load_measurement
from mqtui.fit.options import FitOptions
from mqtui.formats.schemes import Scheme
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.request import Request
from mqtui.plan.cost import cost_of
from mqtui.plan.destination import check_spelling
from mqtui.plan.machine import Machine, this_machine
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.model import Preset
from mqtui.text import counted, duration_text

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
    remeasure: bool = False

    @property
    def title(self) -> str:
        return f"Measurement of {Path(self.recipe.model).name}"

    @property
    def places(self) -> tuple[str, ...]:
        return (self.recipe.model,)

    def summary(self, result: Measurement) -> str:
        return counted(len(result.schemes), "scheme")

    @property
    def budget(self) -> Budget:
        return Budget(self.size_bytes, self.bits)

    @property
    def machine(self) -> Machine:
        return this_machine(self.device, self.trust_remote_code)

    @cached_property
    def settled(self) -> FitOptions:
        """The options, with what is left to the program decided for this model, budget and machine."""
        from mqtui.fit.serving import smallest_plans  # imports NumPy

        checkpoint, base = self.recipe.checkpoint, self.recipe.preset
        options = settle(checkpoint, base, self.options, self.machine)
        if not (options.schemes or takes_integers(checkpoint, base, options)):
            options = options.model_copy(update={"schemes": offer_of(base.container).last_resort})
        if options.is_wide or any(map(self.budget.allows, smallest_plans(checkpoint, base, options))):
            return options
        return options.model_copy(update={"widened": True})

    @cached_property
    def _smallest(self) -> Plan:
        """It has an FP8 KV cache if the fit may choose one."""
        from mqtui.fit.serving import smallest_plans

        return smallest_plans(self.recipe.checkpoint, self.recipe.preset, self.settled)[-1]

    @property
    def measuring_s(self) -> float:
        machine, with_cache = self.machine.idle(), bool(self._smallest.cached_attention)
        work = measuring_work(self.recipe.checkpoint, self.recipe.preset, self.settled, machine, with_cache)
        return work.elapsed_s(machine.speed())

    @property
    def time_text(self) -> str:
        quantizing_s = cost_of(self._smallest.on(self.machine), self.machine).elapsed_s
        times = f"{duration_text(self.measuring_s)}, and quantizing {duration_text(quantizing_s)}"
        text = f"Measuring will take {times}, beside any download."
        if self.settled.weights_only and not self.options.weights_only:
            reason = why_unrun(self.recipe.checkpoint, self.machine)
            text += f" The model is judged by weight error. {reason}."
        return text

    def cached(self) -> Measurement | None:
        """An earlier result, which makes the job needless."""
        known = self._known()
        return None if known and self._lacks_cache_kl(known) else known

    def _known(self) -> Measurement | None:
        recipe = self.recipe
        known = load_measurement(recipe.checkpoint, recipe.preset, self.settled, self.device)
        return None if self.remeasure else known

    def _lacks_cache_kl(self, known: Measurement) -> bool:
        may_halve = self.recipe.preset.kv_cache or self.recipe.preset.serve
        is_unknown = known.predicts_kl and known.cache_kl is None
        return bool(may_halve and is_unknown and self._smallest.cached_attention)

    def _check(self) -> Iterable[Problem]:
        require_room(self._smallest, self.size_bytes, self.bits)
        return *check_spelling(self.recipe.model), Problem("note", self.time_text, code="measuring-time")

    def _perform(self, emit: Emit) -> Measurement:
        from mqtui.engine.sensitivity.measure import measure, rerank

        checkpoint = self.recipe.checkpoint
        inputs = self.recipe.preset, self.settled, self.context(emit), self.device
        known = self._known() or measure(checkpoint, *inputs)
        if self._lacks_cache_kl(known):
            return rerank([resolve(checkpoint, Preset(kv_cache="fp8"))], *inputs, known)
        return known

    def context(self, emit: Emit, other_schemes: Iterable[Scheme] = ()) -> "RunContext":
        """On a device that can compute with the source and with all the schemes."""
        from mqtui.engine.context import RunContext
        from mqtui.engine.hardware.devices import choose_hardware, reads_fp8

        schemes = *self.settled.choices(), *other_schemes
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
        return counted(len(self.recipes), "preset")

    def _check(self) -> Iterable[Problem]:
        first, machine = self.measuring, self.measuring.machine
        inputs = first.recipe.checkpoint, first.recipe.preset, first.settled, machine
        elapsed_s = reranking_work(*inputs, len(self.recipes)).elapsed_s(machine.speed())
        cause = f"The best presets are too close to call. Running them will take {duration_text(elapsed_s)}."
        return [Problem("note", cause, code="measuring-time")]

    def _perform(self, emit: Emit) -> Measurement:
        from mqtui.engine.sensitivity.measure import rerank

        first = self.measuring
        plans = [resolve(first.recipe.checkpoint, recipe.preset) for recipe in self.recipes]
        schemes = [entry.scheme for plan in plans for entry in plan.entries if entry.scheme]
        context = first.context(emit, schemes)
        return rerank(plans, first.recipe.preset, first.settled, context, first.device)
