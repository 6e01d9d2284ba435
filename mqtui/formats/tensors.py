"""Tensors as a header describes them, and what a module's tensors amount to."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from mqtui.formats.ggml import GGML_TYPES
from mqtui.formats.schemes import Scheme

DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "I8", "U8", "BOOL"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
FLOAT_DTYPES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
"""The dtypes of unquantized weights, with the names that presets give them."""
SCALE_DTYPES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "e4m3": "F8_E4M3", "e8m0": "U8"}

DENSE = "dense"
UNREADABLE = "unreadable"


def tensor_bytes(dtype: str, shape: Iterable[int]) -> int:
    """For a ggml type, `shape` counts weights, and its last axis is a whole number of blocks."""
    if blocks := GGML_TYPES.get(dtype):
        return prod(shape) // blocks.group_size * (blocks.block_bytes or 0)
    return prod(shape) * DTYPE_BITS[dtype] // 8


def stored_scale_dtype(scheme: Scheme, preferred: str) -> str:
    """`preferred` applies where the format leaves the type of its scales open."""
    return SCALE_DTYPES.get(scheme.scale_type or "", preferred)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // max(divisor, 1))


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


Specs = Mapping[str, Spec]
"""A module's tensors, by what follows the module's name in theirs."""


class Stored(NamedTuple):
    """How a module's weight is held."""

    shape: tuple[int, ...]
    """Logical: [out, in] for a matrix, however it is packed."""
    scheme: Scheme | None = None
    layout: str = DENSE
    """`dense`, a compressed-tensors format like `pack-quantized`, another tool's layout or `unreadable`."""
    convention: str = ""
    """How the layout's tensors are to be understood, where writers differ."""
    reordered: bool = False
    """An index scatters each group's columns over the row."""
    fault: str = ""
    """Why it is unreadable."""


Settings = Mapping[str, Any]
"""A checkpoint's description of its quantization."""


@dataclass(frozen=True)
class Layout:
    """How another tool stores a quantized module."""

    names: tuple[str, ...]
    """What `Stored.layout` calls its variants."""
    parameters: frozenset[str]
    """Every tensor that it accounts for."""
    claims: Callable[[Specs, Settings], bool]
    """Whether tensors are this tool's."""
    read: Callable[[Specs, Settings], Stored]
    """What they hold. Raises `Misfit`, or else `ValueError` or `KeyError`, if they do not fit."""


class Misfit(ValueError):
    """Tensors that a layout claims and cannot read. The message says what they are."""


def require(condition: bool, otherwise: str = "") -> None:
    if not condition:
        raise Misfit(otherwise)
