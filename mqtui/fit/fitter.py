"""Mixed-precision bit allocation: from a measurement to the best plan within any budget."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice, product
from operator import attrgetter
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, require_no_errors
from mqtui.fit.budget import Budget
from mqtui.fit.choices import AllowedChoices, ChoiceSize, allowed_choices
from mqtui.fit.knapsack import Frontier
from mqtui.fit.measurement import Measurement, fingerprint
from mqtui.fit.options import KEEP, FitOptions
from mqtui.fit.prediction import module_set_cost, predict
from mqtui.fit.units import Unit, make_units, pinned_groups
from mqtui.fit.writer import Assignment, PresetWriter
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan, resolve
from mqtui.plan.selection import choose
from mqtui.preset.methods import METHODS
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import size_text

# A plan is shortlisted if its predicted KL is within this factor of the predicted best. The factor is larger
# with experts: the prediction misses tokens that are routed differently, so it underrates the damage done to
# the weights that all tokens pass through.
_TOLERANCE, _MOE_TOLERANCE = 1.25, 2.0
_SHARED_COST_FACTORS = (3.0, 10.0)
"""With experts, the allocation is repeated with the cost of all other weights multiplied by each of these."""
_MOST_RECIPES = 2
_SIZE_SLACK = 1.05  # the predicted best may leave a little of the budget unused
_UNLIMITED_BYTES = 2**60


class Point(NamedTuple):
    size_bytes: int
    """Exact but for a few bytes of header a tensor."""
    cost: float


@dataclass(frozen=True)
class Choices:
    """All that a fit can choose between. It needs no measurement, so a hopeless request fails before one."""

    checkpoint: Checkpoint
    writer: PresetWriter
    allowed: AllowedChoices

    @classmethod
    @lru_cache(maxsize=3)  # each step of a fit asks again, and it takes some thirty plans
    def of(cls, checkpoint: Checkpoint, base: Preset, options: FitOptions) -> "Choices":
        require_no_errors(choose(checkpoint, base)[1])
        pinned = pinned_groups(checkpoint, base)
        units = make_units(checkpoint, base, pinned, options.is_wide, options.with_tower)
        if not units:
            raise InputError(
                "The base preset decides every module, so nothing is left to fit.",
                "Remove some of its groups.",
                code="nothing-to-fit",
                options=("base",),
            )
        writer = PresetWriter(checkpoint, base, pinned, options.plain_ends)
        return cls(checkpoint, writer, allowed_choices(checkpoint, units, options.scheme_lists(), writer))

    def plan(self, assignment: Assignment) -> Plan:
        plan = resolve(self.checkpoint, self.writer.write(assignment))
        plan.require_sound()
        return plan

    @cached_property
    def option_sets(self) -> list[list[Assignment]]:
        """A plan takes one option from each set. A tied pair shares one, and is untied only to save bytes."""
        ends = [unit for unit in self.allowed if unit.is_embedding]
        pair = ends if self.checkpoint.tied_head and len(ends) > 1 else []
        option_sets: list[list[Assignment]] = [
            [{unit: choice} for choice in own] for unit, own in self.allowed.items() if unit not in pair
        ]
        if pair:
            tied = dict.fromkeys(pair, KEEP)
            quantized = ([choice for choice in self.allowed[unit] if choice != KEEP] for unit in pair)
            untied = (dict(zip(pair, choices, strict=True)) for choices in product(*quantized))
            option_sets.append(
                [tied, *(both for both in untied if self.size_bytes(both) < self.size_bytes(tied))]
            )
        return option_sets

    def size_bytes(self, assignment: Assignment) -> int:
        return sum(self.allowed[unit][choice].size_bytes for unit, choice in assignment.items())

    @cached_property
    def smallest(self) -> Plan:
        return self.plan(_merged(min(option_set, key=self.size_bytes) for option_set in self.option_sets))

    def widest(self) -> Plan:
        """Every linear layer in its widest scheme."""
        return self.plan({unit: unit.follows or KEEP for unit in self.allowed} | self._widest(self._body))

    @cached_property
    def _body(self) -> list[Unit]:
        free = (unit for unit in self.allowed if not unit.follows)
        return [unit for unit in free if unit.module_sets[0][0].role in ROLES["linear"]]

    def _widest(self, units: Iterable[Unit]) -> dict[Unit, Group]:
        return {
            unit: max(quantized, key=lambda choice: self.allowed[unit][choice].size_bytes)
            for unit in units
            if (quantized := [choice for choice in self.allowed[unit] if choice != KEEP])
        }

    def recipes(self) -> Iterator[Assignment]:
        """Common manual recipes: one scheme throughout, or the same with attention in the widest scheme."""
        plain, body = {unit: unit.follows or KEEP for unit in self.allowed}, self._body
        finest = self._widest(unit for unit in body if unit.module_sets[0][0].role == "attention")
        for choice in dict.fromkeys(choice for unit in body for choice in self.allowed[unit]):
            uniform = plain | dict.fromkeys(body, choice)
            for recipe in (uniform, uniform | finest):
                if choice != KEEP and all(taken in self.allowed[unit] for unit, taken in recipe.items()):
                    yield recipe


def takes_integers(checkpoint: Checkpoint, base: Preset, options: FitOptions) -> bool:
    """Whether the base's runtimes load any of the effort's schemes. The default runtime is known to."""
    try:
        return base.has_default_runtimes or bool(Choices.of(checkpoint, base, options))
    except InputError as error:
        return error.problems[0].code != "no-candidate-suits"


def _merged(parts: Iterable[Assignment]) -> Assignment:
    return {unit: choice for part in parts for unit, choice in part.items()}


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
        method = METHODS.get(options.chosen_method(model_runs=True))
        if measurement.text_shape and method and not method.solver:
            shape = dict(zip(("samples", "sequence_length"), measurement.text_shape, strict=True))
            base = base.model_copy(update={"calibration": base.calibration.model_copy(update=shape)})
        self._choices = choices = Choices.of(checkpoint, base, options)
        schemes = {choice: choice.target() for choice in set().union(*choices.allowed.values())}
        self._costs = {
            unit: {choice: self._cost(unit, schemes[choice], size) for choice, size in own.items()}
            for unit, own in choices.allowed.items()
        }
        self._frontier = self._solved(shared_factor=1.0)
        # A preset that changes nothing cannot be run, so such a point is not offered.
        self._last = len(self._frontier.sizes) - 1
        largest = self._assignment(self._frontier, self._last)
        if not any(group.target() for group in {*base.groups, *largest.values()}):
            self._last = max(0, self._last - 1)

    @cached_property
    def smallest(self) -> Plan:
        return self._choices.plan(self._assignment(self._frontier, 0))

    def frontier(self, count: int = 100) -> list[Point]:
        """Up to `count` of the best plans, from the smallest to the most accurate."""
        sizes, costs = self._frontier.sizes, self._frontier.costs
        fixed_bytes = self.smallest.size_bytes - int(sizes[0])
        pinned_cost = max(0.0, predict(self.smallest, self._measurement).cost - float(costs[0]))
        points = sorted({round(step * self._last / max(1, count - 1)) for step in range(count)})
        return [Point(int(sizes[at]) + fixed_bytes, float(costs[at]) + pinned_cost) for at in points]

    def within_size(self, size_bytes: int) -> Plan:
        """The best plan whose weight files, headers included, take at most this."""
        require_room(self.smallest, size_bytes=size_bytes)
        return self._within(self._frontier, size_bytes)

    def within_bits(self, bits: float) -> Plan:
        """The best plan whose `bits_per_weight` is at most this."""
        require_room(self.smallest, bits=bits)
        limit = int(self.smallest.tensor_bytes * min(bits, 1024) / self.smallest.bits_per_weight)
        return self._within(self._frontier, limit, attrgetter("tensor_bytes"))

    def within(self, budget: Budget) -> Plan:
        if budget.bits is not None:
            return self.within_bits(budget.bits)
        return self.within_size(budget.size_bytes or _UNLIMITED_BYTES)

    def shortlist(self, predicted_best: Plan, budget: Budget) -> list[Plan]:
        """The predicted best plan, then those within the same budget that might beat it when measured."""
        if not self._measurement.predicts_kl:
            return [predicted_best]
        has_experts = any(unit.is_routed for unit in self._costs)
        tolerance = _MOE_TOLERANCE if has_experts else _TOLERANCE
        ceiling = predict(predicted_best, self._measurement).cost * tolerance

        def qualifies(plan: Plan) -> bool:
            return budget.allows(plan) and predict(plan, self._measurement).cost < ceiling

        spare_bytes = predicted_best.size_bytes * _SIZE_SLACK - self.smallest.size_bytes
        recipes = [
            recipe
            for recipe in sorted(self._choices.recipes(), key=self._total_cost)
            if self._choices.size_bytes(recipe) - int(self._frontier.sizes[0]) <= spare_bytes
            if self._total_cost(recipe) < ceiling
        ]
        others = [*islice(filter(qualifies, map(self._choices.plan, recipes)), _MOST_RECIPES)]
        for factor in _SHARED_COST_FACTORS if has_experts else ():
            reweighted = self._within(self._solved(factor), predicted_best.size_bytes)
            if qualifies(reweighted):
                others.append(reweighted)
        return [*{fingerprint(plan): plan for plan in (predicted_best, *others, predicted_best)}.values()]

    def _solved(self, shared_factor: float) -> Frontier:
        def priced(option: Assignment) -> tuple[int, float]:
            return self._choices.size_bytes(option), self._total_cost(option, shared_factor)

        return Frontier([list(map(priced, option_set)) for option_set in self._choices.option_sets])

    def _within(
        self, frontier: Frontier, limit: int, size_of: Callable[[Plan], int] = attrgetter("size_bytes")
    ) -> Plan:
        last = len(frontier.sizes) - len(self._frontier.sizes) + self._last
        spare_bytes = limit - size_of(self.smallest)
        point = max(0, min(last, frontier.last_within(int(frontier.sizes[0]) + spare_bytes)))
        while point:
            plan = self._choices.plan(self._assignment(frontier, point))
            if (excess := size_of(plan) - limit) <= 0:
                return plan
            point = frontier.last_within(int(frontier.sizes[point]) - excess)
        return self.smallest

    def _assignment(self, frontier: Frontier, point: int) -> Assignment:
        return _merged(
            option_set[at]
            for option_set, at in zip(self._choices.option_sets, frontier.choices(point), strict=True)
        )

    def _total_cost(self, assignment: Assignment, shared_factor: float = 1.0) -> float:
        return sum(
            self._costs[unit][choice] * (1.0 if unit.is_routed else shared_factor)
            for unit, choice in assignment.items()
        )

    def _cost(self, unit: Unit, scheme: Scheme | None, size: ChoiceSize) -> float:
        if size.lossless or not scheme:
            return 0.0
        return sum(
            module_set_cost(self._measurement, module_set[0], scheme) for module_set in unit.module_sets
        )
