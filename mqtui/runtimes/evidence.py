"""What a runtime did with tiny models: the tables that benchmarks/matrix.py writes, and how they are read.

A table has two axes, so that it stays small. `kernels` tells which of all the schemes each kind of module
takes, in a reference family. `families` tells which of its layers each family takes in the main schemes.
Outcomes are strings with a letter for each GPU. benchmarks/matrix_logits.py adds what vLLM then computed,
and matrix_draft.py what its draft model made of an MTP head.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from mqtui.checkpoint.module import Module
from mqtui.checkpoint.renames import WRAPPERS
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import WeightSet
from mqtui.formats.format import PACKED
from mqtui.formats.schemes import SHORTHANDS, Scheme, make_scheme
from mqtui.runtimes.gpus import native_capability
from mqtui.runtimes.runtime import Finding, Status, finding_for
from mqtui.text import template

TABLES = Path(__file__).with_name("tables")
LETTERS: dict[Status, str] = {"refuses": "n", "loads wrong": "w", "unknown": "?", "loads": "y"}
NOT_TRIED = "-"
DRAFT_GPU = 9.0
"""Draft models are tried only here: their kernels are those of the family's other layers."""
EXPERTS, HEAD, EMBEDDING, DENSE = "experts", "lm_head", "embedding", "dense"

_STATUSES: dict[str, Status] = {
    NOT_TRIED: "unknown",
    **{letter: status for status, letter in LETTERS.items()},
}
_WORST_LETTER_FIRST = "nw?-y"
REASONS = {
    "refuses": "raise an error in {}",
    "loads wrong": "give wrong results in {}, without an error",
    "unknown": "are unconfirmed in {}",
}
_REGULAR_PARTS = ("attention", "mlp", "moe.shared")
COMPUTED_PARTS = (*_REGULAR_PARTS, "moe.routed", HEAD, EMBEDDING)
"""The parts of a model that are quantized when logits are compared."""
_NAMED = {name: make_scheme(*shorthand) for name, shorthand in SHORTHANDS.items()}
FAMILY_SCHEMES = (
    *_NAMED.values(),
    *(replace(_NAMED[name], strategy="channel", group_size=None) for name in ("W4A16", "W8A16")),
)
"""Each table names the subset of these schemes in which its families were tried."""
_LAYER = re.compile(r".*?\.\d+\.(?=.)")


def kind_of(module: Module) -> str:
    """Classify a module by the set of kernels that runtimes use for it."""
    if module.kind == "embedding":
        return EMBEDDING
    return {"moe.routed": EXPERTS, "lm_head": HEAD}.get(module.role or "", DENSE)


def part_of(module: Module) -> str:
    return module.role or module.kind


def split_layer(name: str) -> tuple[str, str]:
    """Split a name after its layer number, as in `model.layers.3.` and `mlp.up_proj`."""
    layer = _LAYER.match(name)
    return (layer[0], name[layer.end() :]) if layer else ("", name)


@lru_cache(maxsize=16384)
def short_name(module: Module) -> str:
    """The module's name without its prefix and layer number, by which the tables list it."""
    if (kind := kind_of(module)) in (EXPERTS, HEAD):
        return kind
    rest = ".".join(dropwhile(WRAPPERS.__contains__, split_layer(module.name)[1].split(".")))
    return ("vision:" if module.role == "vision" else "") + template(rest)


class DraftResults(NamedTuple):
    """What a family's draft model did with a tiny MTP head."""

    modules: list[str]
    """The short names of the head's modules that an ordinary layer does not have."""
    needs: list[str]
    """Those of them without which it does not load whole."""
    outcomes: dict[str, str]
    """For the block, each such matrix and each module that it shares, a letter for each of the schemes."""


@dataclass(frozen=True)
class FamilyResults:
    """One model family's row in a table."""

    architecture: str
    lacks: bool = False
    """The runtime has no class for the architecture."""
    control: str = ""
    """The outcomes of the unquantized model."""
    layers: dict[str, list[str]] = field(default_factory=dict)
    """By `part_of`, the layers that were tried: each is the short names of the modules that it joins."""
    failures: list[dict[str, Any]] = field(default_factory=list)
    kv_cache: str = ""
    computed: str = ""
    """For each of the table's schemes, whether logits were compared. It is empty if the control failed."""
    logit_failures: list[dict[str, Any]] = field(default_factory=list)
    """The layers that load, but whose forward pass raises or is wrong."""
    draft: dict[str, Any] = field(default_factory=dict)
    """The fields of `DraftResults`, if an MTP head was tried."""

    @cached_property
    def fused(self) -> dict[str, list[str]]:
        """For each short name that was tried, those of its whole layer."""
        layers = (layer.split() for layers in self.layers.values() for layer in layers)
        return {name: layer for layer in layers for name in layer}

    def outcomes(self, name: str, part: str, scheme: str) -> list[str] | None:
        """The outcomes of each failure of this layer in this scheme, or None if it was not tried.

        A layer that the tiny model lacks inherits the failures of all layers with the same role.
        """
        if name in self.fused:
            layers = {self.fused[name][0]}
        elif part in _REGULAR_PARTS and part in self.layers:
            layers = {layer.split()[0] for layer in self.layers[part]}
        else:
            return [] if part == "mtp" else None  # `draft` has the outcomes of an MTP head's own layers
        return [
            failure["outcomes"]
            for failure in (*self.failures, *self.logit_failures)
            if layers.intersection(failure["layers"]) and {scheme, "*"}.intersection(failure["schemes"])
        ]


