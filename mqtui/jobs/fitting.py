"""The steps of a fit, which the command line, the API and the app share.

A step that needs the model returns a request, and its result becomes `measurement`. The caller runs the
request, because a command does so at once and the app through its queue.
"""

from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.events import Emit
from mqtui.fit.budget import Budget
from mqtui.fit.fitter import Fitter
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions
from mqtui.fit.serving import fit_target, has_target, require_room_on_target
from mqtui.jobs.measure import MeasureRequest, RerankRequest
from mqtui.jobs.recipe import Recipe
from mqtui.plan.plan import Plan
from mqtui.preset.model import Preset


class FitFlow:
    measurement: Measurement
    fitter: Fitter

    def __init__(self, request: MeasureRequest, base: Preset) -> None:
        """`base` is the request's preset as the user wrote it, with its own paths."""
        self.request, self._base = request, base
        self._solved: dict[Budget, Plan] = {}
        self.shortlist: list[Plan] = []
        """The predicted best plan, then those too close to it for the prediction to decide."""

    def measuring(self, remeasure: bool = False) -> MeasureRequest | None:
        """The job that measures the model, unless the cache has its result."""
        if not remeasure and (cached := self.request.cached()):
            self.measurement = cached
            return None
        return self.request

    def solve(self, budget: Budget, on_target: bool = True) -> None:
        """Allocate bits for every budget. On a target GPU, the plan for this budget also fits its memory."""
        inputs = self.request.recipe.checkpoint, self.measurement, self._base, self.request.options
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
        return min(self.shortlist, key=self.measurement.kl_of) if self.shortlist[1:] else self.shortlist[0]


def run_fit(
    checkpoint: Checkpoint,
    base: Preset,
    options: FitOptions,
    budget: Budget,
    emit: Emit,
    remeasure: bool = False,
    **machine: Any,
) -> FitFlow:
    """Take every step in this process. `machine` holds the device options of a `MeasureRequest`."""
    recipe = Recipe.pinning(checkpoint, base)
    request = MeasureRequest(recipe=recipe, options=options, **vars(budget), **machine)
    if has_target(base):
        require_room_on_target(recipe.checkpoint, recipe.preset, options)
    flow = FitFlow(request, recipe.preset)
    if measuring := flow.measuring(remeasure):
        flow.measurement = measuring.run(emit)
    flow.solve(budget)
    if reranking := flow.reranking(flow.within(budget), budget):
        flow.measurement = reranking.run(emit)
    return flow
