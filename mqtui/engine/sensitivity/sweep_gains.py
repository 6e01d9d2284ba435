"""How much of a module's rounding error a sweep removes. Modules differ several times over in that.

Each module's first rows are really rounded both ways, and judged on tokens that neither rounding saw.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.hessian import HessianSum
from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.quantize import gptq, guided
from mqtui.engine.quantize.guided import Guide
from mqtui.engine.quantize.quantizer import Quantizer

_ROWS = 512
_HELD_OUT_SHARE = 0.25
_FEWEST_TOKENS = 16


class SweepTrial:
    """One module's inputs and gradients, kept while its block is loaded."""

    def __init__(self, linear: nn.Linear, quantizer: Quantizer, is_guided: bool) -> None:
        self._linear, self._quantizer, self._is_guided = linear, quantizer, is_guided
        self._inputs: list[Tensor] = []
        self._guide: Guide | None = None
        self.remaining = 1.0
        """The cost after the sweep, over that after the weighted search alone."""

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        self._guide = self._guide or Guide.empty(min(_ROWS, gradient.shape[1]), _ROWS, x.device)
        self._inputs.append(x.to("cpu", self._linear.weight.dtype))
        self._guide.add(gradient[:, :_ROWS])

    def conclude(self) -> None:
        if not self._guide:
            return
        guide, x, self._guide, self._inputs = self._guide, torch.cat(self._inputs), None, []
        if len(x) < _FEWEST_TOKENS or not guide.products.isfinite().all():
            return
        cut = round(len(x) * (1 - _HELD_OUT_SHARE))
        weight, quantizer, seen = self._linear.weight[:_ROWS].float(), self._quantizer, LayerInput([""])
        seen.add(inputs := x[:cut].to(weight.device))
        hessian = HessianSum(
            x.shape[1],
            weight.device,
            None,
            guided.token_weights([guide], len(x))[:cut] if self._is_guided else None,
        )
        hessian.add(inputs)
        sets = [
            gptq.Siblings([(quantizer, weight, quantizer.matrix_scales(lambda: [weight]))], *hessian.total())
        ]
        (swept,) = guided.quantize(sets, [guide]) if self._is_guided else gptq.quantize(sets)
        held_out = x[cut:].to(weight) * guide.token_energy[cut:, None].sqrt()
        before, after = (
            guide.cost(held_out @ (rounded - weight).T)
            for rounded in (
                quantizer.round_trip(weight, seen.importance()),
                quantizer.decode(swept, weight.shape[1]),
            )
        )
        self.remaining = min(1.0, after / before) if before else 1.0


def conclude(trials: Mapping[str, SweepTrial]) -> None:
    for trial in trials.values():
        trial.conclude()
