"""GPTQ's column loop over a panel of columns: what `Backend.sweep` takes and returns.

Each column is rounded after it has taken on its share of the errors of those before it. Rows never meet, so
everything is stored transposed, and a kernel gives each lane or thread rows of its own.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui_kernels.codec import Element

PANEL = 128
"""The most columns in a panel. Beyond it, errors travel by matrix products."""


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

    def __post_init__(self) -> None:
        count, width, height = self.weights.shape
        if width > PANEL:
            raise ValueError(f"a panel has at most {PANEL} columns, not {width}")
        grid = (count, self.steps.shape[1], height)
        shapes = *[(count, width, height)] * 2, (count, width, width), (count, width), grid, grid
        for field, tensor, shape in zip(fields(self)[1:], self.tensors, shapes, strict=True):
            dtype = torch.int64 if field.name == "groups" else torch.float32
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.weights.device):
                raise ValueError(f"{field.name} must be {dtype} {list(shape)} on {self.weights.device}")
            if not tensor.is_contiguous():
                raise ValueError(f"{field.name} must be contiguous")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.weights, self.carried, self.shares, self.groups, self.steps, self.zeros

    def of_columns(self, grid: Tensor) -> Tensor:
        """`steps` or `zeros` as [B, P, N]."""
        return grid.take_along_dim(self.groups[:, :, None], 1)


class Swept(NamedTuple):
    values: Tensor  # fp32 [B, P, N], on the grid
    errors: Tensor  # fp32 [B, P, N], the weights less what the values stand for
