"""The header of a safetensors file: an 8-byte little-endian length, then JSON, then the data."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from mqtui.errors import InputError
from mqtui.formats.tensors import tensor_bytes

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 2_000_000
MAX_NAME_LENGTH = 1_000
MAX_AXES = 16
MAX_AXIS_LENGTH = 2**48
DOWNLOAD_AGAIN = "Download it again."


class TensorInfo(NamedTuple):
    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    size_bytes: int


class ShardError(InputError):
    """A weight file is damaged. The message continues a sentence that starts with the file's name."""

    def __init__(self, fault: str, remedy: str = DOWNLOAD_AGAIN, *, code: str = "shard-damaged") -> None:
        super().__init__(f"{fault}.", remedy, code=code)


def header_length(start: bytes, file_size: int) -> int:
    """The length of the JSON, from the first bytes of the file."""
    if start.startswith(b"version "):
        remedy = "Run `git lfs pull` in its folder."
        raise ShardError("is a Git LFS pointer, not the weights", remedy, code="lfs-pointer")
    if start.startswith(b"GGUF"):
        raise ShardError("is a GGUF file", "Use the safetensors release of the model.", code="no-safetensors")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise ShardError(
            f"is not a safetensors file, or its header is over the limit of {MAX_HEADER_BYTES:,} bytes"
        )
    if 8 + length > file_size:
        raise ShardError(f"is truncated: it ends inside its header, at {file_size:,} bytes")
    return length


def parse_header(header: bytes, file: str, file_size: int) -> list[TensorInfo]:
    """The file's tensors in stored order, checked to tile its data exactly."""
    data_start = 8 + len(header)
    try:
        entries = json.loads(header.decode(), object_pairs_hook=_without_duplicates)
        entries.pop("__metadata__", None)
        tensors = [_tensor(name, entry, file, data_start) for name, entry in entries.items()]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ShardError("has a header that is not safetensors JSON") from None
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size_bytes))
    position = data_start
    for tensor in tensors:
        if tensor.offset != position:
            fault = "overlaps the tensor before it" if tensor.offset < position else "follows a gap"
            raise ShardError(f"is damaged: {tensor.name} {fault}")
        position += tensor.size_bytes
    if position != file_size:
        fault = "is truncated" if position > file_size else "has bytes that belong to no tensor"
        raise ShardError(f"{fault}: it holds {file_size:,} bytes and its header describes {position:,}")
    return tensors


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ShardError(f"names {name[:MAX_NAME_LENGTH]} twice", "Export the checkpoint again.")
    return entries


def _tensor(name: str, entry: Any, file: str, data_start: int) -> TensorInfo:
    name.encode()  # JSON admits lone surrogates, which no file or screen can hold
    if len(name) > MAX_NAME_LENGTH:
        fault = (
            f"has a tensor whose name, {name[:40]}..., is over the limit of {MAX_NAME_LENGTH:,} characters"
        )
        raise ShardError(fault, "Rename it.", code="name-too-long")
    try:
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        numbers = (*shape, start, end)
        whole = all(type(number) is int and 0 <= number < MAX_AXIS_LENGTH for number in numbers)
        if whole and len(shape) <= MAX_AXES and tensor_bytes(dtype, shape) == end - start:
            return TensorInfo(name, file, dtype, shape, data_start + start, end - start)
    except (KeyError, TypeError, ValueError):
        pass
    raise ShardError(f"is damaged: the dtype, shape and offsets of {name} do not agree")


def build_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> bytes:
    """Everything before the data, for (name, dtype, shape) in stored order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, dtype, shape in tensors:
        end = position + tensor_bytes(dtype, shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (position, end)}
        position = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
