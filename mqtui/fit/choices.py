"""The plans that a fit can choose between, and the smallest of them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import InputError, require_no_errors
from mqtui.fit.allowed import AllowedChoices, allowed_choices
from mqtui.fit.options import KEEP, FitOptions
from mqtui.fit.units import Unit, make_units, pinned_groups
from mqtui.fit.writer import Assignment, PresetWriter
from mqtui.plan.plan import Plan, resolve
from mqtui.plan.selection import choose
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import size_text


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
        return self.plan(merged(min(option_set, key=self.size_bytes) for option_set in self.option_sets))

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


def merged(parts: Iterable[Assignment]) -> Assignment:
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
