"""GPTQ, guided by how much the model's predictions depend on each token and on each output.

GPTQ counts the error in all of a layer's outputs on all tokens alike. Here tokens are weighed by their
gradient, after Kim et al. (GuidedQuant), and a row's error is also moved into the rows that can make up for
it, after Tseng et al. (YAQA). The constants were chosen on SmolLM2-135M-Instruct's own text.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui.engine.quantize import gptq
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui_kernels.codec import Codec, Encoded, Quantized

BLOCK_ROWS = 256
"""Outputs make up for each other only within blocks of this many. Whole matrices did no better."""
# A few tokens have most of the gradient, and alone they would say too little about the inputs.
_GRADIENT_SHARE = 0.3
# Likewise, the outputs' correlations are believed only in part.
_DIAGONAL_BOOST = 1.5
# Weak correlations between inputs are mostly noise. The mean would follow the few huge inputs.
_MEDIAN_DAMPENING = 0.2
_PANEL = 32


@dataclass
class Guide:
    """The gradient at one module's output, over the calibration text."""

    token_energy: Tensor  # [tokens], its squared norm
    products: Tensor  # [blocks, BLOCK_ROWS, BLOCK_ROWS], the diagonal blocks of GᵀG

    @classmethod
    def empty(cls) -> Self:
        return cls(torch.zeros(0), torch.zeros(()))

    def add(self, gradient: Tensor) -> None:
        """Take in one batch [tokens, outputs]."""
        if gradient.dtype == torch.float16:  # it lacks the range for squares
            gradient = gradient.float()
        energy = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square()
        self.token_energy = torch.cat([self.token_energy, energy.cpu()])
        blocks = _in_blocks(gradient)
        self.products = (blocks.mT @ blocks).cpu().float().add_(self.products)

    def cost(self, errors: Tensor) -> float:
        """Of errors [tokens, outputs] in the module's output, in no particular unit."""
        blocks = _in_blocks(errors)
        return float((blocks @ self.products).mul_(blocks).sum())


def _in_blocks(matrix: Tensor) -> Tensor:
    padded = pad(matrix, (0, -matrix.shape[1] % BLOCK_ROWS))
    return torch.unflatten(padded, 1, (-1, BLOCK_ROWS)).transpose(0, 1)


def token_weights(guides: Iterable[Guide]) -> Tensor:
    """[tokens] with a mean of 1, for modules that share their input."""
    shares = [(guide.token_energy / guide.token_energy.mean()).nan_to_num(1.0) for guide in guides]
    return 1 - _GRADIENT_SHARE + _GRADIENT_SHARE * torch.stack(shares).mean(0)


def quantize(
    modules: Sequence[tuple[Quantizer, Tensor, MatrixScales]],
    guides: Sequence[Guide],
    hessian: Tensor,
    drift: gptq.Drift | None,
) -> Iterator[Encoded]:
    """As `gptq.quantize`, with the inputs in `hessian` and `drift` weighed by `token_weights`."""
    energy = hessian.diagonal()
    factored = gptq.factor(hessian.diagonal_scatter(energy + _MEDIAN_DAMPENING * energy.median()))
    # Clipping costs a column's whole energy; rounding, only what later columns cannot make up for.
    unexplained = factored.unexplained
    importance = (factored.importance / factored.importance.mean() * unexplained / unexplained.mean()).sqrt()
    for (quantizer, weight, scales), guide in zip(modules, guides, strict=True):
        target = gptq.compensate(weight.float(), drift, factored)
        start = quantizer.encode(target, importance, scales).quantized
        values = _round(target, start, quantizer.codec, factored, guide)
        yield gptq.as_encoded(weight.float(), values, start, quantizer.codec, quantizer.backend)


def _round(weight: Tensor, start: Quantized, codec: Codec, factored: gptq.Factored, guide: Guide) -> Tensor:
    from mqtui_kernels.cpu.feedback import round_panel  # imports Numba, which a job on a GPU seldom needs

    rows, down = _row_feedback(guide, len(weight))
    steps, zeros = (part.cpu()[rows].T.contiguous() for part in gptq.grid_of(start, codec, len(weight)))
    columns = weight[rows.to(weight.device)].T[factored.order].contiguous()
    groups, across, values = factored.order.cpu() // codec.group_size, factored.shares(), []
    for first in range(0, len(columns), _PANEL):
        panel = slice(first, first + _PANEL)
        errors = columns[panel].addmm(across[panel, :first], columns[:first], alpha=-1).cpu()
        within = across[panel, panel].cpu().contiguous()
        values.append(
            round_panel(errors, steps[groups[panel]], zeros[groups[panel]], within, down, codec.grid)
        )
        columns[panel] = errors.to(columns.device)
    return torch.cat(values)[factored.order.argsort().cpu()].T[rows.argsort()].to(weight.device)


def _row_feedback(guide: Guide, height: int) -> tuple[Tensor, Tensor]:
    """The order in which rows are rounded, and the shares [N, BLOCK_ROWS] of each one's error."""
    orders, down = [], torch.zeros(height, BLOCK_ROWS)
    for first, products in zip(range(0, height, BLOCK_ROWS), guide.products, strict=True):
        size = min(BLOCK_ROWS, height - first)
        block = products[:size, :size].clone()
        block.diagonal().mul_(_DIAGONAL_BOOST)
        factored = gptq.factor(block)
        orders.append(first + factored.order)
        down[first : first + size, :size] = factored.shares().T
    return torch.cat(orders), down
