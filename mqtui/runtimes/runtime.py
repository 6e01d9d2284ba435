"""The description of a runtime, and the findings that its checks report."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from mqtui.checkpoint.checkpoint import module_sets_text
from mqtui.checkpoint.matching import Priority
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.schemes import Scheme

Status = Literal["loads", "unknown", "refuses", "loads wrong"]
Basis = Literal["computed", "tried", "read", "installed"]
"""Its logits were compared, tiny models were loaded in it, its source was only read, or the user's own
installation loaded this very model."""


class Finding(NamedTuple):
    """A reason why a runtime may not load a checkpoint."""

    status: Status
    reason: str
    remedy: str
    module: str | None = None
    gpus: tuple[float, ...] | None = None
    """The compute capabilities to which it applies, or None for all."""
    is_reported: bool = False
    """Whether the serving assessment already reports it, so that it is not reported twice."""


def finding_for(
    weights: Iterable[WeightSet],
    status: Status,
    reason: str,
    remedy: str,
    gpus: tuple[float, ...] | None = None,
) -> Iterator[Finding]:
    """One finding for all these modules, if there are any. `reason` is a plural predicate of them."""
    if found := list(weights):
        names = module_sets_text(weights.modules for weights in found)
        if len(found) == len(found[0].modules) == 1:
            names = f"the weights of {names}"
        yield Finding(status, f"{names} {reason}", remedy, found[0].name, gpus)


def quantized(inventory: Inventory, test: Callable[[WeightSet, Scheme], object]) -> list[WeightSet]:
    return [weights for weights, scheme in inventory.quantized if test(weights, scheme)]


Check = Callable[[Inventory], Iterable[Finding]]


class Runtime(NamedTuple):
    name: str
    version: Callable[[], str]
    basis: Basis
    priority: Priority
    """How it chooses among targets that overlap."""
    gpus: tuple[float, ...]
    """The compute capabilities that get a verdict each. It is empty if the runtime needs no GPU."""
    model_checks: tuple[Check, ...]
    """These run on every checkpoint."""
    quantization_checks: tuple[Check, ...]
    """These run only on a checkpoint in compressed-tensors' format."""
    container: str = COMPRESSED_TENSORS
    """The container that it reads."""
    min_version: Callable[[Inventory], str] | None = None
    """The oldest release known to read a checkpoint. By default that is `version`, the only one examined."""
    is_computed: Callable[[Inventory, float | None], bool] | None = None
    """Whether its logits were compared for such a checkpoint, on a GPU of this capability if one is named."""
    computes_signed_scales: bool = False
    """Whether its logits were right with negative scales, in every scheme that admits them and loads."""
    draft_check: Callable[[Inventory], list[Finding] | None] | None = None
    """What only its draft model needs of a whole checkpoint, or None for one without an MTP head."""
