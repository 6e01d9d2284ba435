"""Measure what linear layers receive."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.blocks import Stop
from mqtui.engine.calibration.survey import Stream
from mqtui.engine.hardware.ranks import ALONE, Ranks
from mqtui.engine.model.products import slow_dtypes
from mqtui.engine.quantize.gptq import Drift, OutputDrift
from mqtui.errors import JobError

# XᵀX is symmetric, so each band of its rows is computed from the diagonal on.
_HESSIAN_BANDS = 6
# Of the residual stream at a token, over the median. Attention sinks reach a thousand.
_MOST_USUAL_NORM = 3.0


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
    outputs: list[Tensor] = field(default_factory=list)
    """[tokens, N] each, what its one reader made of it before adding a bias, if that was asked for."""
    stream: list[Tensor] = field(default_factory=list)
    """[tokens, N] each, the residual stream that those are added to, if that was asked for."""
    stream_gain: float = 1.0
    ranks: Ranks = ALONE
    """Those whose tokens the figures cover. The batches are this rank's own, and may be none."""

    def add(self, x: Tensor, keep: bool, dtype: torch.dtype | None = None) -> None:
        """`dtype` is the model's, where a block runs wider than that."""
        dtype = dtype or x.dtype
        low, high = x.aminmax()
        amax = float(torch.maximum(-low, high))
        if not amax <= torch.finfo(dtype).max:
            raise JobError(
                f"The input of {self.readers[0]} is not finite on the calibration text.",
                "Check the weights before it; a float16 model may need bfloat16 in its config.json.",
                code="input-not-finite",
                module=self.readers[0],
            )
        self.tokens += len(x)
        self.amax = max(self.amax, amax)
        self.energy = self.energy + x.to(torch.float32, copy=True).square_().sum(0)
        if keep:
            self.batches.append(x.to("cpu", dtype))

    def store(self, x: Tensor, dtype: torch.dtype) -> None:
        """As `add`, for products alone: `amax` and `energy` stay zero."""
        self.tokens += len(x)
        self.energy = x.new_zeros(x.shape[1], dtype=torch.float32)
        self.batches.append(x.to("cpu", dtype))

    def hessian(self, device: torch.device) -> Tensor:
        """As `hessian`, over all the ranks, each of which must ask."""
        return self.products(device)[0]

    def products(
        self,
        device: torch.device,
        original: Self | None = None,
        weight: Tensor | None = None,
        token_weights: Tensor | None = None,
    ) -> tuple[Tensor, Drift | None]:
        """The Hessian, and the drift from the `original` model's input, over all the ranks.

        If only the original's outputs were kept, `weight` is the matrix that gave them. What the residual
        stream has lost so far is then added to them, so that the layer can put some of it back.
        """
        columns = len(self.energy)
        sources = (original.outputs or original.batches) if original else []
        if len(sources) != len(self.batches):  # a layer that its block calls twice; the inputs do not pair up
            original, sources = None, []
        gram = torch.zeros(columns, columns, device=device)
        cross = torch.zeros(sources[0].shape[1] if sources else 0, columns, device=device)
        factors = None if token_weights is None else token_weights.sqrt().split([*map(len, self.batches)])
        shares = _shares_to_restore(original.stream) if original and self.stream else []
        for index, batch in enumerate(self.batches):
            factor = factors[index] if factors else None
            _add_gram(gram, x := _operand(batch, device, factor))
            if original and original.outputs:
                wanted = sources[index].to(device)
                if self.stream:
                    lost = original.stream[index].to(device, torch.float32) - self.stream[index].to(device)
                    lost *= shares[index].to(device)
                    wanted = lost.div_(self.stream_gain).add_(wanted).to(x.dtype)
                _add_product(cross, _operand(wanted, device, factor), x)
            elif original:
                _add_product(cross, _operand(sources[index], device, factor) - x, x, rough=True)
        gram = _mirrored(self.ranks.sum(gram))
        drift: Drift | None = self.ranks.sum(cross) if original else None
        if original and original.outputs:
            assert isinstance(drift, Tensor) and weight is not None
            drift = OutputDrift(drift.addmm_(weight.float(), gram, alpha=-1))
        return _shrunk(gram, self.tokens), drift

    def importance(self) -> Tensor:
        """[K] with a mean of 1. A floor, higher after few tokens, protects columns that were silent."""
        energy = self.energy + self.energy.median() * (0.01 + 4 / self.tokens)
        if not energy.any():
            return torch.ones_like(energy)
        return (energy / energy.mean()).clamp(min=2.0**-40)


