"""What a container offers `fit` to choose from."""

from typing import NamedTuple

from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF

SchemeLists = tuple[tuple[str, ...], ...]
"""Lists of schemes in order of preference. From each list, a unit is offered the first that it can take."""


class Offer(NamedTuple):
    usual_format: str
    """It stands for them all when a fit asks which method the machine can afford."""
    fuses_siblings: bool
    """Whether runtimes join q, k and v, or an expert's projections, so that they must share a scheme."""
    every_width: SchemeLists
    few: SchemeLists = ()
    """For a quick fit, if there are too many to measure. The others need a runtime's evidence."""
    last_resort: tuple[str, ...] = ()
    """Offered instead where a named runtime loads none of those."""


_FEW: SchemeLists = (
    ("W4A16:128", "W4A16:64", "W4A16:32"),
    ("W4A16_ASYM:32", "W4A16:32"),
    ("W8A16:channel", "W8A16:32"),
)
OFFERS = {
    COMPRESSED_TENSORS: Offer(
        "int4",
        fuses_siblings=True,
        every_width=(
            *_FEW,
            *((f"W{bits}A16:128", f"W{bits}A16:64", f"W{bits}A16:32") for bits in (3, 5, 6, 7)),
            *((f"W{bits}A16:32",) for bits in (2, 3, 4, 5, 6)),
            *((f"W{bits}A16:64",) for bits in (3, 4, 5, 6)),
        ),
        few=_FEW,
        last_resort=("FP8_DYNAMIC", "NVFP4", "NVFP4A16", "MXFP4A16"),
    ),
    # The types with blocks of 32 lose more than a K type of the same size, and Q5_0 also runs slower.
    GGUF: Offer(
        "Q4_K",
        fuses_siblings=False,
        every_width=(
            ("Q2_K",),
            ("Q3_K",),
            ("IQ4_XS",),
            ("Q4_K", "IQ4_NL"),
            ("Q5_K", "Q5_0"),
            ("Q6_K",),
            ("Q8_0",),
        ),
    ),
}


def offer_of(container: str) -> Offer:
    return OFFERS.get(container, OFFERS[COMPRESSED_TENSORS])
