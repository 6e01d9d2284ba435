"""GPTQ, guided by how much the model's predictions depend on each token and on each output.

GPTQ minimizes tr(E H Eᵀ) for the error E = W − Ŵ, and so counts all of a layer's outputs and all tokens
alike. This minimizes tr(H_out E H Eᵀ):

- H = XᵀΩX is the input Hessian, where Ω weighs each token by its gradient. Calibration hands it over.
- H_out is the `OutputHessian`. Through its LDL factor, a row's error is fed into the rows that can make up
  for it, as a column's is through H's (two-sided LDLQ, `kernels/ldlq.py`).

H's diagonal is raised three times against noise: for having few tokens (`HessianSum.total`), by a part of its
median (here), and by GPTQ's usual 1% of its mean (`cholesky.factor`). The constants were chosen on
SmolLM2-135M-Instruct's own text. There, the gradient on a quarter of the text instead of half leaves 11% more
KL. Refining the codes afterwards, or feeding errors from `gate_proj` to `up_proj`, gains 3% or less.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from mqtui.engine.methods import gptq
from mqtui.engine.methods.cholesky import factor, mirrored
from mqtui.engine.methods.solver import Layer, Siblings
from mqtui_kernels.codec import Quantized

# Correlations between outputs are noisy, and more so after few tokens. The output Hessian's diagonal is
# raised by 5,000 / tokens of itself, within these bounds.
_DAMPENING_TOKENS, _LEAST_OUTPUT_DAMPENING, _MOST_OUTPUT_DAMPENING = 5000, 0.25, 0.6
# Weak correlations between inputs are mostly noise, so this much of the median is added to the input
# Hessian's diagonal. The mean would follow the few huge inputs.
_INPUT_DAMPENING = 0.2


def quantize(sets: Sequence[Siblings]) -> list[Quantized]:
    """Sets without output Hessians get plain GPTQ, as routed experts do: guidance gains them nothing."""
    guided = [own for own in sets if own.layers[0].output_hessian]
    plain = iter(gptq.quantize([own for own in sets if not own.layers[0].output_hessian]))
    for own in guided:
        own.hessian.diagonal().add_(_INPUT_DAMPENING * own.hessian.diagonal().median())
    factors = factor([own.hessian for own in guided])
    rows = iter(_row_feedback([layer for own in guided for layer in own.layers]))
    problems = []
    for (layers, _, cross_term), factored in zip(guided, factors, strict=True):
        # A clipped weight costs its column's whole diagonal. A rounded one costs only the pivot, since later
        # columns make up for the rest. The search for scales trades the two, so it gets their geometric mean.
        diagonal, pivots = factored.diagonal, factored.pivots[factored.order.argsort()]
        importance = (diagonal / diagonal.mean() * pivots / pivots.mean()).sqrt()
        correction = gptq.correction_for(cross_term, factored)
        problems += [
            gptq.LayerProblem(layer, factored, importance, correction, next(rows)) for layer in layers
        ]
    solved = iter(gptq.solve(problems))
    return [next(solved if layer.output_hessian else plain) for own in sets for layer in own.layers]


def _row_feedback(layers: Sequence[Layer]) -> list[gptq.RowFeedback]:
    """Factor every block of each layer's output Hessian, as the input Hessian is factored."""
    dampened, shapes = [], []
    for _, weight, _, hessian in layers:
        assert hessian
        blocks = hessian.blocks.to(weight.device, non_blocking=weight.is_cuda)
        dampening = _DAMPENING_TOKENS / hessian.tokens
        dampening = min(max(dampening, _LEAST_OUTPUT_DAMPENING), _MOST_OUTPUT_DAMPENING)
        for block, rows in zip(blocks, weight.split(blocks.shape[1]), strict=True):
            dampened.append(
                mirrored(block[: len(rows), : len(rows)].to(torch.float32, copy=True).contiguous())
            )
            dampened[-1].diagonal().mul_(1 + dampening)
        shapes.append(blocks.shape[:2])
    factors, found = iter(factor(dampened)), []
    for count, size in shapes:
        own = [next(factors) for _ in range(count)]
        order = torch.cat([index * size + factored.order for index, factored in enumerate(own)])
        stacked = torch.cat([pad(factored.triangle, (0, size - len(factored.order))) for factored in own])
        found.append(gptq.RowFeedback(order, stacked))
    return found
