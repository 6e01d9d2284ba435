"""From a measurement to the best plan within any budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, require_no_errors
from mqtui.fit.candidates import AllowedCandidates, Footprint, allowed_candidates
from mqtui.fit.knapsack import Frontier
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import FitOptions, Tier
from mqtui.fit.prediction import cohort_cost, predict
from mqtui.fit.units import Unit, make_units, pinned_groups
from mqtui.fit.writer import PresetWriter
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan, resolve
from mqtui.plan.selection import choose
from mqtui.preset.methods import SWEEPING_METHODS
from mqtui.preset.model import Group, Preset
from mqtui.text import size_text


class Point(NamedTuple):
    size_bytes: int
    """Exact but for a few bytes of header a tensor."""
    cost: float


@dataclass(frozen=True)
class Choices:
    """All that a fit can choose between. It needs no measurement, so a hopeless request fails before one."""

    checkpoint: Checkpoint
    writer: PresetWriter
    allowed: AllowedCandidates

    @classmethod
    def of(cls, checkpoint: Checkpoint, base: Preset, tiers: list[Tier]) -> "Choices":
        require_no_errors(choose(checkpoint, base)[1])
        pinned = pinned_groups(checkpoint, base)
        units = make_units(checkpoint, base, pinned)
        if not units:
            raise InputError(
                "The base preset decides every module, so nothing is left to fit.",
                "Remove some of its groups.",
                code="nothing-to-fit",
                options=("base",),
            )
        writer = PresetWriter(checkpoint, base, pinned)
        return cls(checkpoint, writer, allowed_candidates(checkpoint, units, tiers, writer))

    def plan(self, assignment: dict[Unit, Group]) -> Plan:
        plan = resolve(self.checkpoint, self.writer.write(assignment))
        plan.require_sound()
        return plan

    def smallest(self) -> Plan:
        return self.plan({unit: min(own, key=own.__getitem__) for unit, own in self.allowed.items()})


def require_room(smallest: Plan, size_bytes: int | None = None, bits: float | None = None) -> None:
    if size_bytes is not None and size_bytes < smallest.size_bytes:
        budget = f"{size_bytes:,} bytes"
    elif bits is not None and bits < smallest.bits_per_weight:
        budget = f"{bits:g} bits per weight"
    else:
        return
    unquantized = sum(entry.size_bytes for entry in smallest.entries if not entry.scheme)
    raise InputError(
        f"Nothing fits in {budget}. The smallest possible size is {size_text(smallest.size_bytes)} "
        f"({smallest.size_bytes} bytes, or {math.ceil(smallest.bits_per_weight * 100) / 100:.2f} bits), "
        f"of which {size_text(unquantized)} is embeddings and other unquantized tensors.",
        "Raise the budget.",
        code="budget-too-small",
        options=("size_bytes", "bits"),
    )


class Fitter:
    """Solves for every budget at once; each one then costs a look-up and a `resolve`."""

    def __init__(
        self, checkpoint: Checkpoint, measurement: Measurement, base: Preset, options: FitOptions
    ) -> None:
        self._measurement = measurement
        # An imatrix job gets the very text that was measured. The others keep their longer default.
        if measurement.text_shape and options.chosen_method(model_runs=True) not in (
            *SWEEPING_METHODS,
            "awq",
        ):
            shape = dict(zip(("samples", "sequence_length"), measurement.text_shape, strict=True))
            base = base.model_copy(update={"calibration": base.calibration.model_copy(update=shape)})
        self._choices = Choices.of(checkpoint, base, options.tiers(measurement.predicts_kl))
        allowed = self._choices.allowed
        schemes = {candidate: candidate.target() for candidate in set().union(*allowed.values())}
        self._frontier = Frontier(
            [
                [self._option(unit, schemes[candidate], footprint) for candidate, footprint in own.items()]
                for unit, own in allowed.items()
            ]
        )
        # A preset that changes nothing cannot be run, so such a point is not offered.
        self._last = len(self._frontier.sizes) - 1
        if not any(group.target() for group in {*base.groups, *self._assignment(self._last).values()}):
            self._last = max(0, self._last - 1)

    @cached_property
    def smallest(self) -> Plan:
        return self._plan(0)

    def frontier(self, count: int = 100) -> list[Point]:
        """Up to `count` of the best plans, from the smallest to the most accurate."""
        sizes, costs = self._frontier.sizes, self._frontier.costs
        fixed_bytes = self.smallest.size_bytes - int(sizes[0])
        pinned_cost = max(0.0, predict(self.smallest, self._measurement).cost - float(costs[0]))
        points = sorted({round(step * self._last / max(1, count - 1)) for step in range(count)})
        return [Point(int(sizes[at]) + fixed_bytes, float(costs[at]) + pinned_cost) for at in points]

    def within_size(self, size_bytes: int) -> Plan:
        """The best plan whose safetensors files, headers included, take at most this."""
        require_room(self.smallest, size_bytes=size_bytes)
        return self._within(size_bytes, attrgetter("size_bytes"))

    def within_bits(self, bits: float) -> Plan:
        """The best plan whose `bits_per_weight` is at most this."""
        require_room(self.smallest, bits=bits)
        limit = int(self.smallest.tensor_bytes * min(bits, 1024) / self.smallest.bits_per_weight)
        return self._within(limit, attrgetter("tensor_bytes"))

    def _within(self, limit: int, size_of: Callable[[Plan], int]) -> Plan:
        frontier = self._frontier
        point = min(self._last, frontier.last_within(int(frontier.sizes[0]) + limit - size_of(self.smallest)))
        while point:
            plan = self._plan(point)
            if (excess := size_of(plan) - limit) <= 0:
                return plan
            point = frontier.last_within(int(frontier.sizes[point]) - excess)
        return self.smallest

    def _assignment(self, point: int) -> dict[Unit, Group]:
        chosen = zip(self._choices.allowed.items(), self._frontier.choices(point), strict=True)
        return {unit: list(own)[index] for (unit, own), index in chosen}

    def _plan(self, point: int) -> Plan:
        return self._choices.plan(self._assignment(point))

    def _option(self, unit: Unit, scheme: Scheme | None, footprint: Footprint) -> tuple[int, float]:
        if footprint.lossless or not scheme:
            return footprint.size_bytes, 0.0
        return footprint.size_bytes, sum(
            cohort_cost(self._measurement, cohort[0], scheme) for cohort in unit.cohorts
        )
