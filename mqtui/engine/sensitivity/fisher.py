"""How much the model's predictions depend on each weight, from one backward pass over the text.

For small errors, KL per token is ½ δᵀFδ, where F is the Fisher information: the expected outer product
of the gradient of log p(token), with tokens drawn from the model itself. Rounding errors of different
weights are close to independent, so only F's diagonal counts, and that is the squared gradient.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.model.activations import fake_quantizer
from mqtui.formats.schemes import Scheme
from mqtui_kernels.codec import nvfp4_global_scale


class Fisher:
    """One matrix's diagonal, kept as its row and column sums: F[i, j] ≈ rows[i] × columns[j] / total."""

    def __init__(self, name: str, shape: tuple[int, ...], tokens: int, device: torch.device) -> None:
        self._per_token = 0.5 / tokens
        self.inputs = LayerInput([name])
        self.rows, self.columns = (torch.zeros(size, device=device) for size in shape)
        self.input_costs: dict[Scheme, float] = {}
        """The KL from rounding the layer's input, for each scheme that does."""
        self.remaining = 1.0
        """The share of the weights' cost that the method leaves."""
        self.solved_scheme: Scheme | None = None
        """The scheme on which that share was found, if the method has a solver."""

    def weight_costs(self, error: Tensor, row_weights: Tensor) -> tuple[float, float]:
        """The KL from an fp32 error in some rows of the weight, and the same if all columns counted alike."""
        weighed = row_weights @ error.square_()
        total = float(self.columns.sum())
        return total and float(weighed @ (self.columns / total)), float(weighed.mean())


Fishers = dict[str, Fisher]
"""By the module's name."""


class EmbeddingFisher(Fisher):
    def observe(self, tokens: Tensor, gradient: Tensor) -> None:
        """`gradient` [tokens, width] is that at the rows which `tokens` looked up."""
        squares = gradient.to(self.rows).square() * self._per_token
        self.rows.index_add_(0, tokens.to(self.rows.device), squares.sum(1))
        self.columns += squares.sum(0)


class LinearFisher(Fisher):
    def __init__(
        self, name: str, linear: nn.Linear, schemes: Collection[Scheme], tokens: int, device: torch.device
    ) -> None:
        super().__init__(name, linear.weight.shape, tokens, device)
        self._linear = linear
        self.input_costs = {scheme: 0.0 for scheme in schemes if scheme.activations}

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        """`x` is [tokens, in] and `gradient` [tokens, out]."""
        self.inputs.add(x)
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # fp16 lacks the range for squares
        gradient = gradient.to(dtype)
        rows, columns = self._squares(x.to(dtype), gradient)
        self.rows.add_(rows, alpha=self._per_token)
        self.columns.add_(columns, alpha=self._per_token)
        if self.input_costs:
            at_input = (gradient @ self._linear.weight.to(dtype)).float()
            for scheme in self.input_costs:
                error = rounded_input(x, scheme, self.inputs.amax).float() - x.float()
                self.input_costs[scheme] += self._per_token * float((at_input * error).square_().sum())

    def _squares(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The row and column sums of the weight's squared gradient."""
        squares = (gradient.T @ x).square_()
        return squares.sum(1), squares.sum(0)


class HeadFisher(LinearFisher):
    def _squares(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Here each token's gradient is from its own draw, so squares add up without a matrix product."""
        inputs, outputs = x.float().square(), gradient.float().square()
        return inputs.sum(1) @ outputs, outputs.sum(1) @ inputs


def rounded_input(x: Tensor, scheme: Scheme, amax: float) -> Tensor:
    assert scheme.activations
    scale = None
    if scheme.has_global_scale:
        scale = torch.tensor([nvfp4_global_scale(amax)], device=x.device)
    elif scheme.input_scale_name:
        scale = torch.tensor([(amax or 1.0) / (127.5 if scheme.is_integer else 448)], device=x.device)
    return fake_quantizer(scheme.activations, scale, mx=scheme.scale_type == "e8m0")(x)
