"""GPTQ's column loop over a panel of columns: what `Backend.sweep` takes and returns.

Each column is rounded after it has taken on its share of the errors of those before it. Everything is stored
transposed, so that a column is contiguous.

With `row_shares`, errors also travel down the rows (two-sided LDLQ: Tseng et al., YAQA, arXiv:2505.22988).
For the weights W [P, N] and their rounded values Ŵ:

    from_rows = (W − Ŵ) row_sharesᵀ
    errors    = W − Ŵ + from_rows
    Ŵ         = round(W + from_rows + carried + shares errors)

Only the strictly lower triangles of both kinds of shares are read, so this is a recurrence.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui_kernels.codec import Element

PANEL = 128
"""The most columns in a panel. Beyond it, errors travel by matrix products."""
TWO_SIDED_PANEL = 64
"""The same with `row_shares`, where a kernel keeps more of each column in registers."""


@dataclass(frozen=True)
class Panel:
    """P columns of each of B matrices with N rows and G groups to a row. All is contiguous, on one device."""

    element: Element
    weights: Tensor  # fp32 [B, P, N]
    carried: Tensor  # fp32 [B, P, N], what the columns take on from earlier panels
    shares: Tensor  # fp32 [B, P, P]; for p < j, column j takes on shares[j, p] of column p's error
    groups: Tensor  # int64 [B, P], each column's place in `steps` and `zeros`
    steps: Tensor  # fp32 [B, G, N]
    zeros: Tensor  # fp32 [B, G, N]
    row_shares: Tensor | None = None
    """fp32 [B, N, R]. Rows come in blocks of R, of which the last may be partial. For k < i % R, row i takes
    on [i, k] of the error of its block's k-th row."""

    def __post_init__(self) -> None:
        count, width, height = self.weights.shape
        if width > (most := PANEL if self.row_shares is None else TWO_SIDED_PANEL):
            raise ValueError(f"a panel has at most {most} columns, not {width}")
        grid = (count, self.steps.shape[1], height)
        shapes = [*[(count, width, height)] * 2, (count, width, width), (count, width), grid, grid]
        if self.row_shares is not None:
            shapes.append((count, height, self.row_shares.shape[-1]))
        for field, tensor, shape in zip(fields(self)[1:], self.tensors, shapes, strict=False):
            dtype = torch.int64 if field.name == "groups" else torch.float32
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.weights.device):
                raise ValueError(f"{field.name} must be {dtype} {list(shape)} on {self.weights.device}")
            if not tensor.is_contiguous():
                raise ValueError(f"{field.name} must be contiguous")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        required = self.weights, self.carried, self.shares, self.groups, self.steps, self.zeros
        return required if self.row_shares is None else (*required, self.row_shares)

    def of_columns(self, grid: Tensor) -> Tensor:
        """`steps` or `zeros` as [B, P, N]."""
        return torch.stack(
            [own.index_select(0, groups) for own, groups in zip(grid, self.groups, strict=True)]
        )


class Swept(NamedTuple):
    values: Tensor  # fp32 [B, P, N], on the grid
    errors: Tensor  # fp32 [B, P, N], the weights less what the values stand for, plus `from_rows`
