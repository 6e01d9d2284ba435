"""Write a set of modules as a few regexes that take exactly those, under any runtime's names.

Each regex tolerates any prefix and ends in `$`. Runtime aliases and fused names sit inside the same
regex as a real name, because TensorRT-LLM rejects a target that matches nothing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import dropwhile
from typing import Any

from mqtui.checkpoint.renames import DRAFT_LAYER, WRAPPERS, is_draft, part_alias, vllm_class, vllm_names
from mqtui.checkpoint.roles import FUSED_SETS, without_expert
from mqtui.text import natural_key

Names = tuple[str, ...]
"""The names of the modules in one module set."""

_ANY_PREFIX = r"(.*\.)?"
_NUMBERED = re.compile(r"(.+?)\.(\d+)\.(.+)", re.DOTALL)
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)", re.DOTALL)


def _either(options: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else f"({'|'.join(distinct)})"


def _split(name: str) -> tuple[str, ...]:
    """A numbered name's stack, layer and the rest."""
    found = _NUMBERED.fullmatch(name)
    assert found
    return found.groups()


def _by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    leaves: dict[str, list[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        leaves.setdefault(parent, []).append(leaf)
    return leaves


class TargetWriter:
    def __init__(self, module_sets: Iterable[Names], config: dict[str, Any]) -> None:
        """`module_sets` holds the name of every module that a target could wrongly take."""
        self._model_type = str(config.get("model_type", ""))
        self._config = config
        self._is_draft = is_draft(config)
        self._expert_counts: Counter[str] = Counter()
        for names in module_sets:
            self._expert_counts[without_expert(names[0])] += len(names)
        self._names = list(self._expert_counts)
        self._stacks = {found[1] for name in self._names if (found := _NUMBERED.fullmatch(name))}
        self._leaves_under = _by_parent(self._names)
        self._tails: dict[tuple[str, ...], str] = {}
        self._cached_targets = lru_cache(maxsize=16)(self._targets)  # an edit leaves most sets as they were

    def write_ignored(self, module_sets: Iterable[Names]) -> list[str]:
        """Some runtimes build a layer that is stored in a wrapper, as `q_proj.linear` is, without it."""
        return [
            own.replace(r"\.linear$", r"(\.linear)?$") for own in self._cached_targets(tuple(module_sets))
        ]

    def write_group(self, module_sets: Sequence[Names]) -> list[str]:
        """The targets also match the classes of the layers that vLLM builds without a name."""
        *targets, last = self._cached_targets(tuple(module_sets))
        classes = {vllm_class(names[0], self._config) for names in module_sets}
        return [*targets, last + "".join(f"|{name}$" for name in classes if name)]

    def _targets(self, module_sets: Sequence[Names]) -> list[str]:
        members: dict[str, list[str]] = defaultdict(list)
        for module_set in module_sets:
            members[without_expert(module_set[0])] += module_set
        targets = []
        siblings: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in sorted(members, key=natural_key):
            if _NUMBERED.fullmatch(name):
                siblings[name.rpartition(".")[0], self._experts(name, members[name])].append(name)
            else:
                targets.append(self._unnumbered(name))
        layers: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for (_, experts), names in siblings.items():
            stack, layer, _ = _split(names[0])
            other_stack, other_layer, _ = _split(vllm_names(names[0], self._config)[-1])
            numbers = [r"\d+"] if self._is_draft else [layer, other_layer]
            # Most layers repeat an earlier one.
            stored = self._leaves_under[names[0].rpartition(".")[0]]
            key = (stack, experts, *(name[len(stack) + len(layer) + 2 :] for name in names), "", *stored)
            if key not in self._tails:
                self._tails[key] = self._tail(names, experts)
            layers[stack, other_stack.rpartition(".")[2], self._tails[key]] += numbers
        for (stack, renamed, tail), numbers in layers.items():
            targets.append(rf"re:{self._stack(stack, renamed)}\.{_either(numbers)}\.{tail}$")
        return targets

    def _part(self, part: str) -> str:
        if part == DRAFT_LAYER:
            return rf"({part}|layers\.\d+)"
        return _either(map(re.escape, self._with_aliases([part])))

    def _with_aliases(self, parts: list[str]) -> list[str]:
        return [*parts, *filter(None, (part_alias(part, self._model_type) for part in parts))]

    def _experts(self, first: str, names: list[str]) -> str:
        """A regex for the numbers of these experts; nothing for any other module."""
        if not _EXPERT.fullmatch(first):
            return ""
        if len(names) == self._expert_counts[first]:
            return r"\d+"
        return _either(sorted((found[2] for name in names if (found := _EXPERT.fullmatch(name))), key=int))

    def _tail(self, siblings: list[str], experts: str) -> str:
        """Everything after the layer's number, for the stored names and for vLLM's."""
        ((parent, leaves),) = _by_parent(siblings).items()
        stored = (f"{parent}.{leaf}" for leaf in self._with_fused(leaves, self._leaves_under[parent]))
        paths = _by_parent(_split(alias)[2] for name in stored for alias in vllm_names(name, self._config))
        return _either(
            self._path(path, experts) + _either(map(re.escape, own)) for path, own in paths.items()
        )

    def _path(self, path: str, experts: str) -> str:
        parts = path.split(".") if path else []
        pieces = [self._part(part) for part in parts]
        if experts and "experts" in parts[:-1]:
            pieces[parts.index("experts") + 1] = experts
        return "".join(piece + r"\." for piece in pieces)

    def _with_fused(self, leaves: list[str], stored: list[str]) -> list[str]:
        """Add each fused set of which no stored part is left out, with the parts that only runtimes build.

        A layer that shares its values stores no `v_proj`, yet a server asks about one.
        """
        names = self._with_aliases(leaves)
        elsewhere = set(self._with_aliases(stored)) - set(names)
        for fused, parts in FUSED_SETS.items():
            if set(parts) & set(names) and not elsewhere & {*parts, fused}:
                names += [*parts, fused]
        return names

    def _stack(self, stack: str, renamed: str) -> str:
        """`layers` or vLLM's word for it, qualified to tell it from a tower's or an MTP block's."""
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
        return guard + _ANY_PREFIX + marks + _either(map(re.escape, (word, renamed)))

    def _unnumbered(self, name: str) -> str:
        tail = list(dropwhile(WRAPPERS.__contains__, name.split("."))) or [name]
        ending = "." + ".".join(tail)
        shared = any(f".{other}".endswith(ending) for other in self._names if other != name)
        parts = name.split(".") if shared else tail
        return "re:" + ("" if shared else _ANY_PREFIX) + r"\.".join(map(self._part, parts)) + "$"
