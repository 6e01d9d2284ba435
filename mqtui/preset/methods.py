"""How weights are rounded, and what is done to them first. The engine holds the work itself."""

from typing import Literal, NamedTuple

Search = Literal["rtn", "mse", "imatrix"]


class Method(NamedTuple):
    summary: str
    needs_calibration: bool
    search: Search
    """How its scales are chosen, or first chosen."""
    stands_for: tuple[str, str] | None = None
    """The rounding method and the transform, if it is short for a pair."""


class Transform(NamedTuple):
    summary: str
    needs_calibration: bool


TRANSFORMS = {"awq": Transform("enlarge the columns with large inputs before rounding", True)}

METHODS = {
    "rtn": Method("round to nearest, with the scale that spans each group", False, "rtn"),
    "mse": Method("search each group's scale for the least weight error", False, "mse"),
    "imatrix": Method("the same search, weighted by how strongly each input fires", True, "imatrix"),
    "gptq": Method("round column by column, correcting the rest for each error", True, "imatrix"),
    "guided": Method("gptq, guided by what the model's predictions depend on", True, "imatrix"),
    "awq": Method("the awq transform, then imatrix", True, "imatrix", ("imatrix", "awq")),
}
CALIBRATED_METHODS = tuple(name for name, method in METHODS.items() if method.needs_calibration)
SWEEPING_METHODS = ("gptq", "guided")
"""They round fp32 weights in turn, on the inputs that the model gives as quantized so far."""
