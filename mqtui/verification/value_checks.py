"""The part of verification that reads data: scales, stored shapes and checksums."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import MANIFEST
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.errors import Problem
from mqtui.text import names_text
from mqtui.verification.manifest import file_sha256, read_manifest

_PIECE_BYTES = 1 << 24
_SCALES = ("weight_scale", "weight_global_scale", "input_scale", "input_global_scale", "weight_scale_2")
_FOREIGN_SCALES = ("weight_scale_inv", "scale", "scales", "SCB", "weight.absmax", "weight.nested_absmax")

# Sign aside, floats order as their bits do. Per dtype: those bits, the least usable and the first non-finite.
_BIT_RANGES: dict[str, tuple[npt.DTypeLike, int, int]] = {
    "F32": (np.uint32, 1, 0x7F800000),
    "BF16": (np.uint16, 1, 0x7F80),
    "F16": (np.uint16, 1, 0x7C00),
    "F8_E4M3": (np.uint8, 0, 0x7F),  # other writers leave an empty NVFP4 group at zero, which is harmless
    "F8_E8M0": (np.uint8, 0, 0xFF),
    "U8": (np.uint8, 0, 0xFF),
}


def check_scales(checkpoint: Checkpoint) -> Iterator[Problem]:
    unusable, misshapen, unshared = [], [], []
    for module in checkpoint.modules.values():
        parameters = (*(_SCALES + _FOREIGN_SCALES if module.scheme else ()), "k_scale", "v_scale")
        for tensor in filter(None, map(module.tensors.get, parameters)):
            if not _is_usable(checkpoint, tensor, module):
                unusable.append(tensor.name)
        if not _shape_agrees(checkpoint, module):
            misshapen.append(module.name)
        for parameter in ("weight_global_scale", "input_global_scale"):
            if parameter in module.tensors:
                tensors = (sibling.tensors.get(parameter) for sibling in checkpoint.fused_set(module))
                if len({b"".join(_pieces(checkpoint, tensor)) for tensor in tensors if tensor}) > 1:
                    unshared.append(f"{module.name}.{parameter}")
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


def check_checksums(checkpoint: Checkpoint) -> Iterator[Problem]:
    source = checkpoint.source
    if MANIFEST in source.files and (manifest := read_manifest(source.fetch(MANIFEST).parent)):
        recorded = {shard.file: shard.sha256 for shard in manifest.shards}
        for file in checkpoint.shards:
            if file in recorded and file_sha256(source.fetch(file)) != recorded[file]:
                cause = f"{file} no longer has the checksum in {MANIFEST}."
                yield Problem("error", cause, "Copy or quantize it again.", code="checksum-wrong", where=file)


def _pieces(checkpoint: Checkpoint, tensor: TensorInfo) -> Iterator[bytes]:
    with checkpoint.source.fetch(tensor.file).open("rb") as stream:
        stream.seek(tensor.offset)
        for start in range(0, tensor.size_bytes, _PIECE_BYTES):
            yield stream.read(min(_PIECE_BYTES, tensor.size_bytes - start))


def _is_usable(checkpoint: Checkpoint, tensor: TensorInfo, module: Module) -> bool:
    """Kernels for weight-only integers take negative scales, and other tools' loaders take zeros too."""
    scheme = module.scheme
    signed = module.is_foreign or bool(scheme and scheme.is_integer and not scheme.activations)
    if tensor.name.endswith(".absmax") and tensor.dtype == "U8":
        return True  # indices into a table
    if tensor.dtype not in _BIT_RANGES:
        return False
    unsigned, least, limit = _BIT_RANGES[tensor.dtype]
    for piece in _pieces(checkpoint, tensor):
        bits = np.frombuffer(piece, unsigned)
        if signed and bits.itemsize > 1:
            bits, least = bits << 1 >> 1, 0 if module.is_foreign else least
        if bits.min() < least or bits.max() >= limit:
            return False
    return True


def _shape_agrees(checkpoint: Checkpoint, module: Module) -> bool:
    tensor = module.tensors.get("weight_shape")
    if not tensor or not module.scheme or tensor.shape != (2,) or tensor.dtype not in ("I64", "I32"):
        return True
    dtype = np.int64 if tensor.dtype == "I64" else np.int32
    rows, columns = np.frombuffer(b"".join(_pieces(checkpoint, tensor)), dtype).tolist()
    padding = module.shape[1] - columns
    return bool(rows == module.shape[0] and 0 <= padding * module.scheme.bits < 32)
