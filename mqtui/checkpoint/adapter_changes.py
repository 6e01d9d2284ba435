"""What an adapter does to one tensor of its base, described by headers alone."""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.formats.tensors import tensor_bytes


class Matrix(NamedTuple):
    """Some rows and columns of a stored tensor, whose shape is flattened to two axes."""

    tensor: TensorInfo
    rows: range
    columns: range
    is_transposed: bool = False

    @classmethod
    def of(cls, tensor: TensorInfo, row_axes: int = 1) -> "Matrix":
        """The whole tensor. Its first `row_axes` axes become rows, and the others columns."""
        height, width = prod(tensor.shape[:row_axes]), prod(tensor.shape[row_axes:])
        return cls(tensor._replace(shape=(height, width)), range(height), range(width))

    @property
    def shape(self) -> tuple[int, int]:
        height, width = len(self.rows), len(self.columns)
        return (width, height) if self.is_transposed else (height, width)

    def transposed(self, condition: bool = True) -> "Matrix":
        return self._replace(is_transposed=self.is_transposed != condition)

    def take(self, rows: range | None = None, columns: range | None = None) -> "Matrix":
        if self.is_transposed:
            rows, columns = columns, rows
        return Matrix(
            self.tensor, self.rows[as_slice(rows)], self.columns[as_slice(columns)], self.is_transposed
        )


def as_slice(part: range | None) -> slice:
    return slice(None) if part is None else slice(part.start, part.stop, part.step)


class Lora(NamedTuple):
    """Adds `scaling * up @ down` to a matrix."""

    up: Matrix
    """LoRA's B, [out, rank]."""
    down: Matrix
    """LoRA's A, [rank, in]."""
    scaling: float
    is_transposed: bool = False
    """Whether the matrix is stored as [in, out], as embeddings, Conv1D and some stacked experts are."""
    is_rounded: bool = False
    """Whether PEFT rounds the product to the weight's dtype before adding it."""
    magnitude: TensorInfo | None = None
    """DoRA then rescales each output's weights to this norm."""
    blocks: tuple[int, int] = (1, 1)
    """BD-LoRA stores only the blocks on the diagonal of `up` or of `down`. These are their numbers."""
    outputs: range | None = None
    """The outputs that it changes, if not all: an expert's gate or up rows in a stacked tensor."""
    decomposition: str = ""
    """`pissa` or `olora`, if the factors began as a part of the matrix, which was taken out of it."""


class Tokens(NamedTuple):
    """Rows that were trained one by one, and replace the base's."""

    ids: tuple[int, ...]
    values: Matrix


@dataclass(eq=False, slots=True)
class Change:
    """A tensor is one matrix, or one for each expert if it is stacked. The mappings go by that index."""

    base: TensorInfo
    shape: tuple[int, ...]
    """As merged. A vocabulary may have grown."""
    is_stacked: bool = False
    quantized: Module | None = None
    """If the base holds it quantized, the module to decode. `base` then only describes the result."""
    saved: dict[int, Matrix] = field(default_factory=dict)
    """Fully trained matrices, which replace the base's."""
    loras: dict[int, list[Lora]] = field(default_factory=dict)
    addend: tuple[Matrix, float] | None = None
    """What `lora_bias` adds to a bias, and its scaling."""
    tokens: Tokens | None = None

    @property
    def row_axes(self) -> int:
        return 2 if self.is_stacked else 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return prod(self.shape[self.row_axes - 1 : self.row_axes]), prod(self.shape[self.row_axes :])

    def merged_tensor(self, name: str) -> TensorInfo:
        """It keeps the base's file and offset, and so its order."""
        size_bytes = tensor_bytes(self.base.dtype, self.shape)
        return self.base._replace(name=name, shape=self.shape, size_bytes=size_bytes)
