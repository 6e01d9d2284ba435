"""A checkpoint, stored or only planned, reduced to what the runtimes' checks read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.matching import SORTED, Matching, Priority
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import fused_siblings, text_config
from mqtui.containers.container import WeightSet
from mqtui.errors import errors_in
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.schemes import Scheme


@dataclass(frozen=True, eq=False)
class Inventory:
    config: dict[str, Any]
    matching: Matching
    modules: Sequence[WeightSet]
    is_damaged: bool = False
    """Whether its files are incomplete, or contradict each other."""
    ranks: int = 1
    """The tensor-parallel size."""
    container: str = COMPRESSED_TENSORS

    @staticmethod
    @lru_cache(maxsize=1)  # verifying needs it twice, and it takes a while for many experts
    def stored(checkpoint: Checkpoint) -> "Inventory":
        alike: dict[object, list[Module]] = defaultdict(list)
        matching = checkpoint.matching
        for position, module_set in enumerate(checkpoint.module_sets):
            if module_set[0].slice:
                alike[module_set[0].slice.stacked] = [module_set[0].slice.stacked]
            else:
                for module in module_set:
                    groups = (hit.group.name for hit in matching.hits.get(module.name, ()))
                    alike[position, module.name in matching.ignored, *groups].append(module)
        modules = [WeightSet(tuple(like), like[0].scheme) for like in alike.values()]
        is_damaged = bool(errors_in(checkpoint.file_problems))
        return Inventory(checkpoint.config, matching, modules, is_damaged, container=checkpoint.container)

    @cached_property
    def main(self) -> "Inventory":
        """Without the MTP head, which only speculative decoding loads."""
        own = [weights for weights in self.modules if not weights.module.place.mtp]
        return self if len(own) == len(self.modules) else replace(self, modules=own)

    @cached_property
    def mtp(self) -> "Inventory":
        return replace(self, modules=[weights for weights in self.modules if weights.module.place.mtp])

    @cached_property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @property
    def architecture(self) -> str:
        """The class that servers build."""
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @cached_property
    def dtype(self) -> str:
        text = text_config(self.config)
        return str(text.get("dtype") or text.get("torch_dtype"))

    @property
    def is_tied(self) -> bool:
        return bool(
            self.config.get("tie_word_embeddings", text_config(self.config).get("tie_word_embeddings"))
        )

    @cached_property
    def weights(self) -> list[WeightSet]:
        """The modules that have a weight matrix, which leaves out norms and the like."""
        return [weights for weights in self.modules if weights.module.kind != "other"]

    @cached_property
    def quantized(self) -> list[tuple[WeightSet, Scheme]]:
        return [(weights, weights.scheme) for weights in self.weights if weights.scheme]

    @cached_property
    def by_name(self) -> dict[str, WeightSet]:
        return {weights.name: weights for weights in self.weights}

    def usual_siblings(self, weights: WeightSet) -> list[WeightSet]:
        """The fused set that most servers put these in. Routed experts fall under `in_mixed_layer`."""
        names = () if weights.is_routed else fused_siblings(weights.name)
        return [self.by_name[name] for name in names if name in self.by_name]

    @cached_property
    def _expert_schemes(self) -> dict[str, set[Scheme | None]]:
        schemes = defaultdict(set)
        for weights in self.weights:
            if weights.is_routed:
                schemes[weights.name.rpartition(".experts.")[0]].add(weights.scheme)
        return schemes

    def in_mixed_layer(self, weights: WeightSet) -> bool:
        return weights.is_routed and len(self._expert_schemes[weights.name.rpartition(".experts.")[0]]) > 1

    def all_misread(self, priority: Priority) -> list[WeightSet]:
        """Unless targets overlap, all priorities give the same answer, which is then found only once."""
        return _all_misread(self, priority if self._has_overlaps else SORTED)

    @cached_property
    def _has_overlaps(self) -> bool:
        return any(len(hits) > 1 for hits in self.matching.hits.values())

    def misread(self, weights: WeightSet, priority: Priority = SORTED) -> bool:
        """Whether matching by this priority gives the modules another scheme than their tensors have."""
        for module in {weights.modules[0], weights.modules[-1]}:
            hit = self.matching.winner(module.name, priority)
            # A class target takes a router only where that is a linear layer, which headers do not show.
            unsure = module.tied or module.is_stacked or module.kind in ("router", "unknown", "conv1d")
            if hit and hit.is_class and unsure and not weights.scheme:
                continue
            if (hit.group.scheme if hit else None) != weights.scheme:
                return True
        return False

    def is_unlisted(self, weights: WeightSet) -> bool:
        """A linear layer that the config neither targets nor ignores."""
        listed = weights.name in self.matching.ignored or weights.name in self.matching.hits
        module = weights.module
        return module.kind == "linear" and not (listed or module.is_stacked or module.role == "lm_head")


@lru_cache(maxsize=2)
def _all_misread(inventory: Inventory, priority: Priority) -> list[WeightSet]:
    return [weights for weights in inventory.weights if inventory.misread(weights, priority)]
