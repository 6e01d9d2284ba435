"""The steps of a fit, which the command line, the API and the app share.

A step that needs the model returns a request, and its result becomes `measurement`. The caller runs the
request, because a command does so at once and the app through its queue.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, Problem, errors_in
from mqtui.events import Emit
from mqtui.fit.budget import Budget
from mqtui.fit.choices import Choices
from mqtui.fit.effort import why_unrun
from mqtui.fit.fitter import Fitter
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions
from mqtui.fit.prediction import predict
from mqtui.fit.serving import fit_target, fits_as_it_is, has_target, require_room_on_target, unfitted_within
from mqtui.fit.speed import weighs_speed
from mqtui.jobs.measure import MeasureRequest, RerankRequest
from mqtui.jobs.recipe import Recipe
from mqtui.plan.plan import Plan
from mqtui.preset.model import Preset, default_runtimes
from mqtui.text import size_text
from mqtui.verification.quality import KL, POOR

_NOTABLE_COST = 1.05
"""A runtime is mentioned if naming it raises the predicted loss by this factor."""


class FitFlow:
    measurement: Measurement
    fitter: Fitter

    def __init__(self, request: MeasureRequest, base: Preset) -> None:
        """`base` is the request's preset as the user wrote it, with its own paths."""
        self.request, self._base, self._checkpoint = request, base, request.recipe.checkpoint
        self._solved: dict[Budget, Plan] = {}
        self.shortlist: list[Plan] = []
        """The predicted best plan, then those too close to it for the prediction to decide."""

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, base: Preset, options: FitOptions, budget: Budget, **keys: Any
    ) -> Self:
        """It raises if nothing fits the target GPU. `keys` are the other fields of a `MeasureRequest`."""
        recipe = Recipe.pinning(checkpoint, base)
        flow = cls(MeasureRequest(recipe=recipe, options=options, **vars(budget), **keys), recipe.preset)
        if has_target(base) and not flow.unfitted:
            require_room_on_target(recipe.checkpoint, recipe.preset, flow.request.settled)
        return flow

    @cached_property
    def unfitted(self) -> Plan | None:
        """The base's own plan, if that is within the budget. Then `best` needs none of the steps."""
        return unfitted_within(self._checkpoint, self._base, self.request.budget)

    @cached_property
    def fits_as_is(self) -> str | None:
        return fits_as_it_is(self._checkpoint, self._base, self.request.budget)

    def measuring(self) -> MeasureRequest | None:
        """The job that measures the model, unless the cache has its result."""
        if cached := self.request.cached():
            self.measurement = cached
            return None
        return self.request

    def solve(self, budget: Budget, on_target: bool = True) -> None:
        """Allocate bits for every budget. On a target GPU, the plan for this budget also fits its memory."""
        inputs = self._checkpoint, self.measurement, self._base, self.request.settled
        if on_target and has_target(self._base):
            self.fitter, self._solved[budget] = fit_target(*inputs, budget)
        else:
            self.fitter = Fitter(*inputs)

    def within(self, budget: Budget) -> Plan:
        return self._solved.get(budget) or self.fitter.within(budget)

    def reranking(self, plan: Plan, budget: Budget) -> RerankRequest | None:
        """The job that measures the KL of the plans on the shortlist, unless that is needless or cached."""
        self.shortlist = self.fitter.shortlist(plan, budget)
        unmeasured = self.measurement.unmeasured(self.shortlist) if len(self.shortlist) > 1 else []
        return RerankRequest.of(self.request, unmeasured) if unmeasured else None

    @property
    def best(self) -> Plan:
        if not self.shortlist:
            return self._unmeasured_best
        return min(self.shortlist, key=self.measurement.kl_of) if self.shortlist[1:] else self.shortlist[0]

    @cached_property
    def _unmeasured_best(self) -> Plan:
        """A preset must change something. Where the base does not, the linear layers take 8 bits."""
        assert self.unfitted
        if errors_in(self.unfitted.problems):
            options = self.request.options.model_copy(update={"effort": "quick", "weights_only": True})
            with suppress(InputError):
                widest = Choices.of(self._checkpoint, self.unfitted.preset, options).widest()
                if widest.tensor_bytes < self.unfitted.tensor_bytes:
                    return widest
        return self.unfitted

    def run(self, emit: Emit) -> Self:
        """Take every step in this process."""
        if self.unfitted:
            return self
        if measuring := self.measuring():
            self.measurement = measuring.run(emit)
        self.solve(budget := self.request.budget)
        if reranking := self.reranking(self.within(budget), budget):
            self.measurement = reranking.run(emit)
        return self

    def notes(self) -> list[Problem]:
        """What the user should know about `best`."""
        if not self.shortlist:
            message = self.fits_as_is or "The base preset is within the budget, so the rest stays as it is."
            return [Problem("note", message, code="source-already-fits")]
        notes = [*self._runtime_costs(), *self._speed_cost()]
        if cause := self.measurement.caveat:
            if not self.request.options.weights_only:
                cause += f" {why_unrun(self._checkpoint, self.request.machine)}."
            notes.insert(0, Problem("warning", cause, code="weaker-estimate"))
        elif KL.band(kl := predict(self.best, self.measurement).cost) in POOR:
            cause = f"The result is likely to be {KL.band(kl)}: its predicted {KL.reason(kl)}."
            remedy = "More memory, a shorter context or a smaller model would do better."
            notes.insert(0, Problem("warning", cause, remedy, code="poor-fit"))
        others = (own for own in self.best.entries if own.module.role == "vision" or own.module.place.mtp)
        unmeasured = (own for own in others if own.module.name not in self.measurement.costs)
        if spare_bytes := sum(entry.size_bytes for entry in unmeasured if not entry.scheme):
            cause = f"Vision towers and MTP blocks are not measured, and keep their {size_text(spare_bytes)}."
            remedy = (
                "To quantize them, give them a group in a base preset. Data with images measures a tower."
            )
            notes.append(Problem("note", cause, remedy, code="modules-not-measured", options=("base",)))
        return notes

    def _speed_cost(self) -> Iterator[Problem]:
        plan = self.shortlist[0]
        if not weighs_speed(self._base, self.request.settled):
            return
        cost, least = (
            predict(own, self.measurement).cost for own in (plan, self.fitter.at_any_speed(plan.size_bytes))
        )
        if cost > _NOTABLE_COST * least:
            cause = (
                f"Many weights stay in the type that a CPU reads prompts fastest with, which raises the "
                f"{self._loss} at this size from {least:.3g} to {cost:.3g}."
            )
            remedy = "If the file is for a GPU, name that."
            yield Problem("note", cause, remedy, code="speed-costs-accuracy", options=("gpu",))

    @property
    def _loss(self) -> str:
        return "predicted KL" if self.measurement.predicts_kl else "weight error"

    def _runtime_costs(self) -> Iterator[Problem]:
        """Fit the same size again without each named runtime. With no other, the default one stands in."""
        plan, measurement = self.shortlist[0], self.measurement
        named, cost = plan.preset.runtimes, predict(plan, measurement).cost
        for runtime in named:
            others = tuple(other for other in named if other != runtime) or default_runtimes(
                plan.preset.container
            )
            if others == named:
                continue
            keys = {"runtimes": others, "kv_cache": plan.preset.kv_cache}
            try:
                fitter = Fitter(
                    self._checkpoint, measurement, self._base.model_copy(update=keys), self.request.settled
                )
                least = predict(fitter.within_size(plan.size_bytes), measurement).cost
            except InputError:  # the other runtimes are the stricter ones
                continue
            if cost > _NOTABLE_COST * least:
                cause = (
                    f"{runtime} loads fewer schemes, which raises the {self._loss} at this size to "
                    f"{cost:.3g}. For {' and '.join(others)} alone it would be {least:.3g}."
                )
                remedy = "Leave it out of the runtimes if you do not need it."
                yield Problem("note", cause, remedy, code="runtime-costs-accuracy", options=("runtimes",))
