"""Which modules can be quantized straight from their bytes, and the checked call that does it."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mqtui.checkpoint.module import Module
from mqtui.engine.hardware.checked import CheckedBackend
from mqtui.engine.io.spans import Integers
from mqtui.engine.quantize.codecs import candidate_count, codec_of
from mqtui.plan.entries import Entry
from mqtui_kernels.array_check import StoredMatrix, corner_shape, sample_bytes, stored_fault
from mqtui_kernels.array_reference import Bytes, widen
from mqtui_kernels.codec import Codec, ScaleType, nvfp4_global_scale
from mqtui_kernels.search import Search, plan_search

BACKEND = "cpu"
FLOAT_TYPES: dict[str, ScaleType] = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e8m0": 1}

Sums = NDArray[np.float64]


def first_byte(module: Module) -> int | None:
    """Where its matrix starts, if the file holds it as plain floats, row after row."""
    tensor, place = module.main_tensor, module.slice
    if module.scheme or module.kind == "conv1d" or tensor.dtype not in FLOAT_TYPES:
        return None
    if not place:
        return tensor.offset
    if place.transposed or place.rows.step != 1:
        return None
    experts, height, _ = tensor.shape
    return tensor.offset + (place.expert * height + place.rows.start) * (
        tensor.size_bytes // experts // height
    )


class Matrices(NamedTuple):
    """Some matrices in memory, with room for what is made of them."""

    buffers: tuple[Bytes, Bytes, Bytes, Bytes]
    """For the weights, the codes, the scales and the zero points."""
    places: Integers
    """[matrices, 4]: where each starts in those."""
    shapes: Integers
    global_scales: Sums


class Encoder(NamedTuple):
    codec: Codec
    float_type: ScaleType
    search: Search

    @classmethod
    def of(cls, entry: Entry) -> Self | None:
        """None where quantizing takes more than the kernel: decoding, padding or a scale per tensor."""
        if entry.action != "quantize" or not entry.scheme or entry.scheme.strategy == "tensor":
            return None
        module, codec = entry.module, codec_of(entry)
        if first_byte(module) is None or "bias" in entry.outputs or codec.needs_padding(*module.shape):
            return None
        search = plan_search(codec, candidate_count(entry), False)
        return cls(codec, FLOAT_TYPES[module.main_tensor.dtype], search)

    def sizes(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        """The bytes that a matrix takes in each buffer of `Matrices`."""
        codec, weights = self.codec, rows * columns
        groups = weights // codec.group_length
        return (
            weights * _ITEM_BYTES[self.float_type],
            weights * codec.code_bits // 8,
            groups * _ITEM_BYTES[codec.scale_type],
            0 if codec.symmetric else groups,
        )

    def encode(self, backend: CheckedBackend, matrices: Matrices) -> Sums | None:
        """Each one's squared error and squared norm, NaN for damaged weights; None if the kernel failed."""
        run, fault_in = partial(self._launch, matrices), partial(self._fault, matrices)
        sums = backend.attempt(BACKEND, self, run, fault_in)
        if sums is not None and not np.isfinite(sums).all():  # a false alarm may come at any time
            return backend.attempt(BACKEND, object(), run, fault_in)
        return sums

    def rehearse(self, backend: CheckedBackend) -> None:
        """Compile and check the kernel on made-up rows, before there are real ones. Those are checked too."""
        shape, weight = corner_shape(self.codec), sample_bytes(self.codec, self.float_type).flatten()
        codes, scale, zero_point = (np.empty(size, np.uint8) for size in self.sizes(*shape)[1:])
        amax = float(np.abs(widen(weight, self.float_type)).max())
        global_scales = np.array([nvfp4_global_scale(amax) if self.codec.has_global_scale else 1.0])
        buffers = weight, codes, scale, zero_point
        self.encode(backend, Matrices(buffers, np.zeros((1, 4), np.int64), np.array([shape]), global_scales))
        backend.forget()

    def _launch(self, matrices: Matrices) -> Sums:
        from mqtui_kernels.cpu.matrices import encode_matrices  # without LLVM, this fails the check

        addresses = matrices.places + np.array([buffer.ctypes.data for buffer in matrices.buffers])
        return encode_matrices(*self, np.hstack([addresses, matrices.shapes]), matrices.global_scales)

    def _fault(self, matrices: Matrices, sums: Sums) -> str | None:
        """Looks at the first matrix, the last one, and the first that is said to be damaged."""
        alarms = np.flatnonzero(~np.isfinite(sums).all(1))[:1].tolist()
        for index in alarms or {0, len(sums) - 1}:
            stored = self._stored(matrices, index, sums[index])
            if alarms and np.isfinite(widen(stored.weight, self.float_type)).all():
                return "NaN for finite weights"
            if not alarms and (fault := stored_fault(stored, *self)):
                return fault
        return None

    def _stored(self, matrices: Matrices, index: int, sums: Sums) -> StoredMatrix:
        rows, columns = matrices.shapes[index].tolist()
        blocks = rows // self.codec.block_rows
        parts = (
            matrices.buffers,
            matrices.places[index],
            self.sizes(rows, columns),
            (rows, rows, blocks, blocks),
        )
        weight, codes, scale, zero_point = (
            buffer[place : place + size].reshape(height, size // height)
            for buffer, place, size, height in zip(*parts, strict=True)
        )
        return StoredMatrix(weight, codes, scale, zero_point, float(matrices.global_scales[index]), *sums)
