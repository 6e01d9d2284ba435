"""Find a block's output projections and residual connections by running it once."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

_LEAST_SQUARED_COSINE = 0.99  # the residual stream's own 16-bit rounding takes a little off


class Residual(NamedTuple):
    """The residual stream that a layer's output is added to."""

    reader: nn.Module
    """Its input is the stream before the addition."""
    gain: float
    """What the output is multiplied by first."""


class OutputProjection(NamedTuple):
    """A linear layer whose output a sublayer returns unchanged, as attention returns that of `o_proj`."""

    sublayer: nn.Module
    extras: tuple[None, ...] | None
    """The sublayer's other results, if it returns a tuple."""
    residual: Residual | None


def find_output_projections(
    block: nn.Module, shape: tuple[int, ...], run: Callable[[], Tensor]
) -> dict[nn.Module, OutputProjection]:
    """`run` runs the block on hidden states of this shape, and returns those that it makes."""
    sublayers = {linear: sublayer for sublayer in block.children() for linear in sublayer.children()}
    results: dict[nn.Module, Any] = {}
    copies: dict[nn.Module, Tensor] = {}  # a block may add to a tensor in place
    readings: list[tuple[nn.Module, Tensor]] = []

    def keep(module: nn.Module, _: Any, result: Any) -> None:
        results[module] = result
        if isinstance(result, Tensor) and result.shape == shape:
            copies[module] = result.clone()

    def read(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].shape == shape:
            readings.append((module, args[0].clone()))

    with ExitStack() as hooks:
        for module in {*sublayers, *sublayers.values()}:
            hooks.enter_context(module.register_forward_hook(keep))
        for norm in (child for child in block.children() if "norm" in type(child).__name__.lower()):
            hooks.enter_context(norm.register_forward_pre_hook(read))
        readings.append((block, run()))
    projections = {}
    for linear, sublayer in sublayers.items():
        output, result = results.get(linear), results.get(sublayer)
        first, extras = (result[0], result[1:]) if isinstance(result, tuple) else (result, None)
        is_whole = isinstance(output, Tensor) and output.shape[:-1] == shape[:-1][:2]
        if output is first and is_whole and all(extra is None for extra in extras or ()):
            projections[linear] = OutputProjection(
                sublayer, extras, _residual(copies[linear], readings) if linear in copies else None
            )
    return projections


def _residual(output: Tensor, readings: list[tuple[nn.Module, Tensor]]) -> Residual | None:
    """Find two successive readings of the residual stream that differ by a multiple of the output."""
    norms = output.float().norm(dim=-1, keepdim=True)
    direction = output / norms
    for (reader, before), (_, after) in pairwise(readings):
        added = (after.float() - before.float()) / norms
        gain = float((added * direction).sum(-1).mean())
        is_alone = sum(other is reader for other, _ in readings) == 1
        if is_alone and gain**2 > _LEAST_SQUARED_COSINE * float(added.square().sum(-1).mean()):
            return Residual(reader, gain)
    return None
