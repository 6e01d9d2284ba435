"""Parts of tensors, read from their places in safetensors files and made ready for them."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mqtui.checkpoint.headers import TensorInfo
from mqtui.engine.io.files import read_pieces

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


def read_bytes(path: Path, offset: int, size_bytes: int, pinned: bool = False) -> Tensor:
    data = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=pinned)
    read_pieces(path, [(offset, data.numpy().data)])
    return data


def read_rows(path: Path, tensor: TensorInfo, rows: range | None = None, pinned: bool = False) -> Tensor:
    """A tensor, or a range of its first axis."""
    dtype = DTYPES[tensor.dtype]
    if rows is None:
        return read_bytes(path, tensor.offset, tensor.size_bytes, pinned).view(dtype).reshape(tensor.shape)
    row_bytes = tensor.size_bytes // tensor.shape[0]
    data = read_bytes(path, tensor.offset + rows.start * row_bytes, len(rows) * row_bytes, pinned)
    return data.view(dtype).reshape(len(rows), *tensor.shape[1:])


def read_part(path: Path, tensor: TensorInfo, *index: int | range | None) -> Tensor:
    """A part that is not contiguous in the file. Each axis takes an index, a range, or `None` for all."""
    item_bytes = tensor.size_bytes // prod(tensor.shape)
    mapped = np.memmap(path, f"i{item_bytes}", "r", tensor.offset, tensor.shape)
    spans = (slice(cut.start, cut.stop, cut.step) if isinstance(cut, range) else cut for cut in index)
    cuts = tuple(slice(None) if cut is None else cut for cut in spans)
    return torch.from_numpy(np.array(mapped[cuts], order="C")).view(DTYPES[tensor.dtype])


def host_bytes(data: Tensor) -> NDArray[np.uint8]:
    """The tensor's bytes, with its last axis widened to hold them."""
    data = data.contiguous().flatten().view(torch.uint8).view(*data.shape[:-1], -1)
    if data.is_cuda:  # into pageable memory, the driver would stage every stream's copy in turn
        data = torch.empty(data.shape, dtype=torch.uint8, pin_memory=True).copy_(data)
    return data.cpu().numpy()


def equal_parts(array: NDArray[Any], count: int) -> list[memoryview]:
    data = np.ascontiguousarray(array).data.cast("B")
    size_bytes = len(data) // count
    return [data[at : at + size_bytes] for at in range(0, len(data), size_bytes)]
