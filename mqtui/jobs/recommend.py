"""What to do with a model that is given without a preset. The command line and the app both ask here."""

import re
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import Problem, errors_in, require_no_errors
from mqtui.fit.budget import Budget
from mqtui.fit.options import FitOptions
from mqtui.formats.ggml import GGML_TYPES, GGUF
from mqtui.formats.schemes import SHORTHANDS
from mqtui.jobs.measure import MeasureRequest
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset, bundled_presets, load_preset, usual_presets
from mqtui.preset.model import Preset, default_runtimes
from mqtui.preset.overrides import overridden
from mqtui.preset.selectors import ROLES
from mqtui.runtimes.gpus import names_ram
from mqtui.text import size_text

if TYPE_CHECKING:
    from mqtui.jobs.fitting import FitFlow

_ALL = 'group.select=["linear", "lm_head", "embedding"]'
"""A tight fit quantizes the embedding and the head before it comes down to 2 bits."""
_FEW_BITS = 4


class Recommendation(NamedTuple):
    plan: Plan
    reason: str
    flow: "FitFlow | None" = None
    """The fit that must be run first. Until it is, `plan` is the nearest bundled preset."""
    is_needed: bool = True
    """False if the model serves as it is. `plan` then changes nothing."""
    is_fitted: bool = False
    """Whether a fit chooses the groups. The plan is then named after the budget, measured or not."""
    notes: tuple[Problem, ...] = ()
    """What an earlier measurement says of the plan."""

    @property
    def fit(self) -> MeasureRequest | None:
        return self.flow.request if self.flow else None


def aimed(preset: Preset, container: str | None = None, schemes: Iterable[str] = ()) -> Preset:
    """The preset in the given container. Without one it is GGUF, if its target or schemes need that."""
    named = {own.upper() for own in schemes} | {
        own.format for group in preset.groups if (own := group.target())
    }
    is_gguf = (
        names_ram(preset.serve.gpu if preset.serve else None)
        or preset.runtimes == default_runtimes(GGUF)
        or (named and named <= GGML_TYPES.keys() - SHORTHANDS.keys())
    )
    container = container or (GGUF if is_gguf else preset.container)
    moved = preset.in_container(build_preset({"container": container}).container)
    return moved if preset.has_default_runtimes else moved.model_copy(update={"runtimes": preset.runtimes})


def recommend(
    checkpoint: Checkpoint, base: Preset, budget: Budget | None = None, method: str | None = None, **keys: Any
) -> Recommendation:
    """The recommended preset or, for a budget or the base's GPU, the best that fits.

    `base` gives every setting but the groups. `keys` are the other fields of a `MeasureRequest`.
    """
    checkpoint = checkpoint.adapted(base.adapter, base.folder)
    require_no_errors(checkpoint.source_problems)
    base, budget = base.model_copy(update={"groups": ()}), budget or Budget()
    if budget != Budget() or (base.serve and base.serve.gpu):
        return _best_that_fits(checkpoint, base, budget, method, keys)
    if _has_few_bits(checkpoint) and not checkpoint.adapter and base.container == checkpoint.container:
        reason = f"The model is already quantized to {_FEW_BITS} bits or fewer."
        return Recommendation(resolve(checkpoint, base), reason, is_needed=False)
    name = usual_presets(base.container).recommended
    plan, reason = _bundled(checkpoint, base, name, method), f"The recommended preset is {name}."
    loading = {runtime for runtime, verdict in plan.verdicts.items() if verdict.may_load}
    if "vllm" not in loading and "transformers" in loading and base.has_default_runtimes:
        plan = resolve(checkpoint, plan.preset.model_copy(update={"runtimes": ("transformers",)}))
        reason += " vLLM would not load it, so it is for transformers."
    return Recommendation(plan, reason)


def _best_that_fits(
    checkpoint: Checkpoint, base: Preset, budget: Budget, method: str | None, keys: dict[str, Any]
) -> Recommendation:
    from mqtui.fit.serving import fits_as_it_is, smallest_plans, with_context  # these import NumPy
    from mqtui.jobs.fitting import FitFlow

    def fits(plan: Plan) -> bool:
        is_served = not (plan.serving and plan.serving.gpu) or plan.serving.fits
        return bool(is_served) and not errors_in(plan.problems) and budget.allows(plan)

    if reason := fits_as_it_is(checkpoint, base, budget):
        return Recommendation(resolve(checkpoint, base), reason, is_needed=False)
    loaded, usual = with_context(checkpoint, base), usual_presets(base.container)
    lossless = _bundled(checkpoint, loaded, usual.lossless, method)
    is_converted = base.container != checkpoint.container
    if fits(lossless) and (is_converted or lossless.tensor_bytes < checkpoint.size_bytes):
        reason = f"It fits in 8 bits, which lose almost nothing, so the preset is {usual.lossless}."
        return Recommendation(
            resolve(checkpoint, lossless.preset.model_copy(update={"serve": base.serve})), reason
        )

    name = {"label": _fit_label(base, budget, method)}
    flow = FitFlow.of(checkpoint, base.model_copy(update=name), FitOptions(method=method), budget, **keys)
    fitted = partial(Recommendation, is_fitted=True)
    if flow.unfitted:  # an adapter or the KV cache is all that changes
        return fitted(flow.best, "The weights fit without fewer bits.")
    if not flow.measuring():
        flow.solve(budget)
        if not flow.reranking(flow.within(budget), budget):
            return fitted(flow.best, "This is the best mix of widths that fits.", notes=tuple(flow.notes()))
    uniform = (
        _bundled(checkpoint, loaded, own, method, *more) for more in ((), [_ALL]) for own in usual.narrower
    )
    nearest = next(filter(fits, uniform), None) or smallest_plans(checkpoint, base, flow.request.settled)[-1]
    reason = "The model is measured first, to find the best mix of widths that fits."
    return fitted(resolve(checkpoint, nearest.preset.model_copy(update=name)), reason, flow)


def _bundled(checkpoint: Checkpoint, base: Preset, name: str, method: str | None, *settings: str) -> Plan:
    settings += (f"group.method={method}",) * bool(method)
    preset = overridden(load_preset(bundled_presets()[name]), settings)
    label = f"{name}-{preset.groups[0].method}" if method else name
    return resolve(checkpoint, base.model_copy(update={"groups": preset.groups, "label": label}))


def _has_few_bits(checkpoint: Checkpoint) -> bool:
    """Whether most of the linear layers' weights are as narrow as the recommended preset would make them."""
    linear = [own for own in checkpoint.module_sets if own[0].role in ROLES["linear"]]
    narrow = [own for own in linear if own[0].scheme and own[0].scheme.bits <= _FEW_BITS]
    all_weights, narrow_weights = (
        sum(own[0].weight_count * len(own) for own in sets) for sets in (linear, narrow)
    )
    return 2 * narrow_weights > all_weights


def _fit_label(base: Preset, budget: Budget, method: str | None) -> str:
    """Such as `fit-2x3090-32768` or `fit-5.0gb`."""
    words: list[object] = [
        "gguf" * (base.container == GGUF),
        "fit",
        budget.size_bytes and size_text(budget.size_bytes),
        budget.bits,
    ]
    if (serve := base.serve) and serve.gpu:
        words += [f"{serve.gpus}x{serve.gpu}" if serve.gpus > 1 else serve.gpu, serve.context]
    return "-".join(re.sub(r"[^\w.]", "", str(word)).lower() for word in (*words, method) if word)
