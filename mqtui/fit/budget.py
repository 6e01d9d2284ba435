"""The size that a fit must stay within."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from mqtui.errors import InputError
from mqtui.plan.plan import Plan

_PREFIXES = "kmgt"


@dataclass(frozen=True)
class Budget:
    """The weight files' bytes, or bits per weight. With neither, only a target GPU limits the fit."""

    size_bytes: int | None = None
    bits: float | None = None

    def __post_init__(self) -> None:
        for limit in (self.size_bytes, self.bits):
            if limit is not None and not 0 < limit < math.inf:
                raise _not_a_budget(f"{limit:g}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `5GB` or `5.5 bits`."""
        number, is_bits, _ = text.lower().partition("bit")
        try:
            return cls(bits=float(number)) if is_bits else cls(parse_size(text))
        except ValueError:
            raise _not_a_budget(repr(text)) from None

    def allows(self, plan: Plan) -> bool:
        """Whether the plan is within the budget, and is not known to be too large for its preset's GPUs."""
        if plan.serving and plan.serving.fits is False:
            return False
        is_small = not self.size_bytes or plan.size_bytes <= self.size_bytes
        return is_small and plan.bits_per_weight <= (self.bits or math.inf)


def _not_a_budget(value: str) -> InputError:
    remedy = "Give a positive number, such as 5.5 bits."
    return InputError(f"{value} is not a budget.", remedy, code="bad-budget", options=("size_bytes", "bits"))


def parse_size(text: str) -> int:
    """Bytes, from `5GB`, `4.5 GiB` or a plain number. Rounded down, since a budget is a limit."""
    number = r"(?:\d{1,3}(?:[,_]\d{3}){1,6}|\d{1,20})(?:\.\d{0,20})?|\.\d{1,20}"
    found = re.fullmatch(rf"((?:{number})(?:e\+?\d\d?)?)\s*(?:([{_PREFIXES}])(i?))?b?", text.strip().lower())
    if found:
        unit = (1024 if found[3] else 1000) ** (_PREFIXES.index(found[2]) + 1) if found[2] else 1
        if size_bytes := int(Decimal(re.sub("[,_]", "", found[1])) * unit):
            return size_bytes
    raise InputError(
        f"{text!r} is not a size.",
        "Write a positive one like 5GB, 4.5GiB, 800MB or 128200000.",
        code="bad-budget",
    )
