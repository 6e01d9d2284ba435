"""How much the model's predictions depend on each weight, from one backward pass over the text.

For small errors, KL per token is ½ δᵀFδ, where F is the Fisher information: the expected outer product
of the gradient of log p(token), with tokens drawn from the model itself. Rounding errors of different
weights are close to independent, so only F's diagonal counts, and that is the squared gradient.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.model.activations import rounder
from mqtui.engine.model.products import fast_products
from mqtui.events import Emit, Progress
from mqtui.formats.schemes import Scheme
from mqtui_kernels.reference import nvfp4_global_scale

_BATCH_TOKENS = 512
_SOFTMAX_ROWS = 32  # keeps the fp32 distributions in the CPU's cache


class Fisher:
    """One layer's diagonal, kept as its row and column sums: F[i, j] ≈ rows[i] × columns[j] / total."""

    def __init__(self, name: str, linear: nn.Linear, schemes: Collection[Scheme], tokens: int) -> None:
        self._linear, self._per_token = linear, 0.5 / tokens
        self.inputs = LayerInput([name])
        self.rows = torch.zeros(linear.out_features, device=linear.weight.device)
        self.columns = torch.zeros(linear.in_features, device=linear.weight.device)
        self.input_costs = {scheme: 0.0 for scheme in schemes if scheme.activations}
        """The KL from rounding the layer's input, for each scheme that does."""

    def weight_cost(self, error: Tensor, rows: range) -> float:
        """The KL from an fp32 error in some rows of the weight. Overwrites `error`."""
        total = float(self.columns.sum())
        return total and float(self.rows[rows.start : rows.stop] @ (error.square_() @ (self.columns / total)))

    def watch(self, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        x = args[0].detach().flatten(0, -2)
        if len(x) and output.requires_grad:
            self.inputs.add(x, keep=False)
            output.register_hook(partial(self._add, x))

    def _add(self, x: Tensor, gradient: Tensor) -> None:
        """`x` is [tokens, in] and `gradient` [..., out]."""
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # fp16 lacks the range for squares
        gradient = gradient.flatten(0, -2).to(dtype)
        squares = (gradient.T @ x.to(dtype)).square_()
        self.rows.add_(squares.sum(1), alpha=self._per_token)
        self.columns.add_(squares.sum(0), alpha=self._per_token)
        if self.input_costs:
            at_input = (gradient @ self._linear.weight.to(dtype)).float()
            for scheme in self.input_costs:
                error = _rounded(x, scheme, self.inputs.amax).float() - x.float()
                self.input_costs[scheme] += self._per_token * float((at_input * error).square_().sum())


def _rounded(x: Tensor, scheme: Scheme, amax: float) -> Tensor:
    assert scheme.activations
    scale = None
    if scheme.input_scale_name == "input_global_scale":
        scale = torch.tensor([nvfp4_global_scale(amax)], device=x.device)
    elif scheme.input_scale_name:
        scale = torch.tensor([(amax or 1.0) / (127.5 if scheme.is_integer else 448)], device=x.device)
    return rounder(scheme.activations, scale, mx=scheme.scale_type == "e8m0")(x)


def backpropagate(
    model: PreTrainedModel,
    watched: Mapping[nn.Linear, Fisher],
    tokens: Tensor,
    seed: int,
    emit: Emit,
) -> None:
    """Fill in each layer's `Fisher`. No parameter gets a gradient, so memory is the model and one batch."""
    generator = torch.Generator().manual_seed(seed)
    with ExitStack() as hooks, torch.enable_grad(), fast_products(model.device, model.dtype):
        embedding = model.get_input_embeddings()
        hooks.enter_context(
            embedding.register_forward_hook(lambda _, __, output: output.requires_grad_().clone())
        )
        for linear, fisher in watched.items():
            hooks.enter_context(linear.register_forward_hook(fisher.watch))
        done = 0
        # Gradients of different rows are independent with mean zero, so their sum may be squared as one.
        for batch in tokens.split(max(1, _BATCH_TOKENS // tokens.shape[1])):
            logits = model(input_ids=batch.to(embedding.weight.device), use_cache=False).logits.flatten(0, 1)
            draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
            logits.backward(_score(logits.detach(), draws))
            done += batch.numel()
            emit(Progress(label="Running the model", done=done, total=tokens.numel(), unit="tokens"))


def _score(logits: Tensor, draws: Tensor) -> Tensor:
    """The gradient of −log p(token) at the logits [positions, vocabulary], for one drawn token a position."""
    gradient = torch.empty_like(logits)
    for start in range(0, len(logits), _SOFTMAX_ROWS):
        part = slice(start, start + _SOFTMAX_ROWS)
        p = logits[part].float().softmax(-1)
        cumulative = p.cumsum(-1)
        drawn = torch.searchsorted(cumulative, draws[part] * cumulative[:, -1:]).clamp(max=p.shape[1] - 1)
        gradient[part] = p.scatter_(1, drawn, p.gather(1, drawn) - 1)
    return gradient
