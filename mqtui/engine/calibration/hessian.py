"""Sum a layer's Hessian, and its cross term with the original model, on the device as the batches pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.hardware.ranks import ALONE, Ranks
from mqtui.engine.methods.cholesky import add_gram, mirrored
from mqtui.engine.methods.solver import CrossTerm
from mqtui.engine.model.blocks import StopForward
from mqtui.engine.model.products import product_dtype

# The fewer tokens there are per column, the noisier the entries off the diagonal are. So the diagonal is
# raised by this fraction of itself, times columns / tokens.
_SHRINKAGE = 0.25
# Less of the residual stream's error is undone at tokens whose norm is over this multiple of the median.
# Attention sinks reach a thousand.
_MOST_USUAL_NORM = 3.0


class HessianSum:
    def __init__(
        self,
        columns: int,
        device: torch.device,
        original: LayerInput | None = None,
        token_weights: Tensor | None = None,
    ) -> None:
        """`original` holds what the layer got or gave in the original model, for each batch to come."""
        self.tokens = self._batch_count = 0
        self._gram, self._original = torch.zeros(columns, columns, device=device), original
        self._factors = None if token_weights is None else token_weights.sqrt().to(device)[:, None]
        if original:
            rows = original.outputs[0].shape[1] if original.outputs else columns
            self._cross = torch.zeros(rows, columns, device=device)
            self._restored = _restored_fractions(original.residual_norms)

    def add(self, x: Tensor, weight: Tensor | None = None, residual: Tensor | None = None) -> None:
        """`x` is [tokens, K]. If the original's outputs were kept, `weight` is the matrix that gave them.

        `residual` is the residual stream that the output is added to. What that has lost so far counts as
        input error too, so that the layer can put some of it back.
        """
        own, dtype = slice(self.tokens, self.tokens + len(x)), product_dtype(x.device, x.dtype)

        def weighed(rows: Tensor) -> Tensor:
            return rows.to(dtype) if self._factors is None else rows.to(dtype) * self._factors[own].to(dtype)

        add_gram(self._gram, operand := weighed(x))
        if original := self._original:
            if original.outputs:
                assert weight is not None
                difference = original.outputs[self._batch_count].to(x) - linear(x, weight)
            else:
                difference = original.batches[self._batch_count].to(x) - x
            if residual is not None and self._restored is not None:
                lost = original.residuals[self._batch_count].to(residual) - residual
                difference.addcmul_(
                    lost, self._restored[own].to(difference.dtype), value=1 / original.residual_gain
                )
            self._cross += weighed(difference).T @ operand
        self.tokens, self._batch_count = own.stop, self._batch_count + 1

    def total(self, ranks: Ranks = ALONE) -> tuple[Tensor, CrossTerm | None]:
        """Over all the ranks, each of which must ask, once."""
        gram = mirrored(ranks.sum(self._gram))
        gram.diagonal().mul_(1 + _SHRINKAGE * len(gram) / sum(ranks.gather(self.tokens)))
        if not self._original:
            return gram, None
        return gram, CrossTerm(ranks.sum(self._cross), bool(self._original.outputs))


def hessian_of(seen: LayerInput, device: torch.device, token_weights: Tensor | None = None) -> Tensor:
    """From inputs that were kept whole."""
    hessian = HessianSum(len(seen.diagonal), device, token_weights=token_weights)
    for batch in seen.batches:
        hessian.add(batch.to(device))
    return hessian.total(seen.ranks)[0]


@contextmanager
def summing(
    sums: Mapping[nn.Module, HessianSum], residual_reader: nn.Module | None = None, stop: bool = False
) -> Iterator[None]:
    """Add what each layer receives to its sum. With `stop`, a pass ends once all of them have run."""
    residuals: list[Tensor] = []
    last = [*sums][-1]

    def add(hessian: HessianSum, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].numel():
            residual = residuals.pop().flatten(0, -2) if residuals else None
            hessian.add(args[0].reshape(-1, args[0].shape[-1]), layer.get_parameter("weight"), residual)
        if stop and layer is last:
            raise StopForward

    with ExitStack() as hooks:
        if residual_reader:
            hooks.enter_context(
                residual_reader.register_forward_pre_hook(lambda _, args: residuals.append(args[0]))
            )
        for layer, hessian in sums.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, hessian)))
        yield


def _restored_fractions(norms: list[Tensor]) -> Tensor | None:
    """[tokens, 1]. How much of each token's residual error to undo.

    Later layers read the residual stream through a norm, so only its relative squared error matters. An
    attention sink's whole error would outweigh that of all other tokens, and the layer would spoil them to
    undo it.
    """
    if not norms:
        return None
    joined = torch.cat(norms)[:, None]
    return (_MOST_USUAL_NORM * joined.median() / joined).nan_to_num(1.0).clamp(max=1).square()
