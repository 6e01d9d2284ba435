"""How weights are rounded, and what is done to them first.

A row names its work as `module:function`, which is imported only when a job needs it.
"""

from enum import Flag, auto
from typing import NamedTuple


class Needs(Flag):
    """What calibration must measure for a method."""

    NOTHING = 0
    IMPORTANCE = auto()
    """The mean square of each input column, which weighs the search for scales.

    A solver weighs by its Hessian instead. It needs this for the experts that lose all their tokens.
    """
    HESSIAN = auto()
    """XᵀX of the inputs that the model gives as quantized so far."""
    GRADIENTS = auto()
    """The gradient of the model's loss at the layer's output."""

    def for_role(self, role: str | None) -> "Needs":
        """Experts get other tokens once the model is quantized, and the head's gradient is the loss's own.

        A vision tower is calibrated apart from the text.
        """
        return self & ~Needs.GRADIENTS if role in ("moe.routed", "lm_head", "vision") else self


class Method(NamedTuple):
    summary: str
    needs: Needs = Needs.NOTHING
    solver: str | None = None
    """An `engine.methods.solver.Solver`, if it needs a Hessian. Otherwise weights go to the nearest code."""
    searches_scales: bool = True


class Transform(NamedTuple):
    """A change to a block's weights that keeps its function. Calibration makes it before rounding."""

    summary: str
    planner: str
    """A `plan.transforms.Planner`, which says from the headers what will change."""
    work: str
    """An `engine.transforms.block.Work`, which changes a loaded block."""


METHODS = {
    "rtn": Method("round to nearest, with the scale that spans each group", searches_scales=False),
    "mse": Method("search each group's scale for the least weight error"),
    "imatrix": Method("the same search, weighted by the size of each input", Needs.IMPORTANCE),
    "gptq": Method(
        "round column by column, correcting the rest for each error",
        Needs.IMPORTANCE | Needs.HESSIAN,
        "mqtui.engine.methods.gptq:quantize",
    ),
    "guided": Method(
        "gradient-weighted GPTQ, the most accurate",
        Needs.IMPORTANCE | Needs.HESSIAN | Needs.GRADIENTS,
        "mqtui.engine.methods.guided:quantize",
    ),
}
AUTO = "auto"
"""A plan replaces it with the first of `BEST_FIRST` that the model allows and the machine can afford."""
BEST_FIRST = ("guided", "gptq", "imatrix")
UNCALIBRATED = "mse"
"""The best method that does not run the model."""
TRANSFORMS = {
    "awq": Transform(
        "enlarge the columns with large inputs before rounding",
        "mqtui.plan.awq:plan_awq",
        "mqtui.engine.transforms.awq:rescale",
    )
}
AFTER_TRANSFORM = "imatrix"
"""A transform's name may stand as a method. It then means that transform, followed by this method."""
