"""A LoRA on experts. The adapter and its base may each have them stacked, or one by one."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count, takewhile
from typing import NamedTuple

from mqtui.checkpoint.adapter_base import Base
from mqtui.checkpoint.adapter_changes import Lora
from mqtui.checkpoint.adapter_names import StoredNames
from mqtui.checkpoint.families import is_interleaved
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.stacked_experts import unstack

_PROJECTION = re.compile(r"(.+\.experts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w[123])")
_UNSLOTH_PROJECTION = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)s\.(\d{1,9})")
"""Unsloth makes a linear layer of each matrix in gpt-oss's stacked tensors."""
_GATED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Part(NamedTuple):
    """A stored matrix that holds these rows of one expert of a bank."""

    name: str
    index_in_tensor: int
    rows: range


class Bank(NamedTuple):
    """The stored form of what a loaded model has as one parameter for all the experts of a layer."""

    shape: tuple[int, ...]
    """Of one expert, in the stored orientation."""
    experts: list[tuple[Part, ...]]
    is_stacked: bool


class StackedPart(NamedTuple):
    """Where one expert's projection lies in a stacked tensor."""

    name: str
    expert: int
    outputs: range
    is_transposed: bool


class ExpertNames(StoredNames):
    def __init__(self, tensors: Mapping[str, TensorInfo], base: Base) -> None:
        super().__init__(tensors, base.model_type)
        self._tensors, self._base = tensors, base
        self._stacked_parts = cache(self._parts_of)

    def is_parameter(self, name: str) -> bool:
        """Whether the loaded model has a parameter, and not a module, of this name."""
        found = self.find(name)
        is_module = found and found.endswith(".weight") and not name.endswith(".weight")
        return bool(self.bank(name) or (found and not is_module))

    def bank(self, parameter: str) -> Bank | None:
        if name := self.find(parameter):
            count_of_experts, *shape = self._tensors[name].shape or (0,)
            if len(shape) != 2 or not (".experts." in parameter or name.endswith("put_linear.weight")):
                return None
            experts: list[tuple[Part, ...]] = [
                (Part(name, expert, range(shape[0])),) for expert in range(count_of_experts)
            ]
            return Bank(tuple(shape), experts, is_stacked=True)
        owner, _, leaf = parameter.rpartition(".")
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        columns = [self._each_expert(owner, own) for own in leaves]
        shapes = {self._tensors[name].shape for names in columns for name in names}
        if len(shapes) != 1 or len(min(shapes)) != 2 or len(set(map(len, columns))) != 1:
            return None
        (height, width), parts = min(shapes), len(leaves)
        if is_interleaved(self._base.model_type):
            places = [range(at, parts * height, parts) for at in range(parts)]
        else:
            places = [range(at * height, (at + 1) * height) for at in range(parts)]
        experts = [
            tuple(Part(name, 0, rows) for name, rows in zip(names, places, strict=True))
            for names in zip(*columns, strict=True)
        ]
        return Bank((parts * height, width), experts, is_stacked=False)

    def _each_expert(self, owner: str, leaf: str) -> list[str]:
        names = (self.find(f"{owner}.{expert}.{leaf}.weight") or "" for expert in count())
        return list(takewhile(bool, names))

    def stacked_part(self, module: str) -> StackedPart | None:
        """The place of a module that is one expert's projection, if the base has its experts stacked."""
        if found := _UNSLOTH_PROJECTION.fullmatch(module):
            bank, expert = self.bank(found[1]), int(found[2])
            if bank and bank.is_stacked and expert < len(bank.experts):
                return StackedPart(bank.experts[expert][0].name, expert, range(bank.shape[1]), True)
        elif found := _PROJECTION.fullmatch(module):
            leaf = _GATED.get(found[3], found[3])
            name = self.find(f"{found[1]}.{leaf if leaf == 'down_proj' else 'gate_up_proj'}")
            return self._stacked_parts(name).get(f"{found[2]}.{leaf}") if name else None
        return None

    def _parts_of(self, name: str) -> dict[str, StackedPart]:
        stacked = self._base.modules.get(name.removesuffix(".weight"))
        is_known = stacked and stacked.is_stacked
        projections = (
            unstack(stacked, self._base.modules, self._base.model_type) if stacked and is_known else []
        )
        return {
            module.name.rpartition(".experts.")[2]: StackedPart(name, *module.slice[1:])
            for experts in projections
            for module in experts
            if module.slice
        }


def fits_bank(bank: Bank, factors: Mapping[str, TensorInfo], rank: int, is_transposed: bool) -> bool:
    outputs, inputs = bank.shape[::-1] if is_transposed else bank.shape
    ranks = rank * len(bank.experts)
    return {part: own.shape for part, own in factors.items()} == {"A": (ranks, inputs), "B": (outputs, ranks)}


def expert_loras(bank: Bank, lora: Lora, is_grouped: bool) -> Iterator[tuple[str, int, Lora]]:
    """Each stored matrix with its share of a bank's LoRA.

    An expert's rows of A lie together, but its columns of B alternate with the other experts', unless
    they are `is_grouped`.
    """
    ranks, step = lora.down.shape[0], len(bank.experts)
    for expert, parts in enumerate(bank.experts):
        together = range(expert * ranks // step, (expert + 1) * ranks // step)
        down = lora.down.take(together)
        up = lora.up.take(columns=together if is_grouped else range(expert, ranks, step))
        for name, index, rows in parts:
            if lora.is_transposed:
                yield name, index, lora._replace(up=up, down=down.take(columns=rows))
            else:
                yield name, index, lora._replace(up=up.take(rows), down=down)
