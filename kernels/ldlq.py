"""Rounding with error feedback, for a panel of columns: what `Backend.round_panel` takes and returns.

This is the inner loop of GPTQ, in the equivalent form of LDLQ (Chee et al., QuIP, arXiv:2307.13304): a column
is rounded after the errors of the columns before it have been added to it, weighted by the Hessian's LDL
factor. Everything is stored transposed, so that a column is contiguous.

With `output_factor`, errors also travel down the rows (two-sided LDLQ: Tseng et al., YAQA, arXiv:2505.22988).
For the weights W [P, N] and their rounded values Ŵ:

    from_rows = (W − Ŵ) output_factorᵀ
    errors    = W − Ŵ + from_rows
    Ŵ         = round(W + from_rows + accumulated + input_factor errors)

Only the strictly lower triangles of both factors are read, so this is a recurrence.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui_kernels.codec import Element

PANEL = 128
"""The most columns in a panel. Beyond it, errors travel by matrix products."""
TWO_SIDED_PANEL = 64
"""The same with `output_factor`, where a kernel keeps more of each column in registers."""


@dataclass(frozen=True)
class Panel:
    """P columns of each of B matrices with N rows and G groups to a row. All is contiguous, on one device."""

    element: Element
    weights: Tensor  # fp32 [B, P, N]
    accumulated: Tensor  # fp32 [B, P, N], the error feedback from earlier panels
    input_factor: Tensor  # fp32 [B, P, P]; for p < j, column j gets [j, p] times column p's error
    groups: Tensor  # int64 [B, P], each column's index into `scales` and `zeros`
    scales: Tensor  # fp32 [B, G, N]
    zeros: Tensor  # fp32 [B, G, N]
    output_factor: Tensor | None = None
    """fp32 [B, N, R], the blocks of a block-diagonal matrix, one below the other; the last may be partial.
    For k < i % R, row i gets [i, k] times W − Ŵ of its block's k-th row."""

    def __post_init__(self) -> None:
        count, width, height = self.weights.shape
        if width > (most := PANEL if self.output_factor is None else TWO_SIDED_PANEL):
            raise ValueError(f"a panel has at most {most} columns, not {width}")
        grid = (count, self.scales.shape[1], height)
        shapes = [*[(count, width, height)] * 2, (count, width, width), (count, width), grid, grid]
        if self.output_factor is not None:
            shapes.append((count, height, self.output_factor.shape[-1]))
        for field, tensor, shape in zip(fields(self)[1:], self.tensors, shapes, strict=False):
            dtype = torch.int64 if field.name == "groups" else torch.float32
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.weights.device):
                raise ValueError(f"{field.name} must be {dtype} {list(shape)} on {self.weights.device}")
            if not tensor.is_contiguous():
                raise ValueError(f"{field.name} must be contiguous")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        required = self.weights, self.accumulated, self.input_factor, self.groups, self.scales, self.zeros
        return required if self.output_factor is None else (*required, self.output_factor)

    def of_columns(self, grid: Tensor) -> Tensor:
        """`scales` or `zeros` as [B, P, N]."""
        return torch.stack(
            [own.index_select(0, groups) for own, groups in zip(grid, self.groups, strict=True)]
        )


class RoundedPanel(NamedTuple):
    values: Tensor  # fp32 [B, P, N], on the grid
    errors: Tensor  # fp32 [B, P, N], `errors` of the formula above
