"""What a user asks of a fit: the budget, the candidate schemes and the method."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from mqtui.checkpoint.module import Module
from mqtui.errors import InputError
from mqtui.formats.schemes import Scheme
from mqtui.preset.files import build_preset
from mqtui.preset.model import Group

Tiers = tuple[tuple[str, ...], ...]
"""Each unit is offered the first scheme of each tier that it can take."""

_FEW: Tiers = (
    ("W4A16:128", "W4A16:64", "W4A16:32"),
    ("W4A16_ASYM:32", "W4A16:32"),
    ("W8A16:channel", "W8A16:32"),
)
_EVERY_WIDTH: Tiers = (
    *_FEW,
    *((f"W{bits}A16:128", f"W{bits}A16:64", f"W{bits}A16:32") for bits in (3, 5, 6, 7)),
    *((f"W{bits}A16:32",) for bits in (2, 3, 4, 5, 6)),
    *((f"W{bits}A16:64",) for bits in (3, 4, 5, 6)),
)


class Effort(NamedTuple):
    summary: str
    tiers: Tiers
    method: str
    signed_scales: bool
    embeddings: bool
    """Whether the embedding and a tied head are among the choices."""


EFFORTS = {
    "quick": Effort("int4 and int8, in a short preset", _FEW, "imatrix", False, False),
    "normal": Effort("every width and the embedding, rounded by GPTQ", _EVERY_WIDTH, "gptq", True, True),
    "best": Effort("the same, with rounding guided by gradients", _EVERY_WIDTH, "guided", True, True),
}
KEEP = Group(select=("linear",), format="keep")
"""A candidate is a group whose selectors are yet to be filled in. This one is always offered."""

Candidates = dict[Scheme, Group]


class Tier(NamedTuple):
    candidates: Candidates
    needs_evidence: bool
    """It is not offered where a named runtime's verdict on it is unknown."""


_PREFIXES = "kmgt"


class FitOptions(BaseModel, frozen=True, extra="forbid"):
    schemes: tuple[str, ...] = ()
    """Each a scheme's name, then optionally a colon and a group size or a strategy."""
    method: str | None = None
    """By default the effort's, or mse for a model that was not run."""
    weights_only: bool = False
    effort: Literal["quick", "normal", "best"] = "quick"

    @property
    def scheme_names(self) -> tuple[str, ...]:
        return self.schemes or tuple(
            dict.fromkeys(text for tier in EFFORTS[self.effort].tiers for text in tier)
        )

    @property
    def fits_embeddings(self) -> bool:
        return EFFORTS[self.effort].embeddings

    def chosen_method(self, model_runs: bool) -> str:
        method = self.method or (EFFORTS[self.effort].method if model_runs else "mse")
        return _group({"scheme": "W4A16", "method": method}, "The method", "method").method

    def tiers(self, model_runs: bool = True) -> list[Tier]:
        """A scheme that the user names is a tier of its own."""
        method, effort = self.chosen_method(model_runs), EFFORTS[self.effort]
        tiers = []
        for texts in [(text,) for text in self.schemes] or effort.tiers:
            candidates = {}
            for group in (_candidate(text, method) for text in texts):
                if scheme := group.target():
                    signed = effort.signed_scales and scheme.admits_signed_scales
                    candidates[scheme] = group.model_copy(update={"signed_scales": signed})
            tiers.append(Tier(candidates, needs_evidence=not self.schemes and texts not in _FEW))
        return tiers

    def candidates(self) -> Candidates:
        return {scheme: group for tier in self.tiers() for scheme, group in tier.candidates.items()}


def _candidate(text: str, method: str) -> Group:
    name, colon, grain = text.partition(":")
    if text.strip().lower() in ("keep", "bf16"):
        return KEEP
    table: dict[str, Any] = {"scheme": name, "method": method}
    if grain.strip().isdecimal():
        table["group_size"] = grain
    elif colon:
        table["strategy"] = grain
    if table.get("strategy", "group") != "group" and re.fullmatch(r"W\dA16", name.strip().upper()):
        # These names imply groups of 128, which a reader would take at its word.
        table |= {"scheme": None, "format": f"int{name.strip()[1]}", "activation_bits": 16}
    return _group(table, f"The candidate {text}", "schemes")


def _group(table: dict[str, Any], origin: str, option: str) -> Group:
    try:
        return build_preset({"group": [{"select": "linear"} | table]}, origin).groups[0]
    except InputError as error:
        raise InputError.of(
            replace(problem, cause=problem.cause.replace(": group 1: ", ": "), where=None, options=(option,))
            for problem in error.problems
        ) from None


def carrying_over(stored: Scheme) -> Group | None:
    """The candidate that keeps another tool's codes as they are, if compressed-tensors has their format."""
    keys = {"format": stored.format, "strategy": stored.strategy, "group_size": stored.group_size}
    keys |= {"activation_bits": 8 if stored.definition.element == "e4m3" else 16}
    try:
        group = _group(keys | ({} if stored.symmetric else {"symmetric": False}), "", "schemes")
    except InputError:
        return None
    scheme = group.target()
    return group if scheme and scheme.weights_only == stored.weights_only else None


def divides(scheme: Scheme, module: Module) -> bool:
    """Whether the module's rows fill whole groups and whole packed words."""
    return scheme.divides(module.shape[1])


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
