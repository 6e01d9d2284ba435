"""A checkpoint, stored or only planned, as a runtime would meet it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint, Cohort
from mqtui.checkpoint.declared import DeclaredGroup
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import fused_siblings, text_config
from mqtui.formats.schemes import Scheme
from mqtui.preset.selectors import REGEX_PREFIX


class Item(NamedTuple):
    """Like matrices with the scheme that their tensors have, whatever the config declares."""

    modules: Cohort
    scheme: Scheme | None
    storage: str | None

    @property
    def module(self) -> Module:
        return self.modules[0]

    @property
    def name(self) -> str:
        return self.modules[0].name

    @property
    def is_routed(self) -> bool:
        return self.modules[0].role == "moe.routed"


@dataclass(frozen=True, eq=False)
class Subject:
    config: dict[str, Any]
    matching: Matching
    items: list[Item]

    @classmethod
    def stored(cls, checkpoint: Checkpoint) -> "Subject":
        alike: dict[object, list[Module]] = defaultdict(list)
        matching = checkpoint.matching
        for position, cohort in enumerate(checkpoint.cohorts):
            if cohort[0].slice:
                alike[cohort[0].slice.bank] = [cohort[0].slice.bank]
            elif cohort[0].kind != "other":
                for module in cohort:
                    groups = (hit.group.name for hit in matching.hits.get(module.name, ()))
                    alike[position, module.name in matching.ignored, *groups].append(module)
        items = [Item(tuple(each), each[0].scheme, each[0].layout) for each in alike.values()]
        return cls(checkpoint.config, matching, items)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @property
    def hidden_size(self) -> int:
        size = text_config(self.config).get("hidden_size")
        return size if isinstance(size, int) else 0

    @property
    def is_fp32(self) -> bool:
        text = text_config(self.config)
        return (text.get("dtype") or text.get("torch_dtype")) == "float32"

    @property
    def is_tied(self) -> bool:
        return bool(
            self.config.get("tie_word_embeddings", text_config(self.config).get("tie_word_embeddings"))
        )

    @cached_property
    def _by_name(self) -> dict[str, Item]:
        return {item.name: item for item in self.items}

    def siblings(self, item: Item) -> list[Item]:
        """The item's fused set. Routed experts are held to the stricter rule of `in_mixed_bank`."""
        names = () if item.is_routed else fused_siblings(item.name)
        return [self._by_name[name] for name in names if name in self._by_name]

    @cached_property
    def _bank_schemes(self) -> dict[str, set[Scheme | None]]:
        schemes = defaultdict(set)
        for item in self.items:
            if item.is_routed:
                schemes[item.name.rpartition(".experts.")[0]].add(item.scheme)
        return schemes

    def in_mixed_bank(self, item: Item) -> bool:
        return item.is_routed and len(self._bank_schemes[item.name.rpartition(".experts.")[0]]) > 1

    def misread(self, item: Item, runtime: str) -> bool:
        """Whether the runtime's matching gives the module another scheme than its tensors have."""
        for module in (item.modules[0], item.modules[-1]):
            hit = self.matching.winner(module.name, runtime)
            # A class target takes a router only where that is a linear layer, which headers do not show.
            unsure = module.tied or module.is_bank or module.kind in ("router", "unknown", "conv1d")
            if hit and hit.is_class and unsure and not item.scheme:
                continue
            if (hit.group.scheme if hit else None) != item.scheme:
                return True
        return False

    def is_unlisted(self, item: Item) -> bool:
        """A linear layer that the config neither targets nor ignores."""
        listed = item.name in self.matching.ignored or item.name in self.matching.hits
        module = item.module
        return module.kind == "linear" and not (listed or module.is_bank or module.role == "lm_head")

    @cached_property
    def experts_group(self) -> DeclaredGroup | None:
        """The one group by which transformers decodes every routed expert."""
        groups = self.matching.declared.groups
        regexes = [
            [target for target in group.targets if target.startswith(REGEX_PREFIX)] for group in groups
        ]
        ranked = [
            *(group for group, own in zip(groups, regexes, strict=True) if "experts" in " ".join(own)),
            *(group for group, own in zip(groups, regexes, strict=True) if len(own) < len(group.targets)),
            *groups,
        ]
        return ranked[0] if ranked else None