class Evidence:
    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._closest_tried_schemes = cache(self._find_closest_tried_schemes)

    @cached_property
    def _table(self) -> dict[str, Any]:
        return dict(json.loads((TABLES / f"{self._runtime}.json").read_bytes()))

    def version(self) -> str:
        return str(self._table["version"])

    @cached_property
    def families(self) -> dict[str, FamilyResults]:
        return {name: FamilyResults(**row) for name, row in self._table["families"].items()}

    def implemented(self, model_type: str) -> FamilyResults | None:
        """The results of a family that was tried, unless the runtime has no class for it."""
        family = self.families.get(model_type)
        return family if family and not family.lacks else None

    def kernel(self, kind: str, scheme: str, dtype: str = "bfloat16") -> str:
        """The outcomes of a scheme, by its label, in the reference family."""
        kernels = self._table["kernels"]
        return str(kernels.get(dtype, kernels["bfloat16"])[kind].get(scheme, NOT_TRIED * len(self._gpus)))

    @property
    def _gpus(self) -> list[Any]:
        return list(self._table["gpus"])

    def findings(self, outcomes: str, reason: str, remedy: str) -> Iterator[Finding]:
        """Yield a finding for each status among the outcomes, except "loads"."""
        for status, gpus in self._by_status(outcomes):
            yield Finding(status, reason, remedy, gpus=gpus)

    def _by_status(self, outcomes: str) -> Iterator[tuple[Status, tuple[float, ...] | None]]:
        statuses = [_STATUSES[letter] for letter in outcomes]
        for status in dict.fromkeys(statuses):
            gpus = tuple(gpu for gpu, own in zip(self._gpus, statuses, strict=True) if own == status)
            if status != "loads":
                yield status, None if len(gpus) == len(statuses) else gpus

    def check(self, inventory: Inventory, kind: Callable[[Module], str] = kind_of) -> Iterator[Finding]:
        """Look up every quantized module in the table."""
        family = self.implemented(inventory.model_type)
        sets_by_key: dict[tuple[str, str, str, Scheme, str], list[WeightSet]] = defaultdict(list)
        for weights, scheme in inventory.quantized:
            module = weights.module
            if module.kind != "conv1d":
                key = short_name(module), part_of(module), kind(module), scheme, weights.storage
                sets_by_key[key].append(weights)
        faults: dict[tuple[str, str, str], list[WeightSet]] = defaultdict(list)
        for (name, part, own_kind, scheme, storage), sets in sets_by_key.items():
            layer = _LayerKey(family, name, part, own_kind, inventory.dtype)
            outcomes = self._outcomes(layer, scheme, storage)
            if set(outcomes) != {"y"}:
                remedy = self._remedy(layer, scheme, {weights.module.shape[-1] for weights in sets})
                faults[outcomes, scheme.label, remedy] += sets
        for (outcomes, label, remedy), sets in faults.items():
            for status, gpus in self._by_status(outcomes):
                yield from finding_for(sets, status, REASONS[status].format(label), remedy, gpus)

    def is_computed(self, inventory: Inventory, gpu: float | None) -> bool:
        """Whether logits were compared in each of these very schemes, and in this family in the closest."""
        family, reference = self.implemented(inventory.model_type), self._table.get("computed")
        if not (reference and family and family.computed) or gpu not in (None, *reference["gpus"]):
            return False
        if inventory.ranks > 1 or inventory.matching.declared.kv_cache:
            return False
        served = [(own.module, scheme) for own, scheme in inventory.quantized]
        if any(part_of(module) not in COMPUTED_PARTS for module, _ in served):
            return False
        letters = dict(zip(self._table["schemes"], family.computed, strict=True))
        return all(
            scheme.label in reference["schemes"]
            and all(letters[label] == "y" for label in self._closest_tried_schemes(kind, scheme, gpu or 8.0))
            for kind, scheme in {(kind_of(module), scheme) for module, scheme in served}
        )

    def closest(self, outcomes: str, kind: str, scheme: Scheme) -> Status:
        """From a letter for each of the table's schemes, the worst status of those most like this one."""
        letters = dict(zip(self._table["schemes"], outcomes, strict=False))
        own = (
            letters.get(label, NOT_TRIED) for label in self._closest_tried_schemes(kind, scheme, DRAFT_GPU)
        )
        return _STATUSES[min(own, key=_WORST_LETTER_FIRST.index, default=NOT_TRIED)]

    def _outcomes(self, layer: "_LayerKey", scheme: Scheme, storage: str) -> str:
        """The worse of the kernel's outcome and the family's, on each GPU."""
        is_usual = scheme == _as_written(scheme) and (storage == scheme.storage or not scheme.is_integer)
        letters = list(self.kernel(layer.kind, scheme.label if is_usual else "", layer.dtype))
        if not layer.family:
            return "".join(letters)
        tried_gpus = self._table["family_gpus"]
        for index, gpu in enumerate(self._gpus):
            if letters[index] != "y":
                continue
            column = max(0, sum(gpu is None or tried <= gpu for tried in tried_gpus) - 1)
            if gpu and tried_gpus[column] < native_capability(scheme) <= gpu:  # FP8 on Ada is as on Hopper
                column += 1
            closest = self._closest_tried_schemes(layer.kind, scheme, tried_gpus[column])
            own = [] if closest else [NOT_TRIED]
            for label in closest:
                failures = layer.family.outcomes(layer.name, layer.part, label)
                own += [NOT_TRIED] if failures is None else [outcomes[column] for outcomes in failures]
            letters[index] = min(own, key=_WORST_LETTER_FIRST.index, default="y")
        return "".join(letters)

    def _find_closest_tried_schemes(self, kind: str, scheme: Scheme, gpu: float | None) -> set[str]:
        """Of the schemes that families were tried in, the one whose tensors are most like this one's.

        Zero points were tried only in groups, so they bring in that scheme too.
        """
        tried = [
            other
            for other in FAMILY_SCHEMES
            if other.label in self._table["schemes"]
            if self.kernel(kind, other.label)[self._gpus.index(gpu)] == "y"
        ]
        likenesses = [scheme] if scheme.symmetric else [scheme, replace(scheme, strategy="group")]
        return {min(tried, key=partial(_layout_differences, like)).label for like in likenesses if tried}

    def _remedy(self, layer: "_LayerKey", scheme: Scheme, widths: set[int]) -> str:
        """Suggest the named scheme closest in size that loads on every GPU that was tried."""
        columns = [self._gpus.index(gpu) for gpu in self._table["family_gpus"]]
        for name, other in sorted(_NAMED.items(), key=lambda named: _size_distance(scheme, named[1])):
            outcomes = self._outcomes(layer, other, other.storage)
            if all(outcomes[column] == "y" for column in columns) and all(map(other.divides, widths)):
                return f"Use {name} for them"
        return "Leave them unquantized"


