"""What a preset's transforms will change, found from the headers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import Problem
from mqtui.plan.entries import ModulePlan
from mqtui.preset.methods import TRANSFORMS


@dataclass(frozen=True)
class TransformPlan:
    """A transform's planner may add whatever its work needs to know."""

    changed: tuple[str, ...] = ()
    """The tensors that change although they are not quantized."""
    problems: tuple[Problem, ...] = ()


Planner = Callable[[Checkpoint, Collection[str], Collection[str], Collection[str]], TransformPlan]
"""It gets the names of the modules that ask for the transform, that are quantized, and that are decoded."""


def plan_transforms(checkpoint: Checkpoint, entries: Sequence[ModulePlan]) -> dict[str, TransformPlan]:
    plans = {}
    for transform in dict.fromkeys(entry.transform for entry in entries if entry.transform):
        selected = {name for entry in entries if entry.transform == transform for name in entry.names}
        quantized = {name for entry in entries if entry.action == "quantize" for name in entry.names}
        decoded = {name for entry in entries if entry.action == "decode" for name in entry.names}
        planner: Planner = resolve_name(TRANSFORMS[transform].planner)
        plans[transform] = planner(checkpoint, selected, quantized, decoded)
    return plans
