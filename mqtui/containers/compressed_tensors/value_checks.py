"""The part of verification that reads data: scales and stored shapes.

Tensors of one kind are read together, since a model of small experts has tens of thousands of each kind.
"""

import io
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np
import numpy.typing as npt

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.headers import TensorInfo
from mqtui.errors import Problem
from mqtui.formats.compressed_tensors import CACHE_SCALES
from mqtui.text import names_text

_PIECE_BYTES = 1 << 20
_SCALES = ("weight_scale", "weight_global_scale", "input_scale", "input_global_scale", "weight_scale_2")
_FOREIGN_SCALES = ("weight_scale_inv", "scale", "scales", "SCB", "weight.absmax", "weight.nested_absmax")
_GLOBAL_SCALES = ("weight_global_scale", "input_global_scale")
_SHAPE_FORMATS = {"I64": "<2q", "I32": "<2i"}
_ANY_SCALES = frozenset(_SCALES + _FOREIGN_SCALES + CACHE_SCALES)

# Positive floats sort as their bit patterns do. Each dtype has the integer type of its patterns, the pattern
# of the smallest usable scale, and the first pattern that is not finite.
_BIT_RANGES: dict[str, tuple[npt.DTypeLike, int, int]] = {
    "F32": (np.uint32, 1, 0x7F800000),
    "BF16": (np.uint16, 1, 0x7F80),
    "F16": (np.uint16, 1, 0x7C00),
    "F8_E4M3": (np.uint8, 0, 0x7F),  # other writers leave an empty NVFP4 group at zero, which is harmless
    "F8_E8M0": (np.uint8, 0, 0xFF),
    "U8": (np.uint8, 0, 0xFF),
}


def check_scales(checkpoint: Checkpoint) -> Iterator[Problem]:
    unusable, misshapen, unshared = _unusable(checkpoint), _misshapen(checkpoint), _unshared(checkpoint)
    for names, code, fault in (
        (unusable, "scale-unusable", "holds a scale that is infinite, NaN, zero or negative"),
        (misshapen, "weight-shape-wrong", "has a weight_shape that is not the shape of its packed weight"),
        (
            unshared,
            "global-scales-differ",
            "differs within a fused set, so vLLM and SGLang would decode wrong weights",
        ),
    ):
        if names:
            module_name = names[0] if names is misshapen else names[0].rpartition(".")[0]
            yield Problem(
                "error", f"{names_text(names)} {fault}.", "Quantize it again.", code=code, module=module_name
            )


def _pieces(checkpoint: Checkpoint, tensors: list[TensorInfo]) -> Iterator[bytes]:
    """The data of some tensors of one file, end to end. Neighbours are read at once."""
    spans: list[list[int]] = []
    for tensor in tensors:
        if spans and spans[-1][1] == tensor.offset:
            spans[-1][1] += tensor.size_bytes
        else:
            spans.append([tensor.offset, tensor.offset + tensor.size_bytes])
    with checkpoint.source.fetch(tensors[0].file).open("rb") as stream:
        for start, stop in spans:
            stream.seek(start)
            for at in range(start, stop, _PIECE_BYTES):
                yield stream.read(min(_PIECE_BYTES, stop - at))


def _contents(checkpoint: Checkpoint, tensors: Iterable[TensorInfo]) -> dict[str, bytes]:
    """Read the data of small tensors, by name."""
    contents: dict[str, bytes] = {}
    for _, of_file in groupby(sorted(tensors, key=attrgetter("file", "offset")), attrgetter("file")):
        own = list(of_file)
        stream = io.BytesIO(b"".join(_pieces(checkpoint, own)))
        contents |= {tensor.name: stream.read(tensor.size_bytes) for tensor in own}
    return contents


def _unusable(checkpoint: Checkpoint) -> list[str]:
    """Kernels for weight-only integers take negative scales, and other tools' loaders take zeros too."""
    alike: dict[tuple[str, str, bool, bool], list[TensorInfo]] = defaultdict(list)
    for module_set in checkpoint.stored_sets:
        scheme, is_foreign = module_set[0].scheme, module_set[0].is_foreign
        signed = is_foreign or bool(scheme and scheme.is_integer and not scheme.activations)
        for parameter, first in module_set[0].tensors.items():
            is_index = parameter == "weight.absmax" and first.dtype == "U8"  # into a table
            if parameter in (_ANY_SCALES if scheme else CACHE_SCALES) and not is_index:
                for tensor in [module.tensors[parameter] for module in module_set]:
                    alike[tensor.file, tensor.dtype, signed, is_foreign].append(tensor)
    return [
        tensor.name
        for (_, _, *allowed), tensors in alike.items()
        if not _are_usable(checkpoint, sorted(tensors, key=attrgetter("offset")), *allowed)
        for tensor in tensors
        if not _are_usable(checkpoint, [tensor], *allowed)
    ]


def _are_usable(checkpoint: Checkpoint, tensors: list[TensorInfo], signed: bool, may_be_zero: bool) -> bool:
    if tensors[0].dtype not in _BIT_RANGES:
        return False
    unsigned, least, limit = _BIT_RANGES[tensors[0].dtype]
    for piece in _pieces(checkpoint, tensors):
        bits = np.frombuffer(piece, unsigned)
        if signed and bits.itemsize > 1:
            bits, least = bits & (1 << 8 * bits.itemsize - 1) - 1, 0 if may_be_zero else least
        if bits.min() < least or bits.max() >= limit:
            return False
    return True


def _misshapen(checkpoint: Checkpoint) -> list[str]:
    shapes = [
        (module, scheme.bits, tensor)
        for module in checkpoint.modules.values()
        if (tensor := module.tensors.get("weight_shape")) and (scheme := module.scheme)
        if tensor.shape == (2,) and tensor.dtype in _SHAPE_FORMATS
    ]
    contents, misshapen = _contents(checkpoint, (tensor for _, _, tensor in shapes)), []
    for module, bits, tensor in shapes:
        rows, columns = struct.unpack(_SHAPE_FORMATS[tensor.dtype], contents[tensor.name])
        if rows != module.shape[0] or not 0 <= (module.shape[1] - columns) * bits < 32:
            misshapen.append(module.name)
    return misshapen


def _unshared(checkpoint: Checkpoint) -> list[str]:
    unshared = []
    for parameter in _GLOBAL_SCALES:
        owners = [module for module in checkpoint.modules.values() if parameter in module.tensors]
        contents = _contents(checkpoint, (module.tensors[parameter] for module in owners))
        for module in owners:
            tensors = (sibling.tensors.get(parameter) for sibling in checkpoint.fused_set(module))
            if len({contents[tensor.name] for tensor in tensors if tensor}) > 1:
                unshared.append(f"{module.name}.{parameter}")
    return unshared
