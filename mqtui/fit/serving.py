"""The best plan that serves on the base preset's GPUs: their memory is the budget."""

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, errors_in, require_no_errors
from mqtui.fit.budget import Budget
from mqtui.fit.fitter import Choices, Fitter
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions
from mqtui.fit.prediction import module_set_cost, predict
from mqtui.formats.schemes import make_scheme
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.model import Preset
from mqtui.runtimes.gpus import memory_text, native_capability
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.assessment import USUAL_CONTEXT, Serving

_FP8 = make_scheme("fp8", 8, "channel")
_MOST_STEPS = 8
"""A byte of the files is nearly a fixed share of a byte on a GPU, so two or three steps usually do."""


def has_target(preset: Preset) -> bool:
    return bool(preset.serve and preset.serve.gpu)


def with_context(checkpoint: Checkpoint, base: Preset) -> Preset:
    """Weights would take all the memory unless some is claimed for a context."""
    assert base.serve
    context = base.serve.context or min(USUAL_CONTEXT, architecture(checkpoint).max_context or USUAL_CONTEXT)
    return base.model_copy(update={"serve": base.serve.model_copy(update={"context": context})})


def require_room_on_target(checkpoint: Checkpoint, base: Preset, options: FitOptions) -> list[Preset]:
    """The base with each KV cache that leaves room for some plan. It needs no measurement."""
    base = with_context(checkpoint, base)
    unfitted = _serving(resolve(checkpoint, base))
    require_no_errors(problem for problem in unfitted.problems if not problem.module)
    if not unfitted.cache:
        cause = "The size of this model's KV cache is unknown, so a GPU's memory gives no budget."
        raise InputError(cause, "Give a size.", code="serving-memory-unknown", options=("size_bytes", "bits"))
    smallest = [Choices.of(checkpoint, base, options, not options.weights_only).smallest()]
    # The cache's scales come from running the model, and older cards have no FP8.
    has_fp8 = bool(unfitted.gpu and (unfitted.gpu.generation or 0) >= native_capability(_FP8))
    if has_fp8 and not options.weights_only and not unfitted.is_fp8_cache:
        halved = resolve(checkpoint, smallest[0].preset.model_copy(update={"kv_cache": "fp8"}))
        if not errors_in(halved.problems) and _statuses(halved) == _statuses(smallest[0]):
            smallest.append(halved)
    if not any(_serving(plan).fits for plan in smallest):
        raise _nothing_fits(smallest[-1], options)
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
    costs = [predict(plan, measurement).cost + cache_cost(plan, measurement) for plan in plans]
    best = costs.index(min(costs))
    return fitters[best], plans[best]


def cache_cost(plan: Plan, measurement: Measurement) -> float:
    """An FP8 cache disturbs keys and values about as much as FP8 weights in their projections would."""
    modules = plan.checkpoint.modules
    names = (
        f"{attention}.{leaf}"
        for attention in plan.cached_attention
        for leaf in ("k_proj", "v_proj", "qkv_proj")
    )
    return sum(
        module_set_cost(measurement, modules[name], _FP8) for name in names if name in measurement.costs
    )


def _serving(plan: Plan) -> Serving:
    assert plan.serving
    return plan.serving


def _statuses(plan: Plan) -> list[str]:
    return [plan.verdicts[runtime].status for runtime in ("vllm", *plan.preset.runtimes)]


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


def _nothing_fits(smallest: Plan, options: FitOptions) -> InputError:
    serving = _serving(smallest)
    sizes = serving.weights_bytes, serving.kv_bytes, serving.free_bytes
    weights, cache, excess = (memory_text(abs(size_bytes or 0)) for size_bytes in sizes)
    cause = (
        f"Nothing fits {serving.where} with {serving.load}. At {smallest.bits_per_weight:.2f} bits, the "
        f"smallest plan needs {weights} for weights and {cache} for "
        f"{'an FP8' if serving.is_fp8_cache else 'the'} cache, which is {excess} too much."
    )
    can_narrow = options.effort == "quick" and not options.schemes
    return InputError(
        cause,
        serving.alternatives + " A greater effort also offers 2 and 3 bits." * can_narrow,
        code="nothing-fits",
        where="serve",
        options=("effort",) * can_narrow,
        result={"serve": serving.json()},
    )