@contextmanager
def observing(
    linears: Mapping[str, nn.Module],
    keep: Collection[str] = (),
    stop: bool = False,
    *,
    keep_outputs: Collection[str] = (),
    streams: Mapping[str, Stream] | None = None,
    measure: bool = True,
    ranks: Ranks = ALONE,
) -> Iterator[dict[str, LayerInput]]:
    """Fill a dict, in the order that the layers first run. A layer that never runs has no entry.

    The inputs of the layers in `keep` are kept whole. With `stop`, a pass ends at the first layer it reaches.
    Without `measure`, inputs are only kept. At the end, all the `ranks` have the same entries.
    """
    seen: dict[str, LayerInput] = {}
    latest: tuple[Tensor, LayerInput] | None = None

    def record(name: str, dtype: torch.dtype, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal latest
        x, may_share = args[0], name not in keep_outputs
        if may_share and latest and latest[0] is x and (name not in keep or latest[1].batches):
            if name not in seen:
                seen[name] = latest[1]
                latest[1].readers.append(name)
        elif x.numel():
            own = seen.setdefault(name, LayerInput([name]))
            if measure:
                own.add(x.reshape(-1, x.shape[-1]), name in keep, dtype)
            else:
                own.store(x.reshape(-1, x.shape[-1]), dtype)
            latest = (x, own) if may_share else None
        if stop:
            raise Stop

    def record_output(name: str, dtype: torch.dtype, linear: Any, _: Any, output: Tensor) -> None:
        if output.numel():
            product = output if linear.bias is None else output - linear.bias
            seen[name].outputs.append(product.flatten(0, -2).to("cpu", dtype, copy=True))

    def record_stream(name: str, dtype: torch.dtype, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        readings[name].append(args[0].flatten(0, -2).to("cpu", dtype, copy=True))

    streams = {name: stream for name, stream in (streams or {}).items() if name in linears}
    readings: dict[str, list[Tensor]] = {name: [] for name in streams}
    with ExitStack() as hooks:
        for name, linear in linears.items():
            dtype = next(linear.parameters()).dtype
            if name in streams:
                hooks.enter_context(
                    streams[name].reader.register_forward_pre_hook(partial(record_stream, name, dtype))
                )
            hooks.enter_context(linear.register_forward_pre_hook(partial(record, name, dtype)))
            if name in keep_outputs:
                hooks.enter_context(linear.register_forward_hook(partial(record_output, name, dtype)))
        yield seen
    pool(seen, ranks, next((linear.get_parameter("weight").device for linear in linears.values()), None))
    for name in streams.keys() & seen.keys():
        seen[name].stream, seen[name].stream_gain = readings[name], streams[name].gain


def pool(seen: dict[str, LayerInput], ranks: Ranks, device: torch.device | None) -> None:
    """Make the figures cover all the ranks. An expert may have got tokens on other ranks only."""
    if ranks.count == 1:
        return
    own = {found.readers[0]: found for found in seen.values()}
    figures = [(found.readers, found.tokens, found.amax, found.energy.cpu()) for found in own.values()]
    seen.clear()
    for readers, tokens, amax, energy in chain(*ranks.gather(figures)):
        if readers[0] not in seen:
            local = own.get(readers[0], LayerInput(readers))
            fresh = LayerInput(readers, batches=local.batches, outputs=local.outputs, ranks=ranks)
            seen.update(dict.fromkeys(readers, fresh))
        pooled = seen[readers[0]]
        pooled.tokens += tokens
        pooled.amax = max(pooled.amax, amax)
        pooled.energy = pooled.energy + energy.to(device)


def hessian(batches: list[Tensor], device: torch.device) -> Tensor:
    """XᵀX [K, K] for batches [tokens, K], with a little more weight on its diagonal."""
    columns = batches[0].shape[1]
    gram = torch.zeros(columns, columns, device=device)
    for batch in batches:
        _add_gram(gram, _operand(batch, device))
    return _shrunk(_mirrored(gram), sum(map(len, batches)))


def _shares_to_restore(stream: list[Tensor]) -> Sequence[Tensor]:
    """[tokens, 1] for each batch. Later layers read the stream through a norm, so only relative loss matters.

    In full, a sink's loss would outweigh that of all other tokens, and the layer would spoil them to undo it.
    """
    norms = torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in stream])
    shares = (_MOST_USUAL_NORM * norms.median() / norms).nan_to_num(1.0).clamp(max=1).square()
    return shares[:, None].split([*map(len, stream)])  # type: ignore[no-any-return]


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Only the upper triangle is sure to be complete."""
    step = -(-len(total) // _HESSIAN_BANDS)
    for start in range(0, len(total), step):
        _add_product(total[start : start + step, start:], x[:, start : start + step], x[:, start:])


def _add_product(total: Tensor, left: Tensor, right: Tensor, rough: bool = False) -> None:
    """Add leftᵀ right to an fp32 sum. A `rough` product may be rounded to bf16."""
    if left.dtype == torch.float32:
        total.addmm_(left.T, right)
        return
    total += (product := left.T @ right)
    if not rough:  # adding what its rounding lost gives 16 bits
        total += product.addmm_(left.T, right, beta=-1)


def _mirrored(gram: Tensor) -> Tensor:
    return gram.triu_().add_(gram.triu(1).T)


def _shrunk(gram: Tensor, tokens: int) -> Tensor:
    """The fewer tokens there are per column, the less the entries off the diagonal are believed."""
    gram.diagonal().mul_(1 + 0.25 * len(gram) / tokens)
    return gram


def _operand(x: Tensor, device: torch.device, factors: Tensor | None = None) -> Tensor:
    """In fp32, unless the CPU has bf16 instructions: on Zen 5, even two such products take half the time."""
    x = x.to(device)
    if not (x.is_cpu and x.dtype == torch.bfloat16 and x.dtype not in slow_dtypes()):
        x = x.float()
    return x if factors is None else (x * factors.to(device)[:, None]).to(x.dtype)
