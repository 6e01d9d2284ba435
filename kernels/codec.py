"""What a quantized matrix is: its format, its tensors, and the limits that every back end shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

Element = Literal[
    "int2",
    "int3",
    "int4",
    "int5",
    "int6",
    "int7",
    "int8",
    "int8-narrow",
    "uint2",
    "uint4",
    "uint5",
    "iq4",
    "e4m3",
    "e2m1",
]
ScaleType = Literal["bf16", "fp16", "fp32", "e4m3", "e8m0"]


@dataclass(frozen=True)
class Grid:
    """The values that one element can take."""

    bits: int
    lowest: float
    highest: float
    # Floats only: the fraction's width, and the exponent below which values are evenly spaced.
    mantissa_bits: int = 0
    min_exponent: int = 0
    has_nan: bool = False  # codes above `highest` are NaN
    levels: tuple[float, ...] = ()  # a table of unevenly spaced integers, rising, which the codes index

    @property
    def is_table(self) -> bool:
        return bool(self.levels)

    @property
    def midpoints(self) -> tuple[float, ...]:
        """Between neighbouring levels. A value on one rounds down."""
        return tuple((lower + upper) / 2 for lower, upper in pairwise(self.levels))

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits == 0

    @property
    def half_range(self) -> float:
        """Half the range: 7.5 for int4, 448 for e4m3."""
        return (self.highest - self.lowest) / 2

    @property
    def per_top_binade(self) -> float:
        """One over the largest power of two on the grid, from which MX derives its scales."""
        return 2.0 ** -math.floor(math.log2(self.highest))

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    @property
    def bias_difference(self) -> int:
        """What separates a normal float's code from the leading bits of the same number in fp32."""
        return (126 + self.min_exponent) << self.mantissa_bits


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GRIDS: dict[Element, Grid] = {
    "int2": Grid(2, -2.0, 1.0),
    "int3": Grid(3, -4.0, 3.0),
    "int4": Grid(4, -8.0, 7.0),
    "int5": Grid(5, -16.0, 15.0),
    "int6": Grid(6, -32.0, 31.0),
    "int7": Grid(7, -64.0, 63.0),
    "int8": Grid(8, -128.0, 127.0),
    "int8-narrow": Grid(8, -127.0, 127.0),
    "uint2": Grid(2, 0.0, 3.0),
    "uint4": Grid(4, 0.0, 15.0),
    "uint5": Grid(5, 0.0, 31.0),
    "iq4": Grid(4, -127.0, 113.0, levels=tuple(map(float, _IQ4_LEVELS))),
    "e4m3": Grid(8, -448.0, 448.0, mantissa_bits=3, min_exponent=-6, has_nan=True),
    "e2m1": Grid(4, -6.0, 6.0, mantissa_bits=1, min_exponent=0),
}

_SCALE_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
}

SUPER_BLOCK_SIZE = 256


@dataclass(frozen=True)
class SuperBlock:
    """The groups in each 256 columns store small integers, which multiply two FP16 scales that they share.

    A group's scale is its multiplier times the first. With an unsigned element it also has an offset,
    another multiplier times the second, and a weight is scale × code − offset. Both products are exact in
    fp32. `Quantized.scale` holds a record of bytes for each super-block: the two FP16 scales, the scales'
    int8 multipliers, and the offsets'.
    """

    lowest: int  # of a multiplier
    highest: int


