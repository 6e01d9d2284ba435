"""GPTQ, guided by how much the model's predictions depend on each token and on each output.

GPTQ counts the error in all of a layer's outputs on all tokens alike. Here tokens are weighed by their
gradient, after Kim et al. (GuidedQuant), and a row's error is also moved into the rows that can make up for
it, after Tseng et al. (YAQA). The constants were chosen on SmolLM2-135M-Instruct's own text.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui.engine.quantize import gptq
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui_kernels.codec import Codec, Encoded, Quantized

# Outputs make up for each other only within a block of rows. Larger ones are better, and take more memory.
_BLOCK_ROWS = (1536, 1024, 512, 256)
_MOST_PRODUCTS = 2**28
# A few tokens have most of the gradient, and alone they would say too little about the inputs.
_GRADIENT_SHARE = 0.5
# Likewise, the outputs' correlations are believed only in part.
_DIAGONAL_BOOST = 1.25
# Weak correlations between inputs are mostly noise. The mean would follow the few huge inputs.
_MEDIAN_DAMPENING = 0.2
_PANEL = 32


@dataclass
class Guide:
    """The gradient at one module's output, over the calibration text."""

    token_energy: Tensor  # [tokens], its squared norm
    products: Tensor  # [blocks, B, B], the diagonal blocks of GᵀG, where each token's G has a norm of 1

    @classmethod
    def empty(cls, outputs: int, most_rows: int) -> Self:
        count = -(-outputs // most_rows)
        size = -(-outputs // count)
        return cls(torch.zeros(0), torch.zeros(count, size, size))

    def add(self, gradient: Tensor) -> None:
        """Take in one batch [tokens, outputs]. Left at their own sizes, a few tokens would drown the rest."""
        norms = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32)
        self.token_energy = torch.cat([self.token_energy, norms.square().cpu()])
        blocks = self._in_blocks((gradient / norms.where(norms != 0, 1.0)[:, None]).to(gradient.dtype))
        self.products += (blocks.mT @ blocks).cpu()

    def cost(self, errors: Tensor) -> float:
        """Of errors [tokens, outputs] in the module's output, in no particular unit."""
        blocks = self._in_blocks(errors)
        return float((blocks @ self.products).mul_(blocks).sum())

    def _in_blocks(self, matrix: Tensor) -> Tensor:
        count, size, _ = self.products.shape
        padded = pad(matrix, (0, count * size - matrix.shape[1]))
        return torch.unflatten(padded, 1, (count, size)).transpose(0, 1)


def block_rows(heights: Collection[int]) -> int:
    """For modules with so many rows each, whose guides are all held at once."""
    fitting = (
        rows
        for rows in _BLOCK_ROWS
        if sum(height * min(height, rows) for height in heights) <= _MOST_PRODUCTS
    )
    return next(fitting, _BLOCK_ROWS[-1])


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
    """The order in which rows are rounded, and the shares [N, B] of each one's error."""
    step = guide.products.shape[1]
    orders, down = [], torch.zeros(height, step)
    for first, products in zip(range(0, height, step), guide.products, strict=True):
        size = min(step, height - first)
        block = products[:size, :size].to(torch.float32, copy=True)
        block.diagonal().mul_(_DIAGONAL_BOOST)
        factored = gptq.factor(block)
        orders.append(first + factored.order)
        down[first : first + size, :size] = factored.shares().T
    return torch.cat(orders), down
