"""The formats mqtui writes, and the schemes made from them."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

BLOCK_SIZE = 128


@dataclass(frozen=True)
class Format:
    element: str
    """The number type of one weight, as the kernels name it."""
    strategies: dict[int, tuple[str, ...]]
    """The strategies allowed at each activation width."""
    storage: str
    """compressed-tensors' name for the layout of the weight-only scheme."""
    summary: str
    group_size: int = 128
    scale_type: str | None = None
    """Set where the format dictates its scale type, and with it the group size."""
    activation_storage: str | None = None
    """The layout with quantized activations, where it differs."""


_ANY = ("channel", "tensor", "block")
FORMATS = {
    "int4": Format(
        "int4",
        {16: ("group", "channel"), 8: ("group", "channel")},
        "pack-quantized",
        "4-bit integers: about a quarter of the size, on any recent GPU",
        group_size=32,
    ),
    "int8": Format(
        "int8",
        {16: ("group", "channel"), 8: ("channel", "tensor")},
        "pack-quantized",
        "8-bit integers: half the size and nearly lossless",
        activation_storage="int-quantized",
    ),
    "fp8": Format(
        "e4m3",
        {8: _ANY, 16: _ANY},
        "naive-quantized",
        "8-bit floats: half the size, fastest on Ada, Hopper and later",
        activation_storage="float-quantized",
    ),
    "nvfp4": Format(
        "e2m1",
        {16: ("group",), 4: ("group",)},
        "nvfp4-pack-quantized",
        "4-bit floats with an FP8 scale per 16: native on Blackwell",
        group_size=16,
        scale_type="e4m3",
    ),
    "mxfp4": Format(
        "e2m1",
        {16: ("group",), 4: ("group",)},
        "mxfp4-pack-quantized",
        "4-bit floats with a power-of-two scale per 32: small but coarse",
        group_size=32,
        scale_type="e8m0",
    ),
    "mxfp8": Format(
        "e4m3",
        {8: ("group",)},
        "mxfp8-quantized",
        "8-bit floats with a power-of-two scale per 32",
        group_size=32,
        scale_type="e8m0",
    ),
}

METHODS = {
    "rtn": "round to nearest, with the scale that spans each group",
    "mse": "search each group's scale for the least weight error",
    "imatrix": "the same search, weighted by how strongly each input fires",
    "gptq": "round column by column, correcting the rest for each error",
    "awq": "enlarge the columns with large inputs before rounding",
}
CALIBRATED_METHODS = ("imatrix", "gptq", "awq")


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
    """Everything a runtime must know to run a module. A stored one may lie outside `FORMATS`."""

    format: str
    strategy: str
    group_size: int | None = None
    symmetric: bool = True
    activations: Activations | None = None
    block: tuple[int, int] | None = None

    @property
    def bits(self) -> int:
        return int(self.format[-1])

    @property
    def is_integer(self) -> bool:
        return self.format.startswith("int")

    @property
    def activation_bits(self) -> int:
        return self.activations.bits if self.activations else 16

    @property
    def input_scale_name(self) -> str | None:
        return self.activations.scale_name if self.activations else None

    @property
    def weights_only(self) -> "Scheme":
        return replace(self, activations=None)

    @property
    def storage(self) -> str:
        """The compressed-tensors layout that mqtui writes this scheme in."""
        known = FORMATS.get(self.format)
        if known is None:
            return "pack-quantized"
        return (known.activation_storage if self.activations else None) or known.storage

    @property
    def label(self) -> str:
        words = [] if self.is_integer else [self.format.upper()]
        words.append(f"W{self.bits}A{self.activation_bits}")
        if self.is_integer or self.format == "fp8":
            words.append(f"g{self.group_size}" if self.strategy == "group" else self.strategy)
        if not self.symmetric:
            words.append("asym")
        if self.input_scale_name == "input_scale":
            words.append("static")
        return " ".join(words)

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
    """The scheme for one of the combinations that `FORMATS` allows."""
    group_size = (group_size or FORMATS[format].group_size) if strategy == "group" else None
    block = (BLOCK_SIZE, BLOCK_SIZE) if strategy == "block" else None
    kind = "int" if format.startswith("int") else "float"
    if activation_bits == 16:
        activations = None
    elif format == "nvfp4":
        activations = Activations(4, kind, "tensor_group", "local", group_size)
    elif block or FORMATS[format].scale_type:
        activations = Activations(activation_bits, kind, "group", True, group_size or BLOCK_SIZE)
    elif not dynamic or (format, strategy) == ("fp8", "tensor"):
        activations = Activations(8, kind, "tensor", dynamic)
    else:
        activations = Activations(8, kind, "token")
    return Scheme(format, strategy, group_size, symmetric, activations, block)
