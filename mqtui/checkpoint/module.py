"""A module: the tensors that share a name but for its last part."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.roles import Kind, Place
from mqtui.formats import compressed_tensors
from mqtui.formats.layouts import FOREIGN_LAYOUTS, FOREIGN_PARAMETERS
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import FLOAT_DTYPES, UNREADABLE, Spec, Stored


class Slice(NamedTuple):
    """Where one expert's projection lies in a stacked tensor of experts."""

    stacked: "Module"
    expert: int
    rows: range
    """Its output rows within the expert's [out, in] matrix; gpt-oss interleaves them."""
    transposed: bool
    """Whether the stacked tensor holds each expert as [in, out]."""


@dataclass(slots=True, eq=False)
class Module:
    """Never changed. It is not frozen only because that makes it four times as slow to build."""

    name: str
    tensors: dict[str, TensorInfo]
    """By the last part of their names. A slice has its stacked tensor's; a tied head, the embedding's."""
    stored: Stored
    place: Place
    slice: Slice | None = None
    tied: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.stored.scheme

    @property
    def layout(self) -> str:
        return self.stored.layout

    @property
    def role(self) -> str | None:
        return self.place.role

    @property
    def kind(self) -> Kind:
        return self.place.kind

    @property
    def layer(self) -> int | None:
        return self.place.layer

    @property
    def is_stacked(self) -> bool:
        return len(self.shape) == 3 and self.role == "moe.routed"

    @property
    def is_bare(self) -> bool:
        """Whether its weight is a parameter of its parent, and so has no `.weight` in its name."""
        return self.is_stacked and self.main_tensor.name != f"{self.name}.weight"

    @property
    def parts(self) -> "tuple[Module, ...]":
        """The source's modules that it is joined from, if it is not stored itself."""
        return ()

    @property
    def holds_unknown_experts(self) -> bool:
        """Stacked experts under names that no rule knows."""
        is_moe = self.place.role is None and ("expert" in self.name or "moe" in self.name)
        return is_moe and any(len(tensor.shape) == 3 for tensor in self.tensors.values())

    @property
    def is_foreign(self) -> bool:
        """Quantized in another tool's format, which a compressed-tensors config cannot describe."""
        return self.layout in FOREIGN_LAYOUTS

    @property
    def storage_fault(self) -> str | None:
        """Why its tensors cannot be decoded as its stored scheme."""
        if self.layout == UNREADABLE and (len(self.shape) > 1 or len(self.tensors) > 1):
            return self.stored.fault
        if not self.scheme or self.is_foreign:
            return None
        specs = {parameter: Spec(tensor.dtype, tensor.shape) for parameter, tensor in self.tensors.items()}
        fault = compressed_tensors.layout_fault(specs, self.stored)
        return fault and f"as {self.scheme.label}, {fault}"

    @property
    def other_parameters(self) -> tuple[str, ...]:
        """Those that neither hold the weight nor serve its quantization, such as a bias."""
        own = FOREIGN_PARAMETERS.get(self.layout, compressed_tensors.PARAMETERS)
        return tuple(parameter for parameter in self.tensors if parameter not in own)

    @property
    def main_tensor(self) -> TensorInfo:
        for parameter in ("weight", "weight_packed", "qweight", "blocks"):
            if parameter in self.tensors:
                return self.tensors[parameter]
        return next(iter(self.tensors.values()))

    @property
    def scale_tensor(self) -> TensorInfo | None:
        names = "weight_scale", "weight_scale_inv", "scales", "scale"
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    @property
    def has_group_index(self) -> bool:
        """Whether a tensor says which group each column belongs to, as it must for act-order."""
        return "g_idx" in self.tensors or "weight_g_idx" in self.tensors

    @property
    def format(self) -> str:
        """The quantized format, or else the dtype."""
        dtype = self.main_tensor.dtype
        return self.scheme.format if self.scheme else FLOAT_DTYPES.get(dtype, dtype.lower())

    @property
    def label(self) -> str:
        return self.scheme.label if self.scheme else self.format.upper()

    @property
    def weight_count(self) -> int:
        """What the module adds to the model's parameters, without biases."""
        return prod(self.shape) if self.shape and not self.tied else 0

    @property
    def size_bytes(self) -> int:
        """What the module adds to the checkpoint's size."""
        size_bytes = 0 if self.tied else sum(tensor.size_bytes for tensor in self.tensors.values())
        if self.slice:
            return size_bytes * prod(self.shape) // prod(self.slice.stacked.shape)
        return size_bytes
