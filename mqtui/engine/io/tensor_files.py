"""Parts of tensors, read from and written to their places in safetensors files."""

import os
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from mqtui.checkpoint.headers import TensorInfo
from mqtui.errors import JobError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # the kernels take these exponents as plain bytes
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_bytes(path: Path, offsets: Sequence[int], size_bytes: int, pinned: bool = False) -> Tensor:
    """`size_bytes` from each offset, end to end."""
    data = torch.empty(len(offsets) * size_bytes, dtype=torch.uint8, pin_memory=pinned)
    with path.open("rb") as stream:
        for offset, part in zip(offsets, data.numpy().reshape(len(offsets), -1), strict=True):
            stream.seek(offset)
            if stream.readinto(part.data) != size_bytes:
                raise JobError(
                    f"{path} has become shorter since it was opened.",
                    "Restore it and run again.",
                    code="source-changed",
                    where=str(path),
                )
    return data


def read_rows(path: Path, tensor: TensorInfo, rows: range | None = None, pinned: bool = False) -> Tensor:
    """A tensor, or a range of its first axis."""
    dtype = DTYPES[tensor.dtype]
    if rows is None:
        return read_bytes(path, [tensor.offset], tensor.size_bytes, pinned).view(dtype).reshape(tensor.shape)
    row_bytes = tensor.size_bytes // tensor.shape[0]
    data = read_bytes(path, [tensor.offset + rows.start * row_bytes], len(rows) * row_bytes, pinned)
    return data.view(dtype).reshape(len(rows), *tensor.shape[1:])


def read_part(path: Path, tensor: TensorInfo, *index: int | range | None) -> Tensor:
    """A part that is not contiguous in the file. Each axis takes an index, a range, or `None` for all."""
    item_bytes = tensor.size_bytes // prod(tensor.shape)
    mapped = np.memmap(path, f"i{item_bytes}", "r", tensor.offset, tensor.shape)
    spans = (slice(cut.start, cut.stop, cut.step) if isinstance(cut, range) else cut for cut in index)
    cuts = tuple(slice(None) if cut is None else cut for cut in spans)
    return torch.from_numpy(np.array(mapped[cuts], order="C")).view(DTYPES[tensor.dtype])


def write_bytes(path: Path, offsets: Sequence[int], data: Tensor) -> int:
    """An equal part of the data at each offset. Returns its checksum."""
    data = data.contiguous().reshape(-1).view(torch.uint8)
    if data.is_cuda:  # into pageable memory, the driver would stage every stream's copy in turn
        data = torch.empty(len(data), dtype=torch.uint8, pin_memory=True).copy_(data)
    data = data.cpu()
    content = data.numpy()
    with path.open("r+b") as stream:
        for offset, part in zip(offsets, content.reshape(len(offsets), -1), strict=True):
            stream.seek(offset)
            stream.write(part.data)
    return checksum(data)


def checksum(data: Tensor) -> int:
    """Of bytes on the CPU."""
    return xxh3_64_intdigest(data.numpy().data)


def make_durable(path: Path) -> None:
    """Wait until a file's data, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
