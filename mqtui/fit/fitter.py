"""Mixed-precision bit allocation: from a measurement to the best plan within any budget."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.fit.allowed import ChoiceSize
from mqtui.fit.budget import Budget
from mqtui.fit.choices import Choices, merged, require_room
from mqtui.fit.knapsack import Frontier
from mqtui.fit.measurement import Measurement, fingerprint
from mqtui.fit.options import FitOptions
from mqtui.fit.prediction import module_set_cost, predict
from mqtui.fit.speed import PromptTime, weighs_speed
from mqtui.fit.units import Unit
from mqtui.fit.writer import Assignment
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan
from mqtui.preset.methods import METHODS
from mqtui.preset.model import Preset

# A plan is shortlisted if its predicted KL is within this factor of the predicted best. The factor is larger
# with experts: the prediction misses tokens that are routed differently, so it underrates the damage done to
# the weights that all tokens pass through.
_TOLERANCE, _MOE_TOLERANCE = 1.25, 2.0
_SHARED_COST_FACTORS = (3.0, 10.0)
"""With experts, the allocation is repeated with the cost of all other weights multiplied by each of these."""
_TIME_PRICES = tuple(2 ** (step / 32) for step in range(-160, 96))
"""What doubling the time on prompts may count for, in multiples of the least cost at Q4_K_M's size."""
_FEW_TIME_PRICES = _TIME_PRICES[::8]  # enough to draw the curve
_MOST_RECIPES = 2
_SIZE_SLACK = 1.05  # the predicted best may leave a little of the budget unused
_UNLIMITED_BYTES = 2**60


class Point(NamedTuple):
    size_bytes: int
    """Exact but for a few bytes of header a tensor."""
    cost: float


class Fitter:
    """Solves for every budget at once; each one then costs a look-up and a `resolve`.

    Where the best plan would run too slowly, time gets a price (a Lagrange multiplier), and it solves again.
    """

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
        self._time = PromptTime(checkpoint, choices.allowed) if weighs_speed(base, options) else None
        self._solved = lru_cache(maxsize=16)(self._solve)  # one of a 70B model's takes 9 MB
        self._frontier = self._solved(1.0, 0.0)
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

        def point(size: int) -> Point:
            best = self._best(self._fast_enough(size, prices=_FEW_TIME_PRICES), size)
            return Point(size + fixed_bytes, self._total_cost(best) + pinned_cost)

        return [point(size) for size in sizes[points].tolist()]

    def within_size(self, size_bytes: int) -> Plan:
        """The best plan whose weight files, headers included, take at most this."""
        require_room(self.smallest, size_bytes=size_bytes)
        return self._within(size_bytes)

    def within_bits(self, bits: float) -> Plan:
        """The best plan whose `bits_per_weight` is at most this."""
        require_room(self.smallest, bits=bits)
        limit = int(self.smallest.tensor_bytes * min(bits, 1024) / self.smallest.bits_per_weight)
        return self._within(limit, attrgetter("tensor_bytes"))

    def within(self, budget: Budget) -> Plan:
        if budget.bits is not None:
            return self.within_bits(budget.bits)
        return self.within_size(budget.size_bytes or _UNLIMITED_BYTES)

    def at_any_speed(self, size_bytes: int) -> Plan:
        """As `within_size`, however slowly the result would run."""
        return self._choices.plan(self._best(self._frontier, self._units_share(size_bytes)))

    def shortlist(self, predicted_best: Plan, budget: Budget) -> list[Plan]:
        """The predicted best plan, then those within the same budget that might beat it when measured."""
        if not self._measurement.predicts_kl:
            return [predicted_best]
        has_experts = any(unit.is_routed for unit in self._costs)
        tolerance = _MOE_TOLERANCE if has_experts else _TOLERANCE
        ceiling = predict(predicted_best, self._measurement).cost * tolerance

        def qualifies(plan: Plan) -> bool:
            return budget.allows(plan) and predict(plan, self._measurement).cost < ceiling

        size = self._units_share(predicted_best.size_bytes)
        most_bytes = self._units_share(int(predicted_best.size_bytes * _SIZE_SLACK))
        recipes = [
            recipe
            for recipe in sorted(self._choices.recipes(), key=self._total_cost)
            if self._choices.size_bytes(recipe) <= most_bytes and self._total_cost(recipe) < ceiling
            if not self._time or self._time.allows(recipe, size)
        ]
        others = [*islice(filter(qualifies, map(self._choices.plan, recipes)), _MOST_RECIPES)]
        for factor in _SHARED_COST_FACTORS if has_experts else ():
            reweighted = self._within(predicted_best.size_bytes, shared_factor=factor)
            if qualifies(reweighted):
                others.append(reweighted)
        return [*{fingerprint(plan): plan for plan in (predicted_best, *others, predicted_best)}.values()]

    def _solve(self, shared_factor: float, time_price: float) -> Frontier:
        def priced(option: Assignment) -> tuple[int, float]:
            delay = self._time.delay(option) if self._time else 0.0
            cost = self._total_cost(option, shared_factor) + time_price * delay
            return self._choices.size_bytes(option), cost

        return Frontier([list(map(priced, option_set)) for option_set in self._choices.option_sets])

    def _fast_enough(
        self, size: int, shared_factor: float = 1.0, prices: tuple[float, ...] = _TIME_PRICES
    ) -> Frontier:
        """The frontier with the lowest price on time whose best point within this size is fast enough."""
        unpriced, time = self._solved(shared_factor, 0.0), self._time
        if not time or time.allows(self._best(unpriced, size), size):
            return unpriced
        usual_cost = float(unpriced.costs[unpriced.last_within(time.strictest_size)])

        def priced(multiple: float) -> Frontier:
            return self._solved(shared_factor, multiple * usual_cost)

        def is_enough(multiple: float) -> bool:
            return time.allows(self._best(priced(multiple), size), size)

        return priced(prices[bisect_left(prices[:-1], True, key=is_enough)])

    def _units_share(self, limit: int, size_of: Callable[[Plan], int] = attrgetter("size_bytes")) -> int:
        """What a limit on a whole plan leaves for the units."""
        return limit - size_of(self.smallest) + int(self._frontier.sizes[0])

    def _within(
        self,
        limit: int,
        size_of: Callable[[Plan], int] = attrgetter("size_bytes"),
        shared_factor: float = 1.0,
    ) -> Plan:
        frontier = self._fast_enough(size := self._units_share(limit, size_of), shared_factor)
        last = len(frontier.sizes) - len(self._frontier.sizes) + self._last
        point = max(0, min(last, frontier.last_within(size)))
        while point:
            plan = self._choices.plan(self._assignment(frontier, point))
            if (excess := size_of(plan) - limit) <= 0:
                return plan
            point = frontier.last_within(int(frontier.sizes[point]) - excess)
        return self.smallest

    def _best(self, frontier: Frontier, size: int) -> Assignment:
        return self._assignment(frontier, frontier.last_within(size))

    def _assignment(self, frontier: Frontier, point: int) -> Assignment:
        return merged(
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
