"""A whole fit: measure, choose within the budgets, and run the plans that are too close to call."""

from typing import NamedTuple

from mqtui.events import Emit
from mqtui.fit.fitter import Fitter
from mqtui.fit.measurement import Measurement
from mqtui.fit.serving import UNLIMITED_BYTES, fit_target, has_target, require_room_on_target
from mqtui.jobs.measure import FinalistsRequest, MeasureRequest
from mqtui.plan.plan import Plan


class Fit(NamedTuple):
    measurement: Measurement
    fitter: Fitter
    plan: Plan
    finalists: list[Plan]
    """Those that were run, with the estimate's favourite first; none if it had no rival."""


def run_fit(request: MeasureRequest, emit: Emit, remeasure: bool = False) -> Fit:
    checkpoint, base, options = request.recipe.checkpoint, request.recipe.preset, request.options
    if has_target(base):
        require_room_on_target(checkpoint, base, options)
    measurement = (not remeasure and request.cached()) or Measurement.model_validate(request.run(emit))

    def within_budget(fitter: Fitter) -> Plan:
        if request.bits is not None:
            return fitter.within_bits(request.bits)
        return fitter.within_size(request.size_bytes or UNLIMITED_BYTES)

    if has_target(base):
        fitter, plan = fit_target(checkpoint, measurement, base, options, within_budget)
    else:
        plan = within_budget(fitter := Fitter(checkpoint, measurement, base, options))
    finalists = fitter.finalists(plan, request.size_bytes, request.bits)
    if len(finalists) == 1:
        return Fit(measurement, fitter, plan, [])
    if untried := measurement.untried(finalists):
        measurement = Measurement.model_validate(FinalistsRequest.of(request, untried).run(emit))
    return Fit(measurement, fitter, min(finalists, key=measurement.kl_of), finalists)
