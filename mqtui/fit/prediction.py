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

_GROWTH_PER_DOUBLING = 0.22
_ZERO_POINT_GAIN = 0.8


class Prediction(NamedTuple):
    cost: float
    """In the measurement's unit: KL if `predicts_kl`."""
    rough: bool
    """The plan has a scheme, a method or a module that was not measured."""


def predict(plan: Plan, measurement: Measurement) -> Prediction:
    """The sum of every quantized module's own cost."""
    checkpoint = plan.checkpoint
    cohort_of = {
        module.name: cohort
        for cohort in checkpoint.cohorts
        if cohort[0].name in measurement.costs
        for module in cohort
    }
    total, rough = 0.0, bool(plan.cached_attention)
    for entry in plan.entries:
        if entry.action != "quantize" or not entry.scheme or entry.transcoded:
            continue
        cohort = cohort_of.get(entry.module.name)
        if cohort is None:
            rough = True
            continue
        total += cohort_cost(measurement, cohort[0], entry.scheme) * len(entry.modules) / len(cohort)
        measured = entry.scheme.label in measurement.costs[cohort[0].name]
        rough |= not measured or entry.method != measurement.method or entry.transform is not None
    return Prediction(total, rough)


def sensitivities(checkpoint: Checkpoint, measurement: Measurement) -> dict[str, float]:
    """What each module alone costs in int4 with groups of 32. A stacked bank has its experts' sum."""
    found: dict[str, float] = defaultdict(float)
    for cohort in checkpoint.cohorts:
        first = cohort[0]
        if first.name in measurement.costs:
            cost = cohort_cost(measurement, first, REFERENCE)
            found.update(dict.fromkeys((module.name for module in cohort), cost / len(cohort)))
            if first.slice:
                found[first.slice.bank.name] += cost
    return dict(found)


def cohort_cost(measurement: Measurement, first: Module, scheme: Scheme) -> float:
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
    if not scheme.is_integer:
        return error
    doublings = math.log2(min(scheme.group_size or columns, 1024) / 32)
    error *= max(0.25, 1 + _GROWTH_PER_DOUBLING * doublings)
    return error if scheme.symmetric else error * _ZERO_POINT_GAIN


@cache
def _by_label(schemes: tuple[str, ...]) -> dict[str, Scheme]:
    return {scheme.label: scheme for scheme in FitOptions(schemes=schemes).candidates()}
