"""GPTQ, guided by how much the model's predictions depend on each token and on each output.

GPTQ counts the error in all of a layer's outputs on all tokens alike. Here tokens are weighed by their
gradient, after Kim et al. (GuidedQuant), and a row's error is also moved into the rows that can make up for
it, after Tseng et al. (YAQA). The constants were chosen on SmolLM2-135M-Instruct's own text.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui.engine.model.products import product_dtype
from mqtui.engine.quantize import gptq
from mqtui.engine.quantize.cholesky import add_gram, factor, mirrored
from mqtui.plan.workload import row_blocks
from mqtui_kernels.codec import Quantized

# A few tokens have most of the gradient, and alone they would say too little about the inputs.
_GRADIENT_SHARE = 0.5
# Likewise, the outputs' correlations are believed only in part, and less after few tokens: their diagonal is
# raised by a share that is 0.25 after 20,000 tokens or more, and 0.6 after about 8,000 or fewer.
_BOOST_TOKENS, _LEAST_BOOST, _MOST_BOOST = 5000, 0.25, 0.6
# Weak correlations between inputs are mostly noise. The mean would follow the few huge inputs.
_MEDIAN_DAMPENING = 0.2


@dataclass
class Guide:
    """The gradient at one module's output, over the calibration text."""

    token_energy: Tensor  # [tokens], its squared norm
    products: Tensor
    """[blocks, R, R], the upper triangles of GᵀG's diagonal blocks, where each token's G has a norm of 1."""

    @classmethod
    def empty(cls, outputs: int, most_rows: int, device: torch.device) -> Self:
        count, size = row_blocks(outputs, most_rows)
        return cls(torch.zeros(0, device=device), torch.zeros(count, size, size, device=device))

    def add(self, gradient: Tensor) -> None:
        """Take in one batch [tokens, outputs]. Left at their own sizes, a few tokens would drown the rest."""
        gradient = gradient.to(product_dtype(gradient.device, gradient.dtype))
        norms = torch.linalg.vector_norm(gradient, dim=1)
        self.token_energy = torch.cat([self.token_energy, norms.float().square()])
        directions = gradient / norms.where(norms != 0, 1.0)[:, None]
        for total, block in zip(self.products, directions.split(self.products.shape[1], 1), strict=True):
            add_gram(total[: block.shape[1], : block.shape[1]], block)

    def cost(self, errors: Tensor) -> float:
        """Of errors [tokens, outputs] in the module's output, in no particular unit."""
        count, size, _ = self.products.shape
        blocks = pad(errors, (0, count * size - errors.shape[1])).view(-1, count, size).transpose(0, 1)
        return float((blocks @ mirrored(self.products.clone())).mul_(blocks).sum())


def token_weights(guides: Iterable[Guide], count: int) -> Tensor:
    """[count] with a mean of 1, for modules that share their input. Tokens past the gradient's get 1."""
    shares = [(guide.token_energy / guide.token_energy.mean()).nan_to_num(1.0) for guide in guides]
    weights = 1 - _GRADIENT_SHARE + _GRADIENT_SHARE * torch.stack(shares).mean(0)
    return pad(weights, (0, count - len(weights)), value=1.0)


def quantize(sets: Sequence[gptq.Siblings], guides: Sequence[Guide]) -> list[Quantized]:
    """As `gptq.quantize`, with a guide for each module. The inputs were weighed by `token_weights`."""
    for one in sets:
        one.hessian.diagonal().add_(_MEDIAN_DAMPENING * one.hessian.diagonal().median())
    factors = factor([one.hessian for one in sets])
    rows = iter(_row_feedback(guides, [weight for one in sets for _, weight, _ in one.modules]))
    problems = []
    for (modules, _, drift), factored in zip(sets, factors, strict=True):
        # Clipping costs a column's whole diagonal; rounding, only what later columns cannot make up for.
        whole, unexplained = factored.importance, factored.unexplained
        importance = (whole / whole.mean() * unexplained / unexplained.mean()).sqrt()
        shift = drift and drift.solved(factored)
        problems += [
            gptq.LayerProblem(*module, factored, importance, shift, next(rows)) for module in modules
        ]
    return gptq.solve(problems)


def _row_feedback(guides: Sequence[Guide], weights: Sequence[Tensor]) -> list[gptq.RowFeedback]:
    blocks = []
    for guide, weight in zip(guides, weights, strict=True):
        products = guide.products.to(weight.device, non_blocking=weight.is_cuda)
        boost = min(max(_BOOST_TOKENS / len(guide.token_energy), _LEAST_BOOST), _MOST_BOOST)
        for block, rows in zip(products, weight.split(products.shape[1]), strict=True):
            blocks.append(mirrored(block[: len(rows), : len(rows)].to(torch.float32, copy=True).contiguous()))
            blocks[-1].diagonal().mul_(1 + boost)
    factors, found = iter(factor(blocks)), []
    for guide in guides:
        count, size, _ = guide.products.shape
        own = [next(factors) for _ in range(count)]
        order = torch.cat([index * size + factored.order for index, factored in enumerate(own)])
        shares = torch.cat([pad(factored.feedback, (0, size - len(factored.order))) for factored in own])
        found.append(gptq.RowFeedback(order, shares))
    return found
