"""Stacked experts as ordinary linear layers.

transformers stacks a layer's experts in 3-D parameters. One `nn.Linear` per projection lets experts be
observed, quantized and kept packed like every other module.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mqtui.errors import InputError

# Families that store one module per expert name its projections in either of two ways.
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
STACKED_PARAMETERS = {
    f"{projection}{suffix}"
    for projection in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias")
}


def is_stacked(module: nn.Module) -> bool:
    down = getattr(module, "down_proj", None)
    return isinstance(down, nn.Parameter) and down.ndim == 3


class Expert(nn.Module):
    def __init__(self, hidden: int, width: int, gated: bool, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        options: dict[str, Any] = {"bias": bias, "device": "meta", "dtype": dtype}
        self.gate_proj = nn.Linear(hidden, width, **options) if gated else None
        self.up_proj = nn.Linear(hidden, width, **options)
        self.down_proj = nn.Linear(width, hidden, **options)


class Experts(nn.ModuleList):
    """Replaces transformers' module of fused 3-D expert weights, but still uses its activation function."""

    def __init__(self, stacked: Any) -> None:
        if any(name not in STACKED_PARAMETERS for name, _ in stacked.named_parameters()):
            raise InputError(
                f"mqtui cannot run experts of the kind {type(stacked).__name__}.",
                "It can quantize such a model with the method mse, but cannot run it.",
                code="unknown-experts",
            )
        # Only Llama 4's module does not declare its layout.
        self.transposed: bool = getattr(stacked, "is_transposed", True)
        self.interleaved = not getattr(stacked, "is_concatenated", True)
        self.gated: bool = getattr(stacked, "has_gate", True)
        count, hidden, width = (stacked.down_proj.mT if self.transposed else stacked.down_proj).shape
        bias = hasattr(stacked, "down_proj_bias")
        super().__init__(
            Expert(hidden, width, self.gated, bias, stacked.down_proj.dtype) for _ in range(count)
        )
        self._stacked = (stacked,)  # in a tuple, so that its empty parameters are not registered as ours

    def forward(self, hidden: Tensor, chosen: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """`hidden` is [tokens, H]; `chosen` and `weights` are [tokens, top_k]."""
        if chosen is None or weights is None:
            return self._forward_premultiplied(hidden)
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=len(self))
        results = self._run_sorted(hidden.index_select(0, order // chosen.shape[1]), counts)
        by_token = results.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        result: Tensor = (by_token * weights[..., None]).sum(1).to(hidden.dtype)
        return result

    def _forward_premultiplied(self, hidden: Tensor) -> Tensor:
        """Llama 4 passes [experts × tokens, H], with zeros where a token did not choose an expert."""
        (routed,) = hidden.any(-1).nonzero(as_tuple=True)
        if not len(routed):
            return torch.zeros_like(hidden)
        counts = torch.bincount(routed // (len(hidden) // len(self)), minlength=len(self))
        return torch.zeros_like(hidden).index_copy(0, routed, self._run_sorted(hidden[routed], counts))

    def _run_sorted(self, inputs: Tensor, counts: Tensor) -> Tensor:
        """Rows in order of their expert. The host waits for a GPU once, to learn how many each one has."""
        parts = zip(self, inputs.split(counts.tolist()), strict=True)
        return torch.cat([self._run(expert, x) for expert, x in parts if len(x)])

    def _run(self, expert: Any, x: Tensor) -> Tensor:
        (stacked,) = self._stacked
        if not self.gated:
            inner = stacked.act_fn(expert.up_proj(x))
        elif hasattr(stacked, "_apply_gate"):
            parts = [expert.gate_proj(x), expert.up_proj(x)]
            joined = torch.stack(parts, -1).flatten(-2) if self.interleaved else torch.cat(parts, -1)
            inner = stacked._apply_gate(joined)
        else:
            inner = stacked.act_fn(expert.gate_proj(x)) * expert.up_proj(x)
        result: Tensor = expert.down_proj(inner)
        return result

    def split_names(self, leaf: str) -> list[str]:
        """The parameters, relative to this module, that `split` fills from the stacked parameter `leaf`."""
        projection = leaf.removesuffix("_bias")
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        kind = "weight" if leaf == projection else "bias"
        return [f"{index}.{part}.{kind}" for index in range(len(self)) for part in parts]

    def split(self, leaf: str, stacked: Tensor) -> list[Tensor]:
        if stacked.ndim == 3 and self.transposed:
            stacked = stacked.mT
        if not leaf.startswith("gate_up_proj"):
            return list(stacked)
        if self.interleaved:
            return list(stacked.unflatten(1, (-1, 2)).transpose(1, 2).flatten(0, 1))
        return list(stacked.unflatten(1, (2, -1)).flatten(0, 1))
