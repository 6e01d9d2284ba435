"""Which declared group a module falls in. Runtimes disagree once targets overlap."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mqtui.checkpoint.declared import Declared, DeclaredGroup
from mqtui.checkpoint.renames import runtime_names
from mqtui.checkpoint.roles import Kind
from mqtui.preset.selectors import REGEX_PREFIX, match_regex, regex_fault

CLASSES: dict[str, tuple[Kind, ...]] = {
    "Linear": ("linear", "gate", "compressor", "router", "unknown"),
    "Embedding": ("embedding",),
}


class Hit(NamedTuple):
    target: str
    group: DeclaredGroup

    @property
    def is_class(self) -> bool:
        return self.target in CLASSES


class Priority(NamedTuple):
    """How a runtime chooses among the targets that match a module."""

    text: str
    key: Callable[[Hit], Any]
    """The hit with the smallest key wins. Among equals, the first in the file does."""


SORTED = Priority(
    "exact names first, then regexes sorted as text, then classes",
    lambda hit: (hit.is_class, hit.target.startswith(REGEX_PREFIX), hit.target),
)
"""The priority that the compressed-tensors library uses."""
FILE_ORDER = Priority("the first match in file order, then classes", lambda hit: hit.is_class)


class Matching:
    """A declared config, matched against module names and the names that runtimes give them."""

    def __init__(self, declared: Declared, kinds: Mapping[str, Kind], model_type: str | None) -> None:
        """Without a `model_type`, only the names as given are matched."""
        self.declared = declared
        self._kinds = kinds
        self._known_as = {name: name for name in kinds}
        if declared.groups and model_type is not None:
            for name, kind in kinds.items():
                if kind != "other":
                    for alias in runtime_names(name, model_type):
                        self._known_as.setdefault(alias, name)
        self._names = frozenset(self._known_as)

        self.hits: dict[str, list[Hit]] = defaultdict(list)
        """Every matching target of a module, in file order."""
        self.unmatched: list[Hit] = []
        # A target that two groups repeat belongs to the last of them.
        targets = {target: group for group in declared.groups for target in group.targets}
        for hit in map(Hit._make, targets.items()):
            names = self._match(hit.target)
            if not names:
                self.unmatched.append(hit)
            for name in names:
                self.hits[name].append(hit)

        self.ignored = {name: entry for entry in reversed(declared.ignore) for name in self._match(entry)}
        """The entry that keeps each module dense. It names the module itself, never a parent."""
        self.not_converted = {
            name: entry for entry in declared.not_converted for name in self._match_below(entry)
        }

    def _match(self, entry: str) -> set[str]:
        if entry in CLASSES:
            return {name for name, kind in self._kinds.items() if kind in CLASSES[entry]}
        if entry.startswith(REGEX_PREFIX):
            found = frozenset() if regex_fault(entry) else match_regex(entry, self._names)
        elif self.declared.is_foreign and "*" in entry:
            found = frozenset(fnmatch.filter(self._names, entry))
        else:
            found = self._names & {entry}
        return {self._known_as[name] for name in found}

    def _match_below(self, entry: str) -> list[str]:
        if "*" in entry:
            return fnmatch.filter(self._kinds, f"*{entry}*")
        return [name for name in self._kinds if f".{entry}." in f".{name}."]

    def winner(self, name: str, priority: Priority = SORTED) -> Hit | None:
        """The target that applies to the module."""
        hits = self.hits.get(name)
        if not hits or name in self.ignored or self._kinds[name] == "other":
            return None
        return hits[0] if len(hits) == 1 else min(hits, key=priority.key)

    def dissent(self, name: str) -> Hit | None:
        """The target that wins by file order, if it has another scheme than compressed-tensors' choice."""
        winner, first = self.winner(name), self.winner(name, FILE_ORDER)
        return first if winner and first and first.group.scheme != winner.group.scheme else None

    def explain(self, name: str) -> str:
        """Which target won, and why."""
        if name in self.ignored:
            return f"ignored by {self.ignored[name]!r}"
        if name in self.not_converted:
            return f"under {self.not_converted[name]!r} of modules_to_not_convert"
        if not (winner := self.winner(name)):
            return "matched by no target"
        text = f"{winner.group.name} by target {winner.target!r}"
        if losers := [f"{hit.target!r} of {hit.group.name}" for hit in self.hits[name] if hit is not winner]:
            text += f", over {', '.join(losers)} ({SORTED.text})"
        if first := self.dissent(name):
            text += f"; vllm picks {first.group.name}, as sglang does ({FILE_ORDER.text})"
        return text
