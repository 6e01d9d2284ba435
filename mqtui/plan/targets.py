"""Write a set of modules as a few regexes that take exactly those, under any runtime's names.

Each regex tolerates any prefix and ends in `$`. Runtime aliases and fused names sit inside the same
regex as a real name, because TensorRT-LLM rejects a target that matches nothing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import dropwhile

from mqtui.checkpoint.renames import WRAPPERS, part_alias
from mqtui.checkpoint.roles import FUSED_SETS, without_expert
from mqtui.text import natural_key

_ANY_PREFIX = r"(.*\.)?"
_NUMBERED = re.compile(r"(.+?)\.(\d+)\.(.+)", re.DOTALL)
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)", re.DOTALL)


def _either(options: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else f"({'|'.join(distinct)})"


class TargetWriter:
    def __init__(self, cohorts: Iterable[Sequence[str]], model_type: str) -> None:
        """`cohorts` holds the name of every module that a target could wrongly take."""
        self._model_type = model_type
        self._expert_counts: Counter[str] = Counter()
        for names in cohorts:
            self._expert_counts[without_expert(names[0])] += len(names)
        self._names = list(self._expert_counts)
        self._stacks = {found[1] for name in self._names if (found := _NUMBERED.fullmatch(name))}

    def write(self, cohorts: Iterable[Sequence[str]]) -> list[str]:
        members: dict[str, list[str]] = defaultdict(list)
        for names in cohorts:
            members[without_expert(names[0])] += names
        targets = []
        leaves: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for name in sorted(members, key=natural_key):
            if found := _NUMBERED.fullmatch(name):
                stack, layer, rest = found.groups()
                leaves[stack, layer, self._path(rest, members[name], name)].append(rest.rpartition(".")[2])
            else:
                targets.append(self._unnumbered(name))
        layers: dict[tuple[str, str], list[str]] = defaultdict(list)
        for (stack, layer, path), own in leaves.items():
            layers[stack, path + self._leaves(own)].append(layer)
        for (stack, tail), numbers in layers.items():
            targets.append(rf"re:{self._stack(stack)}\.{_either(numbers)}\.{tail}$")
        return targets

    def _part(self, part: str) -> str:
        return _either(map(re.escape, filter(None, (part, part_alias(part, self._model_type)))))

    def _path(self, rest: str, names: list[str], first: str) -> str:
        """Everything between the layer's number and the leaf, with its closing dot."""
        parts = rest.split(".")[:-1]
        pieces = [self._part(part) for part in parts]
        if "experts" in parts[:-1] and _EXPERT.fullmatch(first):
            whole = len(names) == self._expert_counts[first]
            numbers = (found[2] for name in names if (found := _EXPERT.fullmatch(name)))
            pieces[parts.index("experts") + 1] = r"\d+" if whole else _either(sorted(numbers, key=int))
        return "".join(piece + r"\." for piece in pieces)

    def _leaves(self, leaves: list[str]) -> str:
        names = [*leaves, *filter(None, (part_alias(leaf, self._model_type) for leaf in leaves))]
        names += [fused for fused, parts in FUSED_SETS.items() if set(parts) <= set(names)]
        return _either(map(re.escape, names))

    def _stack(self, stack: str) -> str:
        """`layers`, qualified just enough to tell it from the `layers` of a tower or an MTP block."""
        *parents, word = stack.split(".")
        required, forbidden = set(), set()
        for rival in self._stacks - {stack}:
            *others, other_word = rival.split(".")
            if other_word != word:
                continue
            if own := [part for part in parents if part not in others and part not in WRAPPERS]:
                required.add(own[0])
            elif theirs := [part for part in others if part not in parents and part not in WRAPPERS]:
                forbidden.add(theirs[0])
            else:
                return re.escape(stack)
        guard = rf"(?!{_ANY_PREFIX}{_either(map(re.escape, sorted(forbidden)))}\.)" if forbidden else ""
        marks = "".join(
            rf"{re.escape(part)}\.{_ANY_PREFIX}" for part in dict.fromkeys(parents) if part in required
        )
        return guard + _ANY_PREFIX + marks + re.escape(word)

    def _unnumbered(self, name: str) -> str:
        tail = list(dropwhile(WRAPPERS.__contains__, name.split("."))) or [name]
        ending = "." + ".".join(tail)
        shared = any(f".{other}".endswith(ending) for other in self._names if other != name)
        parts = name.split(".") if shared else tail
        return "re:" + ("" if shared else _ANY_PREFIX) + r"\.".join(map(self._part, parts)) + "$"
