"""The header of a GGUF file: typed keys, then each tensor's name, shape, type and offset, then the data.

The `gguf` package's reader maps the whole file, trusts every count, and takes seconds over a vocabulary.
This one reads only the header, which may be on the Hub, and refuses what llama.cpp refuses.
"""

import struct
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from mqtui.checkpoint.headers import (
    MAX_AXIS_LENGTH,
    MAX_HEADER_BYTES,
    ShardError,
    TensorInfo,
    refuse_lfs_pointer,
)
from mqtui.text import excerpt

MAGIC = b"GGUF"
ALIGNMENT = 32
MAX_ENTRIES = 65_536
"""The limit on keys, and on tensors. The largest models have about 2,000 tensors."""
MAX_ITEMS = 3_000_000
"""The limit on the items of all arrays together. The largest tokenizers have 1.3 million."""

_VERSIONS = (2, 3)
_MAX_AXES = 4
_MAX_KEY_BYTES = 65_535
_MAX_NAME_BYTES = 63
_FIRST_READ_BYTES = 1 << 20
_STRING, _ARRAY, _UINT32 = 8, 9, 4
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_length_at = struct.Struct("<Q").unpack_from

Read = Callable[[int, int], bytes]
"""Reads so many bytes of a file from an offset."""


class Header(NamedTuple):
    keys: dict[str, Any]
    """Each value is a number, a bool, a string or a list of one of these."""
    value_types: dict[str, int]
    """The `GGUFValueType` of each key, or of its items."""
    tensors: list[TensorInfo]
    """Under their GGUF names, with ggml's name for the dtype and the shape in torch's order."""
    size_bytes: int


def parse_header(read: Read, file: str, file_size: int) -> Header:
    """Read a header and check that its tensors tile the file. Raises `ShardError`."""
    cursor = _Cursor(read, file_size)
    _check_version(cursor)
    tensor_count, key_count = cursor.numbers("Q", 2)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        counts = f"{tensor_count:,} tensors and {key_count:,} keys"
        raise ShardError(f"is damaged: it claims {counts}, and the limit is {MAX_ENTRIES:,} of each")
    keys, value_types = {}, {}
    for _ in range(key_count):
        if (key := cursor.name(_MAX_KEY_BYTES)) in keys:
            raise ShardError(f"is damaged: it has the key {excerpt(key)} twice")
        value_types[key], keys[key] = cursor.value(key)
    listed = [_read_tensor(cursor, file) for _ in range(tensor_count)]
    alignment = keys.get("general.alignment", ALIGNMENT)
    is_number = value_types.get("general.alignment", _UINT32) == _UINT32 and isinstance(alignment, int)
    if not is_number or alignment.bit_count() != 1:
        raise ShardError(f"is damaged: its alignment, {excerpt(alignment)}, is not a 32-bit power of two")
    return Header(keys, value_types, _placed(listed, cursor.at, alignment, file_size), cursor.at)


