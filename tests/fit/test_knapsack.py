import random
from itertools import product

import pytest

from mqtui.fit import knapsack
from mqtui.fit.knapsack import Frontier


def random_menus(seed, count):
    rng = random.Random(seed)
    menus = []
    for _ in range(count):
        weights, sensitivity = rng.choice([1, 3, 40]) * rng.randint(900, 1100), rng.lognormvariate(0, 1.5)
        menus.append([(weights * bits, sensitivity * rng.uniform(0.8, 1.2) / 2**bits) for bits in (4, 5, 8)])
    return menus


def totals(menus, choices):
    picked = [menu[index] for menu, index in zip(menus, choices, strict=True)]
    return sum(size for size, _ in picked), sum(cost for _, cost in picked)


@pytest.mark.parametrize("seed", range(5))
def test_every_budget_gets_what_exhaustive_search_finds(seed):
    menus = random_menus(seed, 6)
    frontier = Frontier(menus)
    everything = [totals(menus, choices) for choices in product(range(3), repeat=6)]
    for budget, _ in everything[::7]:
        size, cost = totals(menus, frontier.choices(frontier.last_within(budget)))
        assert size <= budget
        assert cost == pytest.approx(min(cost for size, cost in everything if size <= budget))


def test_thinning_keeps_both_ends_and_loses_under_one_percent(monkeypatch):
    menus = random_menus(0, 150)
    thinned = Frontier(menus)
    monkeypatch.setattr(knapsack, "MAX_POINTS", 10**9)
    exact = Frontier(menus)
    assert len(exact.sizes) > 2 * len(thinned.sizes)
    assert list(thinned.sizes[[0, -1]]) == list(exact.sizes[[0, -1]])
    for budget, best in zip(exact.sizes[::50], exact.costs[::50], strict=True):
        size, cost = totals(menus, thinned.choices(thinned.last_within(budget)))
        assert size <= budget
        assert cost < 1.01 * best
