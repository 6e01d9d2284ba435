"""Parts of tensors, read from their places in safetensors files and made ready for them."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mqtui.checkpoint.headers import TensorInfo
from mqtui.engine.io.files import Span, read_spans
from mqtui.plan.entries import Entry
from mqtui_kernels.codec import Quantized
from mqtui_kernels.reference import pack_zero_points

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
    read_spans(path, [Span(offset, size_bytes) for offset in offsets], data.numpy().data)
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


def host_bytes(data: Tensor, dtype: str) -> memoryview:
    """What a file holds of the data, in one of its dtypes."""
    data = data.to(DTYPES[dtype]).contiguous().reshape(-1).view(torch.uint8)
    if data.is_cuda:  # into pageable memory, the driver would stage every stream's copy in turn
        data = torch.empty(len(data), dtype=torch.uint8, pin_memory=True).copy_(data)
    return data.cpu().numpy().data


def stored_tensors(entry: Entry, quantized: Quantized, first_row: int) -> dict[str, tuple[Tensor, int]]:
    """Each parameter's share of some rows of a module, with the row of its own at which that starts."""
    assert entry.scheme
    tensors = {"weight" if "weight" in entry.outputs else "weight_packed": (quantized.codes, first_row)}
    if entry.scheme.strategy != "tensor":
        tensors["weight_scale"] = quantized.scale, first_row // entry.scheme.tile(*entry.module.shape)[0]
    elif first_row == 0:
        tensors["weight_scale"] = quantized.scale[0], 0
    if quantized.zero_point is not None:
        bits = entry.scheme.bits
        tensors["weight_zero_point"] = pack_zero_points(quantized.zero_point, bits), first_row * bits // 32
    if first_row == 0 and "weight_shape" in entry.outputs:
        tensors["weight_shape"] = torch.tensor(entry.module.shape), 0
    if first_row == 0 and "weight_global_scale" in entry.outputs:
        tensors["weight_global_scale"] = torch.tensor([quantized.global_scale], dtype=torch.float32), 0
    return tensors
