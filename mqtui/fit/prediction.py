"""Read a measurement: each module's sensitivity, and the cost of any plan."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions
from mqtui.formats.schemes import Scheme, make_scheme
from mqtui.plan.plan import Plan

REFERENCE = make_scheme("int4", 16, "group", 32)
FP8 = make_scheme("fp8", 8, "channel")

_CACHE_FACTOR = 6.0  # a rough one, from SmolLM2-135M-Instruct
_GROWTH_PER_DOUBLING = 0.22
_ZERO_POINT_GAIN = 0.8


class Prediction(NamedTuple):
    cost: float
    """In the measurement's unit: KL if `predicts_kl`."""
    rough: bool
    """The plan has a scheme, a method or a module that was not measured."""


def predict(plan: Plan, measurement: Measurement) -> Prediction:
    """The sum of every quantized module's own cost, and the KV cache's."""
    checkpoint = plan.checkpoint
    module_set_of = {
        module.name: module_set
        for module_set in checkpoint.module_sets
        if module_set[0].name in measurement.costs
        for module in module_set
    }
    total, rough = _cache_cost(plan, measurement)
    for entry in plan.entries:
        if entry.action != "quantize" or not entry.scheme or entry.transcoded:
            continue
        module_set = module_set_of.get(entry.module.name)
        if module_set is None:
            rough = True
            continue
        total += (
            module_set_cost(measurement, module_set[0], entry.scheme) * len(entry.modules) / len(module_set)
        )
        if plan.tied_pair and entry.module is plan.tied_pair[0]:  # which serves as the head too
            total += module_set_cost(measurement, plan.tied_pair[1], entry.scheme)
        measured = entry.scheme.label in measurement.costs[module_set[0].name]
        # At 8 bits, the method moves the total too little to matter.
        is_alike = entry.rounding == measurement.method or entry.scheme.bits >= 8
        rough |= not measured or not is_alike or entry.transform is not None
    return Prediction(total, rough)


def _cache_cost(plan: Plan, measurement: Measurement) -> Prediction:
    """Where it was not measured, the cost of FP8 weights in attention's projections stands in, scaled up."""
    if not plan.cached_attention:
        return Prediction(0.0, False)
    if measurement.cache_kl is not None:
        return Prediction(measurement.cache_kl, False)
    leaves = "q_proj", "k_proj", "v_proj", "qkv_proj"
    names = (f"{attention}.{leaf}" for attention in plan.cached_attention for leaf in leaves)
    modules = (plan.checkpoint.modules[name] for name in names if name in measurement.costs)
    return Prediction(_CACHE_FACTOR * sum(module_set_cost(measurement, own, FP8) for own in modules), True)


def sensitivities(checkpoint: Checkpoint, measurement: Measurement) -> dict[str, float]:
    """What each module alone costs in int4 with groups of 32. A stacked tensor has its experts' sum."""
    found: dict[str, float] = defaultdict(float)
    for module_set in checkpoint.module_sets:
        first = module_set[0]
        if first.name in measurement.costs:
            cost = module_set_cost(measurement, first, REFERENCE)
            found.update(dict.fromkeys((module.name for module in module_set), cost / len(module_set)))
            if first.slice:
                found[first.slice.stacked.name] += cost
    return dict(found)


def module_set_cost(measurement: Measurement, first: Module, scheme: Scheme) -> float:
    """As measured, or else scaled from the measured scheme of the most similar precision."""
    costs = measurement.costs[first.name]
    if scheme.label in costs:
        return costs[scheme.label]
    if not costs:
        return 0.0
    columns, known = first.shape[1], _by_label(measurement.schemes)
    ratios = {label: typical_error(scheme, columns) / typical_error(known[label], columns) for label in costs}
    nearest = min(ratios, key=lambda label: abs(math.log(ratios[label])))
    return costs[nearest] * ratios[nearest]


def typical_error(scheme: Scheme, columns: int) -> float:
    error = scheme.definition.typical_error or 4.0**-scheme.bits
    if not scheme.has_free_group_size:
        return error
    doublings = math.log2(min(scheme.group_size or columns, 1024) / 32)
    error *= max(0.25, 1 + _GROWTH_PER_DOUBLING * doublings)
    return error if scheme.symmetric else error * _ZERO_POINT_GAIN


@cache
def _by_label(schemes: tuple[str, ...]) -> dict[str, Scheme]:
    return {scheme.label: scheme for scheme in FitOptions(schemes=schemes).choices()}