class _Cursor:
    """Reads ahead in doubling steps, so that a header on the Hub takes few requests."""

    def __init__(self, read: Read, file_size: int) -> None:
        self._read, self._file_size = read, file_size
        self.data = bytearray(read(0, min(file_size, _FIRST_READ_BYTES)))
        self.at = 0
        self._items_left = MAX_ITEMS

    def _require(self, end: int) -> None:
        if end <= (held := len(self.data)):
            return
        if end > MAX_HEADER_BYTES:
            raise ShardError(f"is damaged, or its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        if end <= self._file_size:
            self.data += self._read(held, min(max(end, 2 * held), self._file_size, MAX_HEADER_BYTES) - held)
        if end > len(self.data):
            raise ShardError(f"is truncated: it ends inside its header, at {self._file_size:,} bytes")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self._require(self.at + layout.size)
        self.at += layout.size
        return layout.unpack_from(self.data, self.at - layout.size)

    def strings(self, count: int) -> list[str]:
        data, at, strings = self.data, self.at, []
        for _ in range(count):
            if (start := at + 8) > len(data):
                self._require(start)
            if (at := start + _length_at(data, at)[0]) > len(data):
                self._require(at)
            strings.append(data[start:at].decode(errors="replace"))
        self.at = at
        return strings

    def name(self, limit_bytes: int) -> str:
        self._require(self.at + 8)
        if not 0 < (length := _length_at(self.data, self.at)[0]) <= limit_bytes:
            raise ShardError(f"is damaged: it has a name of {length:,} bytes, at byte {self.at:,}")
        return self.strings(1)[0]

    def value(self, key: str) -> tuple[int, Any]:
        (value_type,), count = self.numbers("I"), 1
        if is_array := value_type == _ARRAY:
            (value_type,), (count,) = self.numbers("I"), self.numbers("Q")
            self._items_left -= count
        if self._items_left < 0:
            raise ShardError(
                f"is damaged, or {excerpt(key)} takes its arrays over the limit of {MAX_ITEMS:,} items"
            )
        if value_type == _STRING:
            items = self.strings(count)
        elif value_type in _NUMBERS:
            items = list(self.numbers(_NUMBERS[value_type], count))
        else:
            fault = "holds nested arrays" if value_type == _ARRAY else f"has the unknown type {value_type}"
            raise ShardError(f"is damaged: the key {excerpt(key)} {fault}")
        return value_type, items if is_array else items[0]


def _check_version(cursor: _Cursor) -> None:
    refuse_lfs_pointer(bytes(cursor.data[:8]))
    if cursor.data[:4] != MAGIC:
        raise ShardError("is not a GGUF file: it does not start with the letters GGUF")
    _, version = cursor.numbers("I", 2)
    if int.from_bytes(cursor.data[4:8], "big") in _VERSIONS:
        raise ShardError("is a big-endian GGUF file", "Use the little-endian release.", code="gguf-version")
    if version not in _VERSIONS:
        fault = f"is GGUF version {version}, and mqtui reads versions 2 and 3"
        raise ShardError(fault, "Use another release of the model.", code="gguf-version")


def _read_tensor(cursor: _Cursor, file: str) -> TensorInfo:
    """Its offset is still from the start of the data."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    name, (axes,) = cursor.name(_MAX_NAME_BYTES), cursor.numbers("I")
    if not 0 < axes <= _MAX_AXES:
        raise ShardError(f"is damaged: {name} has {axes:,} axes")
    shape, (type_id,), (offset,) = cursor.numbers("Q", axes)[::-1], cursor.numbers("I"), cursor.numbers("Q")
    if type_id not in GGML_QUANT_SIZES:
        fault = f"stores {name} in ggml type {type_id}, which the gguf package does not know"
        remedy = "Use a file in another type. This one is retired, very new, or from a fork of llama.cpp."
        raise ShardError(fault, remedy, code="gguf-type-unknown")
    dtype = GGMLQuantizationType(type_id)
    block_size, block_bytes = GGML_QUANT_SIZES[dtype]
    if not 0 < prod(shape) < MAX_AXIS_LENGTH or shape[-1] % block_size:
        raise ShardError(f"is damaged: {name} cannot have the shape {list(shape)} in {dtype.name}")
    return TensorInfo(name, file, dtype.name, shape, offset, prod(shape) // block_size * block_bytes)


def _placed(listed: list[TensorInfo], header_bytes: int, alignment: int, file_size: int) -> list[TensorInfo]:
    """llama.cpp takes only tensors that follow each other in the header's order, each one aligned."""
    data_start = header_bytes + -header_bytes % alignment
    tensors: dict[str, TensorInfo] = {}
    end = header_bytes
    for tensor in listed:
        if tensor.name in tensors:
            raise ShardError(f"is damaged: it names {tensor.name} twice")
        offset, expected = data_start + tensor.offset, end + -end % alignment
        if offset != expected:
            fault = "overlaps the tensor before it" if offset < end else "is not where the one before it ends"
            fault = "lies outside the file" if offset > file_size >= expected else fault
            raise ShardError(f"is damaged: {tensor.name} {fault}")
        tensors[tensor.name] = tensor._replace(offset=offset)
        end = offset + tensor.size_bytes
    if end > file_size:
        raise ShardError(f"is truncated: it holds {file_size:,} bytes and its header describes {end:,}")
    return list(tensors.values())
