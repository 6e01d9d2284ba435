"""Whether a model fits as it is, and the best plan within the memory of the base preset's GPUs."""

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, errors_in, require_no_errors
from mqtui.fit.budget import Budget
from mqtui.fit.choices import Choices
from mqtui.fit.fitter import Fitter
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions
from mqtui.fit.prediction import FP8, predict
from mqtui.plan.plan import CHANGES_NOTHING, Plan, resolve
from mqtui.preset.model import Preset, default_runtimes
from mqtui.runtimes.gpus import memory_text, native_capability
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.figures import USUAL_CONTEXT, Serving
from mqtui.text import size_text

_MOST_STEPS = 8
"""A byte of the files is nearly a fixed share of a byte on a GPU, so two or three steps usually do."""


def has_target(preset: Preset) -> bool:
    return bool(preset.serve and preset.serve.gpu)


def with_context(checkpoint: Checkpoint, base: Preset) -> Preset:
    """On a target GPU, weights would take all the memory unless some is claimed for a context."""
    if not (base.serve and has_target(base)):
        return base
    context = base.serve.context or min(USUAL_CONTEXT, architecture(checkpoint).max_context or USUAL_CONTEXT)
    return base.model_copy(update={"serve": base.serve.model_copy(update={"context": context})})


def unfitted_within(checkpoint: Checkpoint, base: Preset, budget: Budget) -> Plan | None:
    """The base's own plan, if that is within the budget. No fit could lose less."""
    if budget == Budget() and not has_target(base):
        return None
    plan = resolve(checkpoint, with_context(checkpoint, base))
    is_sound = all(problem.code == CHANGES_NOTHING.code for problem in errors_in(plan.problems))
    return (
        plan if is_sound and budget.allows(plan) and (not has_target(base) or _serving(plan).fits) else None
    )


def fits_as_it_is(checkpoint: Checkpoint, base: Preset, budget: Budget) -> str | None:
    """The sentence that says so, if the model fits and the base asks for no change to it."""
    is_changed = base.groups or base.kv_cache or base.decode_foreign or checkpoint.adapter
    if (
        is_changed
        or base.container != checkpoint.container
        or not (plan := unfitted_within(checkpoint, base, budget))
    ):
        return None
    where = f"{_serving(plan).where} with {_serving(plan).load}" if has_target(base) else "the budget"
    return f"At {size_text(checkpoint.size_bytes)}, the model already fits {where} as it is."


def smallest_plans(checkpoint: Checkpoint, base: Preset, options: FitOptions) -> list[Plan]:
    """The smallest plan with the base's KV cache, and then with an FP8 one if the target GPU can use that."""
    plan = Choices.of(checkpoint, with_context(checkpoint, base), options).smallest
    serving = plan.serving
    if not (serving and serving.gpu) or serving.is_fp8_cache:
        return [plan]
    if (serving.gpu.generation or 0) < native_capability(FP8):
        return [plan]
    # The cache's scales come from running the model. Where nothing else runs it, that is the last resort.
    if options.weights_only and not plan.needs_calibration and serving.fits:
        return [plan]
    halved = resolve(checkpoint, plan.preset.model_copy(update={"kv_cache": "fp8"}))
    return [plan] if errors_in(halved.problems) or _statuses(halved) != _statuses(plan) else [plan, halved]


def require_room_on_target(checkpoint: Checkpoint, base: Preset, options: FitOptions) -> list[Preset]:
    """The base with each KV cache that leaves room for some plan. It needs no measurement."""
    base = with_context(checkpoint, base)
    unfitted = _serving(resolve(checkpoint, base))
    require_no_errors(problem for problem in unfitted.problems if not problem.module)
    if not unfitted.cache:
        cause = "The size of this model's KV cache is unknown, so a GPU's memory gives no budget."
        raise InputError(cause, "Give a size.", code="serving-memory-unknown", options=("size_bytes", "bits"))
    smallest = smallest_plans(checkpoint, base, options)
    if not any(_serving(plan).fits for plan in smallest):
        raise _nothing_fits(smallest[-1])
    return [
        base.model_copy(update={"kv_cache": plan.preset.kv_cache}) for plan in smallest if _serving(plan).fits
    ]


def fit_target(
    checkpoint: Checkpoint,
    measurement: Measurement,
    base: Preset,
    options: FitOptions,
    budget: Budget,
) -> tuple[Fitter, Plan]:
    """The best plan within both the GPUs' memory and the budget, and the fitter for its kind of KV cache."""
    fitters: list[Fitter] = []
    plans: list[Plan] = []
    for preset in require_room_on_target(checkpoint, base, options):
        fitters.append(fitter := Fitter(checkpoint, measurement, preset, options))
        plans.append(_largest_that_fits(fitter, ceiling := fitter.within(budget)))
        if plans[-1] is ceiling:  # a smaller cache would gain nothing
            break
    costs = [predict(plan, measurement).cost for plan in plans]
    best = costs.index(min(costs))
    return fitters[best], plans[best]


def _serving(plan: Plan) -> Serving:
    assert plan.serving
    return plan.serving


def _statuses(plan: Plan) -> list[str]:
    runtimes = *default_runtimes(plan.preset.container), *plan.preset.runtimes
    return [plan.verdicts[runtime].status for runtime in runtimes]


def _largest_that_fits(fitter: Fitter, ceiling: Plan) -> Plan:
    """Interpolate between the largest plan known to fit and the smallest known not to."""
    if _serving(ceiling).fits:
        return ceiling
    low, high = fitter.smallest, ceiling
    for _ in range(_MOST_STEPS):
        spare, excess = _serving(low).free_bytes or 0, -(_serving(high).free_bytes or 0)
        plan = fitter.within_size(
            low.size_bytes + (high.size_bytes - low.size_bytes) * spare // (spare + excess)
        )
        if not low.size_bytes < plan.size_bytes < high.size_bytes:
            break
        low, high = (plan, high) if _serving(plan).fits else (low, plan)
    return low


def _nothing_fits(smallest: Plan) -> InputError:
    serving = _serving(smallest)
    sizes = serving.weights_bytes, serving.kv_bytes, serving.free_bytes
    weights, cache, excess = (memory_text(abs(size_bytes or 0)) for size_bytes in sizes)
    cause = (
        f"Nothing fits {serving.where} with {serving.load}. At {smallest.bits_per_weight:.2f} bits, the "
        f"smallest plan needs {weights} for weights and {cache} for "
        f"{'an FP8' if serving.is_fp8_cache else 'the'} KV cache, which is {excess} too much."
    )
    return InputError(
        cause, serving.alternatives, code="nothing-fits", where="serve", result={"serve": serving.json()}
    )
