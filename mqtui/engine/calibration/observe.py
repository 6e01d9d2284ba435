"""Measure what linear layers receive."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mqtui.engine.hardware.ranks import ALONE, Ranks
from mqtui.engine.model.blocks import StopForward
from mqtui.engine.model.storage import IN_MEMORY, Storage
from mqtui.engine.model.trace import Residual
from mqtui.errors import JobError


@dataclass(eq=False)
class LayerInput:
    """One input over all batches. Layers that read the same tensor, such as q, k and v, share one."""

    readers: list[str]
    tokens: int = 0
    peak: Tensor = field(default_factory=lambda: torch.zeros(()))
    """The largest magnitude. It stays on the device until `observing` ends, so that nothing waits for it."""
    diagonal: Tensor = field(default_factory=lambda: torch.zeros(()))
    """[K], each column's sum of squares, which is the diagonal of the Hessian XᵀX."""
    batches: list[Tensor] = field(default_factory=list)
    """[tokens, K] each, on the CPU, if they were asked for."""
    outputs: list[Tensor] = field(default_factory=list)
    """[tokens, N] each, what its one reader made of it before adding a bias, if that was asked for."""
    residuals: list[Tensor] = field(default_factory=list)
    """[tokens, N] each, the residual stream that those are added to, if that was asked for."""
    residual_norms: list[Tensor] = field(default_factory=list)
    """[tokens] each, on the device."""
    residual_gain: float = 1.0
    ranks: Ranks = ALONE
    """Those whose tokens the figures cover. The batches are this rank's own, and may be none."""

    @property
    def amax(self) -> float:
        return float(self.peak)

    def add(self, x: Tensor) -> None:
        wide = x.to(torch.float32, copy=True).abs_()
        self.tokens += len(x)
        self.peak = wide.amax().maximum(self.peak)
        self.diagonal = self.diagonal + wide.square_().sum(0)

    def importance(self) -> Tensor:
        """[K] with a mean of 1. A floor, higher after few tokens, protects columns that were silent."""
        diagonal = self.diagonal + self.diagonal.median() * (0.01 + 4 / self.tokens)
        return (diagonal / diagonal.mean()).where(diagonal.any(), 1.0).clamp(min=2.0**-40)


@contextmanager
def observing(
    linears: Mapping[str, nn.Module],
    keep: Collection[str] = (),
    stop: bool = False,
    *,
    keep_outputs: Collection[str] = (),
    residuals: Mapping[str, Residual] | None = None,
    storage: Storage = IN_MEMORY,
    ranks: Ranks = ALONE,
) -> Iterator[dict[str, LayerInput]]:
    """Fill a dict, in the order that the layers first run. A layer that never runs has no entry.

    The inputs of the layers in `keep` are kept whole. With `stop`, a pass ends at the first layer it reaches.
    At the end, all the `ranks` have the same entries.
    """
    seen: dict[str, LayerInput] = {}
    latest: tuple[Tensor, LayerInput] | None = None
    # These are the model's, though a block may run wider.
    dtypes = {name: linear.get_parameter("weight").dtype for name, linear in linears.items()}

    def record(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal latest
        x, may_share = args[0], name not in keep_outputs
        if may_share and latest and latest[0] is x and (name not in keep or latest[1].batches):
            if name not in seen:
                seen[name] = latest[1]
                latest[1].readers.append(name)
        elif x.numel():
            own = seen[name] = seen.get(name) or LayerInput([name])
            own.add(rows := x.reshape(-1, x.shape[-1]))
            if name in keep:
                own.batches.append(storage.keep(rows, dtypes[name]))
            latest = (x, own) if may_share else None
        if stop:
            raise StopForward

    def record_output(name: str, linear: Any, _: Any, output: Tensor) -> None:
        if output.numel():
            product = output if linear.bias is None else output - linear.bias
            seen[name].outputs.append(storage.keep(product.flatten(0, -2), dtypes[name]))

    def record_residual(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows = args[0].flatten(0, -2)
        readings[name].append(storage.keep(rows, dtypes[name]))
        norms[name].append(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32))

    residuals = {name: residual for name, residual in (residuals or {}).items() if name in linears}
    readings: dict[str, list[Tensor]] = {name: [] for name in residuals}
    norms: dict[str, list[Tensor]] = {name: [] for name in residuals}
    with ExitStack() as hooks:
        for name, linear in linears.items():
            if name in residuals:
                reader = residuals[name].reader
                hooks.enter_context(reader.register_forward_pre_hook(partial(record_residual, name)))
            hooks.enter_context(linear.register_forward_pre_hook(partial(record, name)))
            if name in keep_outputs:
                hooks.enter_context(linear.register_forward_hook(partial(record_output, name)))
        yield seen
    require_finite(seen, dtypes)
    pool(seen, ranks, next((linear.get_parameter("weight").device for linear in linears.values()), None))
    for name in residuals.keys() & seen.keys():
        own = seen[name]
        own.residuals, own.residual_norms, own.residual_gain = (
            readings[name],
            norms[name],
            residuals[name].gain,
        )


def require_finite(seen: Mapping[str, LayerInput], dtypes: Mapping[str, torch.dtype]) -> None:
    peaks = torch.stack([own.peak for own in seen.values()]).tolist() if seen else []
    for (name, own), peak in zip(seen.items(), peaks, strict=True):
        own.peak = torch.tensor(peak)
        if not peak <= torch.finfo(dtypes[name]).max:
            raise JobError(
                f"The input of {name} is not finite on the calibration text.",
                "Check the weights before it; a float16 model may need bfloat16 in its config.json.",
                code="input-not-finite",
                module=name,
            )


def pool(seen: dict[str, LayerInput], ranks: Ranks, device: torch.device | None) -> None:
    """Make the figures cover all the ranks. An expert may have got tokens on other ranks only."""
    if ranks.count == 1:
        return
    own = {found.readers[0]: found for found in seen.values()}
    figures = [
        (found.readers, found.tokens, found.peak.cpu(), found.diagonal.cpu()) for found in own.values()
    ]
    seen.clear()
    for readers, tokens, peak, diagonal in chain(*ranks.gather(figures)):
        if readers[0] not in seen:
            local = own.get(readers[0], LayerInput(readers))
            fresh = LayerInput(readers, batches=local.batches, outputs=local.outputs, ranks=ranks)
            seen.update(dict.fromkeys(readers, fresh))
        pooled = seen[readers[0]]
        pooled.tokens += tokens
        pooled.peak = pooled.peak.maximum(peak)
        pooled.diagonal = pooled.diagonal + diagonal.to(device)
