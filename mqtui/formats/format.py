"""What is known about one number format."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

COMPRESSED_TENSORS = "compressed-tensors"
PACKED = "pack-quantized"
"""compressed-tensors' name for integer codes in int32 words."""

_DECLARED_SCALES = {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}


@dataclass(frozen=True)
class Format:
    name: str
    summary: str
    _: KW_ONLY
    element: str
    """The grid of one weight, or the codec of a ggml type, as the kernels name it."""
    type: Literal["int", "float", "table"]
    """The type in compressed-tensors' terms, except `table` (a lookup table), which it cannot declare."""
    bits: int
    container: str = COMPRESSED_TENSORS
    """The container that holds it."""
    storage: str
    """compressed-tensors' name for the layout of the weight-only scheme."""
    activation_storage: str | None = None
    """The layout with quantized activations, where it differs."""
    strategies: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The strategies that mqtui writes at each activation width. Without any, the format is only read."""
    group_size: int = 128
    """The default group size. A format with a `scale_type` allows no other."""
    scale_type: str | None = None
    """Set where the format dictates the type of its scales."""
    block_bytes: int | None = None
    """Set where codes and scales are stored together: the bytes that `group_size` weights take."""
    fallback: str | None = None
    """The nearest format for a width that `group_size` does not divide."""
    has_global_scale: bool = False
    """One more scale for the whole matrix, by which the others are divided."""
    searches_scales: bool = True
    """False where no other scale is worth trying, because it would only shift the same grid."""
    typical_error: float | None = None
    """Squared error over squared norm on normally distributed weights, with searched scales.
    For integers, in groups of 32."""

    @property
    def is_integer(self) -> bool:
        return self.type == "int"

    @property
    def declared_scale_dtype(self) -> str | None:
        """Older servers reject `scale_dtype`, so only a format that is recognised by it declares one."""
        return _DECLARED_SCALES.get(self.scale_type or "")