@dataclass(frozen=True)
class Codec:
    """A storage format. Each scale serves a group of `block_rows` × `group_size` weights."""

    element: Element
    scale_type: ScaleType  # e4m3 is NVFP4's, with a global scale; e8m0 is MX's
    group_size: int  # the last group of a row may be partial
    block_rows: int = 1  # so may the last block
    symmetric: bool = True
    packed: bool = True  # integers only: offset codes in int32 words, or else one int8 a value
    signed_scales: bool = False  # each takes the sign that gives its group's largest weight the lowest code
    super_block: SuperBlock | None = None

    def __post_init__(self) -> None:
        if self.group_size < 1 or self.block_rows < 1:
            raise ValueError(f"a group needs at least one row and one column: {self}")
        if not (self.symmetric or self.grid.is_integer):
            raise ValueError(f"only integers have zero points: {self}")
        if self.signed_scales and not (self.symmetric and self.grid.is_integer):
            raise ValueError(f"only symmetric integers gain from signed scales: {self}")
        kind = self.scale_type, self.block_rows, self.symmetric, self.signed_scales
        if self.super_block and (kind != ("fp16", 1, True, False) or self.group_size not in (16, 32)):
            raise ValueError(f"a super-block has fp16 scales over plain groups of 16 or 32: {self}")

    @property
    def grid(self) -> Grid:
        return GRIDS[self.element]

    @property
    def group_length(self) -> int:
        """The weights that share a scale."""
        return self.group_size * self.block_rows

    @property
    def has_offsets(self) -> bool:
        return self.super_block is not None and self.grid.lowest == 0

    @property
    def groups_per_super_block(self) -> int:
        return SUPER_BLOCK_SIZE // self.group_size

    @property
    def record_bytes(self) -> int:
        """What a super-block takes in `Quantized.scale`."""
        return 4 + 2 * self.groups_per_super_block

    @property
    def qmax(self) -> float:
        """Where plain rounding puts a group's largest magnitude."""
        return -self.grid.lowest if self.signed_scales else self.grid.half_range

    @property
    def has_global_scale(self) -> bool:
        return self.scale_type == "e4m3"

    @property
    def code_bits(self) -> int:
        """Bits that one value occupies in `Quantized.codes`."""
        return 8 if self.grid.is_integer and not self.packed else self.grid.bits

    @property
    def code_offset(self) -> int:
        """What is added to an integer before it is stored. A table's levels are stored as their indices."""
        return -int(self.grid.lowest) if self.grid.is_integer and self.packed else 0

    @property
    def codes_dtype(self) -> torch.dtype:
        if self.grid.is_integer:
            return torch.int32 if self.packed else torch.int8
        return torch.float8_e4m3fn if self.element == "e4m3" else torch.uint8

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int8 if self.super_block else _SCALE_DTYPES[self.scale_type]

    @property
    def min_scale(self) -> float:
        """The smallest scale that `encode` chooses: storable, and with a finite reciprocal."""
        return {"fp16": 2.0**-24, "e4m3": 2.0**-9}.get(self.scale_type, 2.0**-126)

    @property
    def max_scale(self) -> float:
        """The largest: storable, and finite in fp32 when multiplied by any code."""
        largest_code = self.grid.highest - self.grid.lowest if self.grid.is_integer else self.grid.highest
        limit = 2.0 ** (128 - int(largest_code).bit_length())
        return {"fp16": 65504.0, "e4m3": 448.0}.get(self.scale_type, limit)

    @property
    def least_unit(self) -> float:
        """Kernels square errors in units near the weights' size, but no smaller than this.

        A table has no zero, and an offset may miss it, so that the error of tiny weights can far exceed them.
        """
        return self.min_scale if self.grid.is_table or self.super_block else 2.0**-126

    def codes_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, math.ceil(columns * self.code_bits / (8 * self.codes_dtype.itemsize))

    def groups_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return math.ceil(rows / self.block_rows), math.ceil(columns / self.group_size)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        if self.super_block:
            return rows, columns // SUPER_BLOCK_SIZE * self.record_bytes
        return self.groups_shape(rows, columns)


@dataclass(frozen=True)
class Quantized:
    """A stored matrix: value = (code − zero_point) × (scale / global_scale), but for a `SuperBlock`."""

    codes: Tensor  # exactly as stored: `Codec.codes_shape` and `Codec.codes_dtype`
    scale: Tensor  # `Codec.scale_shape` and `Codec.scale_dtype`
    zero_point: Tensor | None = None  # int8, signed, not packed, shaped like `scale`
    global_scale: float = 1.0


@dataclass(frozen=True)
class Encoded:
    """A quantized matrix, with unweighted sums over all its elements."""

    quantized: Quantized
    squared_error: float
    squared_norm: float


@dataclass(frozen=True)
class EncodedStack:
    """B quantized matrices of one shape. The tensors are those of `Quantized`, with B as a first axis."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scales: Sequence[float]
    sums: Sequence[Sequence[float]]  # each matrix's squared error and squared norm

    @classmethod
    def of(cls, matrices: Sequence[Encoded]) -> Self:
        def stacked(name: str) -> Tensor:
            tensors = [getattr(matrix.quantized, name) for matrix in matrices]
            return torch.stack(tensors) if len(tensors) > 1 else tensors[0].unsqueeze(0)

        return cls(
            stacked("codes"),
            stacked("scale"),
            None if matrices[0].quantized.zero_point is None else stacked("zero_point"),
            [matrix.quantized.global_scale for matrix in matrices],
            [(matrix.squared_error, matrix.squared_norm) for matrix in matrices],
        )

    def __getitem__(self, index: int) -> Encoded:
        zero_point = None if self.zero_point is None else self.zero_point[index]
        quantized = Quantized(self.codes[index], self.scale[index], zero_point, self.global_scales[index])
        return Encoded(quantized, *self.sums[index])


class NonFiniteError(ValueError):
    """A weight is NaN or infinite."""

    def __init__(self, message: str = "a weight is NaN or infinite") -> None:
        super().__init__(message)


def nvfp4_global_scale(amax: float) -> float:
    """The fp32 global scale that puts `amax` at the largest element under the largest group scale."""
    if amax == 0:
        return 1.0
    # The ceiling keeps the smallest group scale, 2^-9, a normal fp32 number once it is divided by this.
    return float(np.float32(min(GRIDS["e4m3"].highest * GRIDS["e2m1"].highest / amax, 2.0**117)))
