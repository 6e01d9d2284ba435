"""ggml's types, which GGUF files hold. A row is a run of blocks, and each block has its own scales in it."""

from typing import Any

from mqtui.formats.format import Format

GGUF = "gguf"


def _type(name: str, bits: int, block_size: int, block_bytes: int, summary: str, **settings: Any) -> Format:
    return Format(
        name,
        f"{8 * block_bytes / block_size:.3g} bits a weight: {summary}",
        element=name,
        type="table" if name.startswith("IQ") else "float" if "FP" in name else "int",
        bits=bits,
        container=GGUF,
        storage=GGUF,
        group_size=block_size,
        block_bytes=block_bytes,
        scale_type="fp16",
        **settings,
    )


def _written(*row: Any, error: float, **settings: Any) -> Format:
    return _type(*row, strategies={16: ("group",)}, typical_error=error, **settings)


def _read(name: str, bits: int, block_size: int, block_bytes: int) -> Format:
    return _type(name, bits, block_size, block_bytes, "only read")


_TYPES = (
    _written("Q8_0", 8, 32, 34, "half the size and nearly lossless", error=2.3e-5),
    _written("Q6_K", 6, 256, 210, "very little loss", error=2.7e-4, fallback="Q8_0"),
    _written("Q5_K", 5, 256, 176, "a third of the size, with little loss", error=1.15e-3, fallback="Q5_0"),
    _written("Q5_0", 5, 32, 22, "for widths that Q5_K does not divide", error=1.6e-3),
    _written("Q4_K", 4, 256, 144, "the usual choice", error=4.8e-3, fallback="IQ4_NL"),
    _written("IQ4_NL", 4, 32, 18, "for widths that Q4_K does not divide", error=5.35e-3),
    _written("Q4_0", 4, 32, 18, "the simplest to run, and the least exact of its size", error=6.55e-3),
    _written("IQ4_XS", 4, 256, 136, "a little below Q4_K", error=5.4e-3, fallback="IQ4_NL"),
    _written("Q3_K", 3, 256, 110, "needs a calibrated method", error=2.05e-2, fallback="IQ4_NL"),
    _written("Q2_K", 2, 256, 84, "for the few modules that hardly matter", error=6.7e-2, fallback="IQ4_NL"),
    _read("Q5_1", 5, 32, 24),
    _read("Q4_1", 4, 32, 20),
    _read("NVFP4", 4, 64, 36),
    _read("MXFP4", 4, 32, 17),
    _read("IQ3_S", 3, 256, 110),
    _read("IQ3_XXS", 3, 256, 98),
    _read("IQ2_S", 2, 256, 82),
    _read("IQ2_XS", 2, 256, 74),
    _read("IQ2_XXS", 2, 256, 66),
    _read("TQ2_0", 2, 256, 66),
    _read("TQ1_0", 2, 256, 54),
    _read("IQ1_M", 1, 256, 56),
    _read("IQ1_S", 1, 256, 50),
)
GGML_TYPES = {format.name: format for format in _TYPES}
"""By ggml's names, which are also their schemes' labels and their tensors' dtypes."""
