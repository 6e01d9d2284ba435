"""Measure what linear layers receive."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.blocks import Stop
from mqtui.engine.model.products import slow_dtypes
from mqtui.errors import JobError

# XᵀX is symmetric, so each band of its rows is computed from the diagonal on.
_HESSIAN_BANDS = 6


@dataclass(eq=False)
class LayerInput:
    """One input over all batches. Layers that read the same tensor, such as q, k and v, share one."""

    readers: list[str]
    tokens: int = 0
    amax: float = 0.0
    energy: Tensor = field(default_factory=lambda: torch.zeros(()))
    """[K], each column's sum of squares."""
    batches: list[Tensor] = field(default_factory=list)
    """[tokens, K] each, on the CPU, if they were asked for."""

    def add(self, x: Tensor, keep: bool) -> None:
        low, high = x.aminmax()
        amax = float(torch.maximum(-low, high))
        if not math.isfinite(amax):
            raise JobError(
                f"The input of {self.readers[0]} is not finite on the calibration text.",
                "Check the weights before it; a float16 model may need bfloat16 in its config.json.",
                code="input-not-finite",
                module=self.readers[0],
            )
        self.tokens += len(x)
        self.amax = max(self.amax, amax)
        self.energy = self.energy + x.float().square().sum(0)
        if keep:
            self.batches.append(x.cpu())

    def weighed(self, token_weights: Tensor | None) -> list[Tensor]:
        """The batches, scaled so that each token counts that much in a sum of products."""
        if token_weights is None:
            return self.batches
        dtype = torch.bfloat16 if self.batches[0].dtype == torch.bfloat16 else torch.float32
        factors = token_weights.sqrt().split([len(batch) for batch in self.batches])
        return [
            (batch * factor[:, None]).to(dtype) for batch, factor in zip(self.batches, factors, strict=True)
        ]

    def importance(self) -> Tensor:
        """[K] with a mean of 1. A floor, higher after few tokens, protects columns that were silent."""
        energy = self.energy + self.energy.median() * (0.01 + 4 / self.tokens)
        if not energy.any():
            return torch.ones_like(energy)
        return (energy / energy.mean()).clamp(min=2.0**-40)


@contextmanager
def observing(
    linears: Mapping[str, nn.Module], keep: Collection[str] = (), stop: bool = False
) -> Iterator[dict[str, LayerInput]]:
    """Fill a dict, in the order that the layers first run. A layer that never runs has no entry.

    The inputs of the layers in `keep` are kept whole. With `stop`, a pass ends at the first layer it reaches.
    """
    seen: dict[str, LayerInput] = {}
    latest: tuple[Tensor, LayerInput] | None = None

    def record(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal latest
        x = args[0]
        if latest and latest[0] is x and (name not in keep or latest[1].batches):
            if name not in seen:
                seen[name] = latest[1]
                latest[1].readers.append(name)
        elif x.numel():
            latest = x, seen.setdefault(name, LayerInput([name]))
            seen[name].add(x.reshape(-1, x.shape[-1]), name in keep)
        if stop:
            raise Stop

    with ExitStack() as hooks:
        for name, linear in linears.items():
            hooks.enter_context(linear.register_forward_pre_hook(partial(record, name)))
        yield seen


def product_sum(pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
    """Σ AᵀB over pairs of [tokens, K] matrices, in fp32. Each term may be rounded to bf16."""
    total = torch.zeros((), device=device)
    for left, right in pairs:
        total = (_operand(left, device).T @ _operand(right, device)).float().add_(total)
    return total


def hessian(batches: list[Tensor], device: torch.device) -> Tensor:
    """XᵀX [K, K]. The fewer tokens there are per column, the less its off-diagonal entries are believed."""
    columns = batches[0].shape[1]
    total = torch.zeros(columns, columns, device=device)
    step = -(-columns // _HESSIAN_BANDS)
    for batch in batches:
        x = _operand(batch, device)
        for start in range(0, columns, step):
            left, right, band = (
                x[:, start : start + step].T,
                x[:, start:],
                total[start : start + step, start:],
            )
            product = left @ right
            band += product
            if x.dtype == torch.bfloat16:  # adding what its rounding lost gives 16 bits
                band += product.addmm_(left, right, beta=-1)
    total = total.triu_() + total.triu(1).T
    total.diagonal().mul_(1 + 0.25 * columns / sum(map(len, batches)))
    return total


def _operand(x: Tensor, device: torch.device) -> Tensor:
    """In fp32, unless the CPU has bf16 instructions: on Zen 5, even two such products take half the time."""
    x = x.to(device)
    return x if x.is_cpu and x.dtype == torch.bfloat16 and x.dtype not in slow_dtypes() else x.float()
