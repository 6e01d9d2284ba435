"""What the gradient at a layer's output says about the cost of errors there.

The Hessian of the model's KL with respect to a weight is approximated as a Kronecker product (Tseng et al.,
YAQA, arXiv:2505.22988). Its input side is GPTQ's XᵀX. Its output side comes from G [tokens, N], the
gradient of the log-likelihood of tokens that the model itself draws. Each token's gradient is split in two:
its direction goes into ĜᵀĜ, and its squared norm into that token's weight in XᵀX.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui.engine.methods.cholesky import add_gram, mirrored
from mqtui.engine.model.products import product_dtype
from mqtui.plan.workload import row_blocks

# A few tokens have most of the gradient, and alone they would say too little about the inputs. So only this
# much of a token's weight follows its gradient, and the rest is the same for all tokens.
_GRADIENT_SHARE = 0.5


@dataclass
class OutputHessian:
    """ĜᵀĜ as a block-diagonal matrix, since the whole would be too large to keep for every layer."""

    squared_norms: Tensor
    """[tokens], of each token's gradient."""
    blocks: Tensor
    """[count, R, R], upper triangles."""
    tokens: int = 0
    """Those in `blocks`. That is summed over all the ranks, while `squared_norms` are one rank's."""

    @classmethod
    def empty(cls, outputs: int, most_rows: int, device: torch.device) -> Self:
        count, size = row_blocks(outputs, most_rows)
        return cls(torch.zeros(0, device=device), torch.zeros(count, size, size, device=device))

    def add(self, gradient: Tensor) -> None:
        """Take in one batch [tokens, outputs]. Left at their own sizes, a few tokens would drown the rest."""
        gradient = gradient.to(product_dtype(gradient.device, gradient.dtype))
        norms = torch.linalg.vector_norm(gradient, dim=1)
        self.squared_norms = torch.cat([self.squared_norms, norms.float().square()])
        self.tokens += len(gradient)
        directions = gradient / norms.where(norms != 0, 1.0)[:, None]
        for total, block in zip(self.blocks, directions.split(self.blocks.shape[1], 1), strict=True):
            add_gram(total[: block.shape[1], : block.shape[1]], block)

    def cost(self, errors: Tensor) -> float:
        """Of errors [tokens, outputs] in the module's output, in no particular unit."""
        count, size, _ = self.blocks.shape
        blocks = pad(errors, (0, count * size - errors.shape[1])).view(-1, count, size).transpose(0, 1)
        return float((blocks @ mirrored(self.blocks.clone())).mul_(blocks).sum())


def token_weights(hessians: Iterable[OutputHessian], count: int) -> Tensor:
    """How much each token counts in the XᵀX of layers that share their input: [count], with a mean of 1.

    Tokens count by their gradient (Kim et al., GuidedQuant, arXiv:2505.07004). Gradients may have been taken
    on only the first of the tokens, and the others count as 1.
    """
    relative = [(own.squared_norms / own.squared_norms.mean()).nan_to_num(1.0) for own in hessians]
    weights = 1 - _GRADIENT_SHARE + _GRADIENT_SHARE * torch.stack(relative).mean(0)
    return pad(weights, (0, count - len(weights)), value=1.0)
