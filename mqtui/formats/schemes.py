"""A scheme: a number format, which weights share a scale, and how the module's input is quantized."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Literal, NamedTuple

from mqtui.formats.format import PACKED, Format
from mqtui.formats.registry import FORMATS

BLOCK_SIZE = 128
GROUP_SIZES = (16, 32, 64, 128, 256)
"""The group sizes that the app offers and that messages suggest."""


class Shorthand(NamedTuple):
    format: str
    activation_bits: int
    strategy: str
    group_size: int | None = None
    symmetric: bool = True
    dynamic: bool = True


SHORTHANDS = {
    "W4A16": Shorthand("int4", 16, "group", 128),
    "W4A16_ASYM": Shorthand("int4", 16, "group", 128, symmetric=False),
    "W8A16": Shorthand("int8", 16, "group", 128),
    **{f"W{bits}A16": Shorthand(f"int{bits}", 16, "group", 128) for bits in (2, 3, 5, 6, 7)},
    "W8A8": Shorthand("int8", 8, "channel"),
    "W4A8": Shorthand("int4", 8, "group", 128),
    "FP8": Shorthand("fp8", 8, "tensor", dynamic=False),
    "FP8_DYNAMIC": Shorthand("fp8", 8, "channel"),
    "FP8_BLOCK": Shorthand("fp8", 8, "block"),
    "NVFP4": Shorthand("nvfp4", 4, "group"),
    "NVFP4A16": Shorthand("nvfp4", 16, "group"),
    "MXFP4": Shorthand("mxfp4", 4, "group"),
    "MXFP4A16": Shorthand("mxfp4", 16, "group"),
    "MXFP8": Shorthand("mxfp8", 8, "group"),
}


@dataclass(frozen=True)
class Activations:
    """How a module's input is quantized when it runs, in compressed-tensors' terms."""

    bits: int
    type: str
    strategy: str
    dynamic: bool | Literal["local"] = True
    group_size: int | None = None
    symmetric: bool = True

    @property
    def scale_name(self) -> str | None:
        """The measured scale that must be stored beside the weight, if any."""
        if self.dynamic == "local":
            return "input_global_scale"
        return None if self.dynamic else "input_scale"


@dataclass(frozen=True)
class Scheme:
    """Everything a runtime must know to run a module."""

    format: str
    strategy: str
    group_size: int | None = None
    symmetric: bool = True
    activations: Activations | None = None
    block: tuple[int, int] | None = None

    def __hash__(self) -> int:
        """Plans look schemes up thousands of times, and the label tells nearly all apart."""
        return hash(self.label)

    @property
    def definition(self) -> Format:
        return FORMATS[self.format]

    @property
    def bits(self) -> int:
        return self.definition.bits

    @property
    def is_integer(self) -> bool:
        return self.definition.is_integer

    @property
    def scale_type(self) -> str | None:
        """The type of the scales, where the format dictates it."""
        return self.definition.scale_type

    @property
    def has_free_group_size(self) -> bool:
        """Whether a preset may choose how many weights share a scale. ggml's integer types fix that."""
        return self.is_integer and not self.scale_type

    @property
    def has_global_scale(self) -> bool:
        return self.definition.has_global_scale

    @property
    def activation_bits(self) -> int:
        return self.activations.bits if self.activations else 16

    @property
    def admits_signed_scales(self) -> bool:
        """Kernels that multiply quantized activations may read a scale as unsigned."""
        return self.is_integer and self.symmetric and not self.activations and not self.scale_type

    @property
    def input_scale_name(self) -> str | None:
        return self.activations.scale_name if self.activations else None

    @cached_property
    def weights_only(self) -> "Scheme":
        return replace(self, activations=None)

    @cached_property
    def storage(self) -> str:
        """The compressed-tensors layout that mqtui writes this scheme in."""
        return (self.definition.activation_storage if self.activations else None) or self.definition.storage

    @cached_property
    def label(self) -> str:
        if self.definition.block_bytes:
            return self.format
        words = [] if self.format == f"int{self.bits}" else [self.format.upper()]
        words.append(f"W{self.bits}A{self.activation_bits}")
        if not self.scale_type:
            words.append(f"g{self.group_size}" if self.strategy == "group" else self.strategy)
        if not self.symmetric:
            words.append("asym")
        if self.input_scale_name == "input_scale":
            words.append("static")
        return " ".join(words)

    @property
    def group_width(self) -> int:
        """The columns that one scale of the weight, or of the input, spans; 1 if there are no groups."""
        return self.group_size or (self.activations and self.activations.group_size) or 1

    @cached_property
    def word_width(self) -> int:
        """The fewest columns that fill whole packed words."""
        return 32 // gcd(32, self.bits) if self.storage == PACKED else 1

    def divides(self, columns: int) -> bool:
        """Whether rows of this width fill whole groups and whole packed words."""
        return columns % self.group_width == 0 and columns % self.word_width == 0

    def nearest_dividing(self, columns: int) -> "Scheme | None":
        """This scheme or, if it does not divide the width, its format's fallback. None if neither does."""
        if self.divides(columns):
            return self
        fallback = self.definition.fallback
        return ggml_scheme(fallback).nearest_dividing(columns) if fallback else None

    def tile(self, rows: int, columns: int) -> tuple[int, int]:
        """How many rows and columns of a [rows, columns] weight share one scale."""
        if self.strategy == "tensor":
            return rows, columns
        return self.block or (1, self.group_size or columns)


def make_scheme(
    format: str,
    activation_bits: int,
    strategy: str,
    group_size: int | None = None,
    symmetric: bool = True,
    dynamic: bool = True,
) -> Scheme:
    """The scheme for one of the combinations that the format allows."""
    definition = FORMATS[format]
    group_size = (group_size or definition.group_size) if strategy == "group" else None
    block = (BLOCK_SIZE, BLOCK_SIZE) if strategy == "block" else None
    if activation_bits == 16:
        activations = None
    elif definition.has_global_scale:
        activations = Activations(activation_bits, definition.type, "tensor_group", "local", group_size)
    elif block or definition.scale_type:
        activations = Activations(activation_bits, definition.type, "group", True, group_size or BLOCK_SIZE)
    elif not dynamic or (strategy == "tensor" and not definition.is_integer):
        activations = Activations(activation_bits, definition.type, "tensor", dynamic)
    else:
        activations = Activations(activation_bits, definition.type, "token")
    return Scheme(format, strategy, group_size, symmetric, activations, block)


def ggml_scheme(name: str) -> Scheme:
    """The one scheme of a ggml type, such as Q4_K."""
    return make_scheme(name, 16, "group")
