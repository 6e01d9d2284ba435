"""Stacked (3-D) expert weights, and the per-expert modules that they split into or are joined from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mqtui.checkpoint.families import Stacking, is_interleaved
from mqtui.checkpoint.module import Module, Slice
from mqtui.formats.tensors import Spec, Specs, Stored

STACKED_TENSOR = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(?:_(\w+))?")
"""These have no `.weight` suffix. Their other tensors end in `_bias`, `_blocks` and `_scales`."""

_PAIRS = ((".experts.gate_up_proj", ".experts.down_proj"), (".input_linear", ".output_linear"))


def is_stacked_name(name: str) -> bool:
    return any(name.endswith(pair) for pair in _PAIRS) and "shared" not in name


def unstack(stacked: Module, modules: Mapping[str, Module], model_type: str) -> list[tuple[Module, ...]]:
    """One tuple of experts for each projection in the stacked tensor; nothing if its layout is ambiguous."""
    pair = next(pair for pair in _PAIRS if stacked.name.endswith(pair))
    parent = stacked.name.removesuffix(pair[0]).removesuffix(pair[1])
    gate_up, down = modules.get(parent + pair[0]), modules.get(parent + pair[1])
    interleaved = is_interleaved(model_type)
    if not (gate_up and down and gate_up.is_stacked and down.is_stacked) or interleaved is None:
        return []
    # The two stacked tensors together settle the orientation: [2I, H] with [H, I], or [H, 2I] with [I, H].
    (count, first, second), down_shape = gate_up.shape, down.shape
    if down_shape == (count, second, first / 2):
        transposed, hidden, width = False, second, first // 2
    elif down_shape == (count, second / 2, first):
        transposed, hidden, width = True, first, second // 2
    else:
        return []
    if stacked is down:
        projections = {"down_proj": range(hidden)}
    elif interleaved:
        projections = {"gate_proj": range(0, 2 * width, 2), "up_proj": range(1, 2 * width, 2)}
    else:
        projections = {"gate_proj": range(width), "up_proj": range(width, 2 * width)}
    stored = stacked.stored._replace(shape=(hidden, width) if stacked is down else (width, hidden))
    return [
        tuple(
            Module(
                f"{parent}.experts.{expert}.{leaf}",
                stacked.tensors,
                stored,
                stacked.place,
                Slice(stacked, expert, rows, transposed),
            )
            for expert in range(count)
        )
        for leaf, rows in projections.items()
    ]


@dataclass(slots=True, eq=False, kw_only=True)
class Restacked(Module):
    """A stacked tensor that is not stored, but joined from a module for each expert. It has their tensors."""

    experts: tuple[tuple[Module, ...], ...]
    """For each expert, its gate and up projections, or its down projection."""
    stacking: Stacking

    @property
    def parts(self) -> tuple[Module, ...]:
        return tuple(module for expert in self.experts for module in expert)

    @property
    def is_bare(self) -> bool:
        return ".experts." in self.name

    @property
    def label(self) -> str:
        return self.experts[0][0].label

    @property
    def storage_fault(self) -> str | None:
        return next(filter(None, (module.storage_fault for module in self.parts)), None)

    def specs(self, dtype: str) -> Specs:
        count, outputs = len(self.experts), self.shape[2 if self.stacking.transposed else 1]
        bias = self.experts[0][0].tensors.get("bias")
        return {"weight": Spec(dtype, self.shape)} | (
            {"bias": Spec(bias.dtype, (count, outputs))} if bias else {}
        )


def restack(block: str, modules: Sequence[Module], stacking: Stacking) -> list[Restacked]:
    """The two stacked tensors of a block's experts; nothing unless all are whole, alike and gated."""
    by_name, count = {module.name: module for module in modules}, len(modules) // 3
    stacked = []
    for name, leaves in zip(stacking.names, (("gate_proj", "up_proj"), ("down_proj",)), strict=True):
        names = [[f"{block}.experts.{expert}.{leaf}" for leaf in leaves] for expert in range(count)]
        if len(modules) % 3 or not all(own in by_name for expert in names for own in expert):
            return []
        experts = tuple(tuple(by_name[own] for own in expert) for expert in names)
        forms = {(module.shape, module.other_parameters) for expert in experts for module in expert}
        ((rows, columns), others), *unlike = forms
        if unlike or others not in ((), ("bias",)):
            return []
        shape = (rows * len(leaves), columns)[:: -1 if stacking.transposed else 1]
        tensors = {
            own.name: own for expert in experts for module in expert for own in module.tensors.values()
        }
        stored, place = Stored((count, *shape)), modules[0].place
        stacked.append(
            Restacked(f"{block}.{name}", tensors, stored, place, experts=experts, stacking=stacking)
        )
    return stacked
