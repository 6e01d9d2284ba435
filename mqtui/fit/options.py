"""What a user asks of a fit: the schemes to choose from, and the rounding method."""

import re
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from mqtui.checkpoint.module import Module
from mqtui.containers.offer import SchemeLists, offer_of
from mqtui.containers.registry import container_of
from mqtui.errors import InputError
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.schemes import Scheme
from mqtui.preset.files import build_preset
from mqtui.preset.methods import AUTO
from mqtui.preset.model import Group


class Effort(NamedTuple):
    summary: str
    is_wide: bool
    """Whether every width is among the choices, and the embedding and a tied head are too."""
    method: str


EFFORTS = {
    "auto": Effort("2 to 8 bits, with the best method that this machine can afford", True, AUTO),
    "quick": Effort("fewer schemes where those fit, with imatrix", False, "imatrix"),
    "normal": Effort("2 to 8 bits, with GPTQ", True, "gptq"),
    "best": Effort("2 to 8 bits, with gradient-weighted GPTQ", True, "guided"),
}
KEEP = Group(select=("linear",), format="keep")
"""A choice is a preset group whose selectors are filled in later. This one is always offered."""


class Fallbacks(NamedTuple):
    """One list of an `Offer`, with the choice for each of its schemes."""

    choices: dict[Scheme, Group]
    needs_evidence: bool
    """Whether to withhold a scheme where a named runtime's verdict on it is unknown."""


class FitOptions(BaseModel, frozen=True, extra="forbid"):
    schemes: tuple[str, ...] = ()
    """Each a scheme's name, then optionally a colon and a group size or a strategy."""
    method: str | None = None
    """By default the effort's, or mse for a model that was not run."""
    weights_only: bool = False
    effort: Literal["auto", "quick", "normal", "best"] = "auto"
    container: str = COMPRESSED_TENSORS
    """Set by `effort.settle`, to the base preset's."""
    widened: bool = False
    """Set by `effort.settle` if nothing fits among the effort's own choices."""
    measured_method: str | None = None
    """Set by `effort.settle`: the method whose costs are measured, in place of the one that is written."""
    plain_ends: bool = False
    """Set by `effort.settle` if calibrating the embedding and the head would leave `auto` a worse method."""
    has_images: bool = False
    """Set by `effort.settle` if the data has images, and the output a vision tower."""

    @property
    def with_tower(self) -> bool:
        """Whether the vision tower is measured and fitted. Without images nothing tells what it is worth."""
        return self.has_images and not self.weights_only

    @property
    def is_wide(self) -> bool:
        return self.widened or EFFORTS[self.effort].is_wide or not offer_of(self.container).few

    @property
    def _offered(self) -> SchemeLists:
        offer = offer_of(self.container)
        return tuple((text,) for text in self.schemes) or (offer.every_width if self.is_wide else offer.few)

    @property
    def scheme_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text for fallbacks in self._offered for text in fallbacks))

    def in_container(self, container: str) -> Self:
        """It raises if the user has named a scheme that this container cannot hold."""
        for scheme in self.choices() if self.schemes else ():
            if (own := scheme.definition.container) != container_of(container).formats:
                raise InputError(
                    f"{scheme.label} is a scheme of {own}, and the container is {container}.",
                    "Name other schemes, or that container.",
                    code="no-candidate-suits",
                    options=("schemes", "container"),
                )
        return self.model_copy(update={"container": container})

    def chosen_method(self, model_runs: bool) -> str:
        method = self.method or (EFFORTS[self.effort].method if model_runs else "mse")
        return _group({"scheme": "W4A16", "method": method}, "The method", "method").method

    def scheme_lists(self) -> list[Fallbacks]:
        """A scheme that the user names has no fallback."""
        method, scheme_lists = self.chosen_method(not self.weights_only), []
        few = offer_of(self.container).few
        for texts in self._offered:
            groups = (_choice(text, method) for text in texts)
            choices = {scheme: group for group in groups if (scheme := group.target())}
            scheme_lists.append(Fallbacks(choices, bool(few) and not self.schemes and texts not in few))
        return scheme_lists

    def choices(self) -> dict[Scheme, Group]:
        """Every scheme that may be chosen."""
        return {
            scheme: group for fallbacks in self.scheme_lists() for scheme, group in fallbacks.choices.items()
        }


def _choice(text: str, method: str) -> Group:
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
    group = _group(table, f"The scheme {text}", "schemes")
    scheme = group.target()
    # A plan would otherwise choose the size for itself, and it must be the one that was measured.
    is_open = scheme and scheme.has_free_group_size and not group.group_size
    return group.model_copy(update={"group_size": scheme.group_size}) if scheme and is_open else group


def _group(table: dict[str, Any], origin: str, option: str) -> Group:
    try:
        return build_preset({"group": [{"select": "linear"} | table]}, origin).groups[0]
    except InputError as error:
        raise InputError.of(
            replace(problem, cause=problem.cause.replace(": group 1: ", ": "), where=None, options=(option,))
            for problem in error.problems
        ) from None


def carrying_over(stored: Scheme) -> Group | None:
    """The choice that keeps another tool's codes as they are, if compressed-tensors has their format."""
    keys = {"format": stored.format, "strategy": stored.strategy, "group_size": stored.group_size}
    keys |= {"method": "mse", "activation_bits": 8 if stored.definition.element == "e4m3" else 16}
    keys |= {"signed_scales": False} if stored.admits_signed_scales else {}
    try:
        group = _group(keys | ({} if stored.symmetric else {"symmetric": False}), "", "schemes")
    except InputError:
        return None
    scheme = group.target()
    return group if scheme and scheme.weights_only == stored.weights_only else None


def divides(scheme: Scheme, module: Module) -> bool:
    """Whether the module's rows fill whole groups and whole packed words."""
    return scheme.divides(module.shape[1])
