"""The header of a safetensors file: an 8-byte little-endian length, then JSON, then the data."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import msgspec

from mqtui.errors import InputError, Problem
from mqtui.formats.tensors import DTYPE_BITS, tensor_bytes
from mqtui.text import one_line

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 2_000_000
MAX_NAME_LENGTH = 1_000
MAX_AXES = 16
MAX_AXIS_LENGTH = 2**48
DOWNLOAD_AGAIN = "Download it again."

Listed = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""


class TensorInfo(NamedTuple):
    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    size_bytes: int


_Length = Annotated[int, msgspec.Meta(ge=0, lt=MAX_AXIS_LENGTH)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Length, ...], msgspec.Meta(max_length=MAX_AXES)]
    data_offsets: tuple[_Length, _Length]


# The largest models have 100,000 entries but few shapes, so decoders are reused and sizes are cached.
_split_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_entry = msgspec.json.Decoder(_Entry).decode
_size_bytes = lru_cache(maxsize=1024)(tensor_bytes)


class ShardError(InputError):
    """A weight file is damaged. The message continues a sentence that starts with the file's name."""

    def __init__(self, fault: str, remedy: str = DOWNLOAD_AGAIN, *, code: str = "shard-damaged") -> None:
        super().__init__(f"{fault}.", remedy, code=code)

    def problem_in(self, file: str) -> Problem:
        (problem,) = self.problems
        return replace(problem, cause=one_line(f"{file} {problem.cause}"), where=file)


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(b"version "):
        remedy = "Run `git lfs pull` in its folder."
        raise ShardError("is a Git LFS pointer, not the weights", remedy, code="lfs-pointer")


def header_length(start: bytes, file_size: int) -> int:
    """The length of the JSON, from the first bytes of the file."""
    refuse_lfs_pointer(start)
    if start.startswith(b"GGUF"):
        raise ShardError("is a GGUF file", "Give it the suffix .gguf.", code="no-safetensors")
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
        entries = _split_entries(header)
        entries.pop("__metadata__", None)
        if header.count(b'"data_offsets"') != len(entries):
            json.loads(header, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise ShardError("has a header that is not safetensors JSON") from None
    if len(longest := max(entries, key=len, default="")) > MAX_NAME_LENGTH:
        fault = (
            f"has a tensor whose name, {longest[:40]}..., is over the limit of {MAX_NAME_LENGTH:,} characters"
        )
        raise ShardError(fault, "Rename it.", code="name-too-long")
    tensors = [_tensor(name, entry, file, data_start) for name, entry in entries.items()]
    tensors.sort(key=itemgetter(4, 5))  # by offset, then size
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


def _tensor(name: str, text: msgspec.Raw, file: str, data_start: int) -> TensorInfo:
    try:
        entry = _read_entry(text)
        start, end = entry.data_offsets
        if entry.dtype in DTYPE_BITS and _size_bytes(entry.dtype, entry.shape) == end - start:
            return tuple.__new__(
                TensorInfo, (name, file, entry.dtype, entry.shape, data_start + start, end - start)
            )
    except (KeyError, ValueError, RecursionError, msgspec.DecodeError):
        pass
    raise ShardError(f"is damaged: the dtype, shape and offsets of {name} do not agree")


def data_offsets(tensors: Sequence[Listed]) -> list[int]:
    """Where each tensor starts within the data, and where the last one ends."""
    return list(
        accumulate(map(_size_bytes, map(itemgetter(1), tensors), map(itemgetter(2), tensors)), initial=0)
    )


def build_header(tensors: Sequence[Listed], offsets: Sequence[int] = ()) -> bytes:
    """The length and the JSON, for tensors in stored order. Pass `offsets` if they are already known."""
    names, dtypes, shapes = (map(itemgetter(field), tensors) for field in range(3))
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    entries.update(
        zip(names, map(_Entry, dtypes, shapes, pairwise(offsets or data_offsets(tensors))), strict=True)
    )
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
