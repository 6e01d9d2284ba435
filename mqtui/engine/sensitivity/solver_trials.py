"""How much of a module's rounding error a solver removes. Modules differ several times over in that.

Each module's first rows are rounded with and without it, and judged on tokens that neither rounding saw.
"""

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.hessian import HessianSum
from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.methods.output_hessian import OutputHessian, token_weights
from mqtui.engine.methods.solver import Layer, Siblings, Solver
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.fit.effort import SOLVED_ROWS
from mqtui.preset.methods import Needs

_HELD_OUT_SHARE = 0.25
_FEWEST_TOKENS = 16


class SolverTrial:
    """One module's inputs and gradients, kept while its block is loaded."""

    def __init__(self, linear: nn.Linear, quantizer: Quantizer, solver: Solver, needs: Needs) -> None:
        self._linear, self._quantizer, self._solver, self._needs = linear, quantizer, solver, needs
        self._inputs: list[Tensor] = []
        self._outputs: OutputHessian | None = None
        self.remaining: float | None = None
        """The cost after the solver, over that after the weighted search alone, if that could be told."""

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        gradient = gradient[:, :SOLVED_ROWS]
        self._outputs = self._outputs or OutputHessian.empty(gradient.shape[1], SOLVED_ROWS, x.device)
        self._inputs.append(x.to("cpu", self._linear.weight.dtype))
        self._outputs.add(gradient)

    def conclude(self) -> None:
        if not self._outputs:
            return
        outputs, x, self._outputs, self._inputs = self._outputs, torch.cat(self._inputs), None, []
        if len(x) < _FEWEST_TOKENS or not outputs.blocks.isfinite().all():
            return
        cut = round(len(x) * (1 - _HELD_OUT_SHARE))
        weight, quantizer, seen = self._linear.weight[:SOLVED_ROWS].float(), self._quantizer, LayerInput([""])
        seen.add(inputs := x[:cut].to(weight.device))
        given = outputs if Needs.GRADIENTS in self._needs else None
        hessian = HessianSum(
            x.shape[1], weight.device, None, token_weights([given], len(x))[:cut] if given else None
        )
        hessian.add(inputs)
        layer = Layer(quantizer, weight, quantizer.matrix_scales(lambda: [weight]), given)
        (solved,) = self._solver([Siblings([layer], *hessian.total())])
        held_out = x[cut:].to(weight) * outputs.squared_norms[cut:, None].sqrt()
        before = outputs.cost(held_out @ (quantizer.round_trip(weight, seen.importance()) - weight).T)
        after = outputs.cost(held_out @ (quantizer.decode(solved, weight.shape[1]) - weight).T)
        self.remaining = min(1.0, after / before) if before else 1.0
