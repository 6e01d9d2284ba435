"""Where each of a plan's tensors lies in the GGUF files, and those files' headers.

A plan's tensors keep their names in transformers, and each is one run of bytes: a layer's experts follow
one another within their stack, and the two halves of a split tensor are neighbours.
"""

import io
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from mqtui.checkpoint.gguf.header import ALIGNMENT, MAGIC
from mqtui.checkpoint.gguf.tensors import GgufTensor
from mqtui.checkpoint.headers import MAX_HEADER_BYTES, Listed, data_offsets
from mqtui.containers.container import Rearrangement, Shard
from mqtui.containers.gguf.contents import Contents
from mqtui.formats.tensors import tensor_bytes

MAX_DATA_BYTES = 500 * 10**9 - MAX_HEADER_BYTES
"""The Hub takes files of up to 500 GB. Nothing smaller is split, since Ollama imports only whole files."""

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}
_KEY_TYPES = {
    "split.no": GGUFValueType.UINT16,
    "split.count": GGUFValueType.UINT16,
    "split.tensors.count": GGUFValueType.INT32,
}


class _Run(NamedTuple):
    """The same bytes, as the plan's tensors and as the file's."""

    planned: list[Listed]
    stored: list[GgufTensor]

    @property
    def listed(self) -> list[Listed]:
        return [(tensor.name, self.planned[0][1], tensor.shape) for tensor in self.stored]

    @property
    def size_bytes(self) -> int:
        return _padded(tensor_bytes(*self.planned[0][1:]) * len(self.planned))


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT


def lay_out(contents: Contents, description: Mapping[str, Any], tensors: Iterable[Listed]) -> list[Shard]:
    by_source: dict[str, list[Listed]] = defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: (len(tensor[0]), tensor[0])):  # experts by their numbers
        by_source[contents.source_of(tensor[0])].append(tensor)
    runs = [
        _Run(by_source[source], stored) for source, stored in contents.tensors.items() if source in by_source
    ]
    parts: list[list[_Run]] = [[]]
    room_bytes = MAX_DATA_BYTES
    for run in runs:
        if parts[-1] and run.size_bytes > room_bytes:
            parts.append([])
            room_bytes = MAX_DATA_BYTES
        parts[-1].append(run)
        room_bytes -= run.size_bytes
    shards = []
    for number, part in enumerate(parts):
        file, keys = description["stem"], {}
        if len(parts) > 1:
            file += f"-{number + 1:05}-of-{len(parts):05}"
            count = len(contents.tables) + sum(len(run.stored) for run in runs)
            keys = {"split.no": number, "split.count": len(parts), "split.tensors.count": count}
        if number:
            header = _header([_encoded(keys)], {}, part)
        else:
            sections = [_encoded(description["keys"] | contents.keys | keys), _encoded_vocabulary(contents)]
            header = _header(sections, contents.tables, part)
        shards.append(_shard(f"{file}.gguf", header, part))
    return shards


def _shard(file: str, header: bytes, runs: Sequence[_Run]) -> Shard:
    offsets, rearranged, start = list[int](), {}, 0
    for run in runs:
        offsets += (start + offset for offset in data_offsets(run.planned)[:-1])
        start += run.size_bytes
        first = run.stored[0]
        if any(how := Rearrangement(first.row_order, first.column_order, first.change)):
            rearranged[run.planned[0][0]] = how
    listed = [tensor for run in runs for tensor in run.planned]
    return Shard(file, header, listed, [*offsets, start], rearranged)


class _Keys(NamedTuple):
    key_count: int
    data: bytes


def _writer() -> gguf.GGUFWriter:
    """One with no keys. The package writes whole files; here it encodes one section of a header at a time."""
    writer = gguf.GGUFWriter(None, "")
    writer.kv_data = [{}]
    return writer


def _encoded(keys: Mapping[str, Any]) -> _Keys:
    writer, stream = _writer(), io.BytesIO()
    for key, value in keys.items():
        if isinstance(value, list):
            item_type = GGUFValueType.INT32 if type(value[0]) is int else _VALUE_TYPES[type(value[0])]
            writer.add_key_value(key, value, GGUFValueType.ARRAY, item_type)
        else:
            writer.add_key_value(key, value, _KEY_TYPES.get(key, _VALUE_TYPES[type(value)]))
    writer.fout, writer.state = [stream], gguf.WriterState.HEADER  # type: ignore[list-item]
    writer.write_kv_data_to_file()
    return _Keys(len(keys), stream.getvalue())


@lru_cache(maxsize=2)  # it takes a second, and `fit` lays out many plans
def _encoded_vocabulary(contents: Contents) -> _Keys:
    return _encoded(contents.vocabulary.keys)


def _header(sections: Sequence[_Keys], tables: Mapping[str, list[float]], runs: Sequence[_Run]) -> bytes:
    """The rotary tables follow from the config alone, so they come first and count as part of the header."""
    writer, stream = _writer(), io.BytesIO()
    listed: list[Listed] = [(name, "F32", (len(values),)) for name, values in tables.items()]
    listed += (tensor for run in runs for tensor in run.listed)
    for name, dtype, shape in listed:
        ggml_type = gguf.GGMLQuantizationType[dtype]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), tensor_bytes(dtype, shape), ggml_type)
    key_count = sum(section.key_count for section in sections)
    stream.write(MAGIC + struct.pack("<IQQ", gguf.GGUF_VERSION, len(listed), key_count))
    stream.writelines(section.data for section in sections)
    writer.fout, writer.state = [stream], gguf.WriterState.KV_DATA  # type: ignore[list-item]
    writer.write_ti_data_to_file()
    pieces = (stream.getvalue(), *(np.array(values, "<f4").tobytes() for values in tables.values()))
    return b"".join(piece.ljust(_padded(len(piece)), b"\0") for piece in pieces)