class _LayerKey(NamedTuple):
    family: FamilyResults | None
    name: str
    part: str
    kind: str
    dtype: str


def _as_written(scheme: Scheme) -> Scheme:
    """The scheme that mqtui writes under the same label. Another tool's may differ in the rest."""
    is_dynamic = scheme.input_scale_name != "input_scale"
    settings = scheme.activation_bits, scheme.strategy, scheme.group_size, scheme.symmetric, is_dynamic
    return make_scheme(scheme.format, *settings)


def _layout_differences(scheme: Scheme, other: Scheme) -> tuple[bool, ...]:
    """A sort key, in which the differences that change the stored tensors most come first."""
    return (
        (scheme.storage == PACKED) != (other.storage == PACKED),
        scheme.scale_type != other.scale_type,
        scheme.is_integer != other.is_integer,
        scheme.strategy != other.strategy,
        scheme.symmetric != other.symmetric,
        scheme.input_scale_name != other.input_scale_name,
        scheme.activation_bits != other.activation_bits,
        scheme.bits != other.bits,
    )


def _size_distance(scheme: Scheme, other: Scheme) -> tuple[int, ...]:
    """A sort key that prefers the same bit width. Ties go to the earlier shorthand."""
    return (
        abs(scheme.bits - other.bits),
        other.input_scale_name is not None,
        scheme.is_integer != other.is_integer,
        scheme.scale_type != other.scale_type,
        scheme.activation_bits != other.activation_bits,
    )
