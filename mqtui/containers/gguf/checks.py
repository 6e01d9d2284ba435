"""The part of a GGUF file's verification that reads data. Opening the file has checked its header."""

from collections.abc import Iterator

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.headers import TensorInfo
from mqtui.errors import Problem
from mqtui.formats.ggml import GGML_TYPES
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.text import names_text, one_line

_PIECE_BYTES = 1 << 22


def _fp16(*offsets: int) -> list[dict[int, int]]:
    return [{offset + 1: 0x7C} for offset in offsets]


# A float is infinite or NaN if all the bits of its exponent are set. For each float in a block, this has the
# bytes that hold those bits, and their masks. A type that is not listed starts with its one FP16 scale.
_EXPONENTS = {
    "F32": [{3: 0x7F, 2: 0x80}],
    "BF16": [{1: 0x7F, 0: 0x80}],
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), _fp16(0, 2)),
    "Q2_K": _fp16(80, 82),
    "Q3_K": _fp16(108),
    "Q6_K": _fp16(208),
    "TQ1_0": _fp16(52),
    "TQ2_0": _fp16(64),
    "IQ1_M": [{53: 0xC0, 55: 0x70}],
    "MXFP4": [{0: 0xFF}],
    "NVFP4": [],
}


def check(checkpoint: Checkpoint, values: bool) -> Iterator[Problem]:
    tensors = checkpoint.stored_tensors if values else ()
    if names := [one_line(tensor.name) for tensor in tensors if not _is_finite(checkpoint, tensor)]:
        cause = f"{names_text(names)} holds a scale or a weight that is infinite or NaN."
        yield Problem("error", cause, "Download or quantize it again.", code="scale-unusable", where=names[0])


def _is_finite(checkpoint: Checkpoint, tensor: TensorInfo) -> bool:
    import numpy as np
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if tensor.dtype not in (*FLOAT_DTYPES, *GGML_TYPES):
        return True
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
    step = _PIECE_BYTES // block_bytes * block_bytes
    with checkpoint.source.fetch(tensor.file).open("rb") as stream:
        stream.seek(tensor.offset)
        for start in range(0, tensor.size_bytes, step):
            piece = stream.read(min(step, tensor.size_bytes - start))
            blocks = np.frombuffer(piece, np.uint8).reshape(-1, block_bytes)
            for masks in _EXPONENTS.get(tensor.dtype, _fp16(0)):
                if np.all([blocks[:, at] & mask == mask for at, mask in masks.items()], axis=0).any():
                    return False
    return True
