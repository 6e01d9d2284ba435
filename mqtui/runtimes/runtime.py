"""What describes a runtime, and what it can find against a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import cohorts_text
from mqtui.checkpoint.matching import Priority
from mqtui.formats.schemes import Scheme
from mqtui.runtimes.inventory import Inventory, WeightSet
from mqtui.runtimes.oracle import Status


class Finding(NamedTuple):
    status: Status
    reason: str
    remedy: str
    module: str | None = None
    gpus: tuple[float, ...] | None = None
    """The capabilities on which it holds, if not on all."""
    is_reported: bool = False
    """It restates a problem of the target's, which holds whatever the runtime."""


def about(
    weights: Iterable[WeightSet],
    status: Status,
    reason: str,
    remedy: str,
    gpus: tuple[float, ...] | None = None,
) -> Iterator[Finding]:
    """One finding for all these modules, if there are any. `reason` follows their names in a sentence."""
    if found := list(weights):
        names = cohorts_text(weights.modules for weights in found)
        yield Finding(status, f"{names} {reason}", remedy, found[0].name, gpus)


def quantized(inventory: Inventory, test: Callable[[WeightSet, Scheme], object]) -> list[WeightSet]:
    return [weights for weights, scheme in inventory.quantized if test(weights, scheme)]


Check = Callable[[Inventory], Iterable[Finding]]


class Runtime(NamedTuple):
    name: str
    version: Callable[[], str]
    is_tried: bool
    """Whether its verdicts come from running its loader, or only from reading its source."""
    priority: Priority
    """How it chooses among targets that overlap."""
    gpus: tuple[float, ...]
    """The capabilities that its findings tell apart; none if it needs no GPU."""
    model_checks: tuple[Check, ...]
    """For any checkpoint."""
    quantization_checks: tuple[Check, ...]
    """For one that is in compressed-tensors' format."""
