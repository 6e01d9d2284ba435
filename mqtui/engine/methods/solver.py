"""What a method that needs a Hessian is given, and how calibration and `fit` call it."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor

from mqtui.engine.methods.output_hessian import OutputHessian
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.preset.methods import METHODS
from mqtui_kernels.codec import Quantized


class Layer(NamedTuple):
    """One linear layer to quantize."""

    quantizer: Quantizer
    weight: Tensor  # [N, K]
    scales: MatrixScales
    output_hessian: OutputHessian | None = None
    """Given if the method needs gradients, and they reach this layer."""


class CrossTerm(NamedTuple):
    """How far the quantized model has strayed from the original one, whose values are marked ₀.

    With it a layer aims at the original model's outputs, and so undoes error from the layers before it
    (asymmetric calibration: Li et al., GPTAQ, arXiv:2504.02692; Arai and Ichikawa, QEP, arXiv:2504.09629).
    """

    matrix: Tensor
    """(X₀ − X)ᵀΩX [K, K], where Ω holds the tokens' weights."""
    in_output_space: bool = False
    """The matrix is (X₀Wᵀ − XWᵀ + r(R₀ − R))ᵀΩX [N, K] instead. R is the residual stream, for a layer whose
    output is added to that, and r the part of its error to undo. A layer that narrows its input takes this
    form too, which is smaller."""


class Siblings(NamedTuple):
    """Layers that share their input X, as q, k and v do. A solver may overwrite the Hessian."""

    layers: Sequence[Layer]
    hessian: Tensor
    """XᵀΩX [K, K], from `HessianSum.total`. Ω is `token_weights` for layers with output Hessians, or 1."""
    cross_term: CrossTerm | None = None


Solver = Callable[[Sequence[Siblings]], list[Quantized]]
"""Quantizes the layers of all the sets, in order. It gets many sets at once, so that it can batch experts."""


def solver_of(method: str | None) -> Solver:
    name = method and METHODS[method].solver
    assert name, f"{method} has no solver"
    solver: Solver = resolve_name(name)
    return solver
