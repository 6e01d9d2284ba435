"""A GGUF model as transformers would have it: a config, and tensors under transformers' names."""

import struct
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

from mqtui.checkpoint.gguf.files import read_model
from mqtui.checkpoint.gguf.header import Header
from mqtui.checkpoint.gguf.key_checks import check_keys
from mqtui.checkpoint.gguf.keys import config_from
from mqtui.checkpoint.gguf.rotary import ROTARY_TABLES
from mqtui.checkpoint.gguf.settings import Settings
from mqtui.checkpoint.gguf.special_tokens import PREFIX, end_tokens
from mqtui.checkpoint.gguf.tensors import GgufTensor, gguf_tensors
from mqtui.checkpoint.headers import DOWNLOAD_AGAIN, MAX_TENSORS, TensorInfo
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.formats.ggml import GGML_TYPES
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.text import names_text, one_line

_MOST_TABLE_BYTES = 65_536
_NO_MODELS = {
    "mmproj": "a vision or audio encoder",
    "clip": "a vision or audio encoder",
    "clip-vision": "a vision or audio encoder",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}


class GgufModel(NamedTuple):
    header: Header
    """The keys, and the tensors of all the splits. It is empty if the files are damaged."""
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    """Each expert is a tensor of its own. Their bytes are the file's, so rows may be in another order."""
    holders: dict[str, GgufTensor]
    """For each of them, the file's tensor that holds it."""
    problems: list[Problem]


def open_model(source: Source, first: str) -> GgufModel:
    """Raises if it is not a model of a known family. Damage is in `problems`."""
    if not isinstance(header := read_model(source, first), Header):
        return GgufModel(Header({}, {}, [], 0), {}, {}, {}, header)
    _require_model(source, header)
    stored = {tensor.name: tensor for tensor in header.tensors}
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    config = config_from(header.keys, shapes, partial(_rotary_table, source, stored))
    # llama.cpp computes in FP32, so a model may well overflow FP16.
    config["dtype"] = "float32" if {tensor.dtype for tensor in header.tensors} == {"F32"} else "bfloat16"
    config |= _token_ids(header.keys, config["vocab_size"])
    settings = Settings(config)
    expected = gguf_tensors(settings)
    usable = {name: own for name, own in expected.items() if name in stored and _fits(stored[name], own)}
    if sum(own.experts for own in usable.values()) > MAX_TENSORS:
        cause = f"{source.name} is over the limit of {MAX_TENSORS:,} experts."
        raise InputError(cause, DOWNLOAD_AGAIN, code="too-many-tensors", where=source.name)
    tensors = {part.name: part for name, own in usable.items() for part in _parts(stored[name], own)}
    holders = {name: own for own in usable.values() for name in own.sources}
    faults = _faults(stored, expected, _extra_blocks(header, settings.layer_count))
    return GgufModel(header, config, tensors, holders, [*faults, *check_keys(header, config["vocab_size"])])


def _require_model(source: Source, header: Header) -> None:
    kinds = (str(header.keys.get(key)) for key in ("general.type", "general.architecture"))
    if kind := next(filter(None, map(_NO_MODELS.get, kinds)), None):
        cause, remedy = f"{source.name} is {kind}, not a model.", "Name the language model's own file."
        raise InputError(cause, remedy, code="gguf-not-a-model", where=source.name)


def _rotary_table(source: Source, stored: dict[str, TensorInfo], name: str) -> tuple[float, ...]:
    tensor = stored[name]
    if tensor.dtype != "F32" or tensor.size_bytes > _MOST_TABLE_BYTES:
        cause = f"{name} of {source.name} is {tensor.dtype} {list(tensor.shape)}, not a short list in F32."
        raise InputError(cause, DOWNLOAD_AGAIN, code="gguf-setting", where=name)
    content = source.read(tensor.file, tensor.offset, tensor.size_bytes)
    return struct.unpack(f"<{prod(tensor.shape)}f", content)


def _token_ids(keys: dict[str, Any], count: int) -> dict[str, Any]:
    """llama.cpp ignores an id that is no token, and knows some end tokens by their text."""
    ids = {"bos_token_id": "bos_token_id", "pad_token_id": "padding_token_id"}
    found = {name: keys.get(PREFIX + key) for name, key in ids.items()}
    ends = end_tokens(keys) if isinstance(keys.get(f"{PREFIX}tokens"), list) else None
    usable = {name: own if type(own) is int and 0 <= own < count else None for name, own in found.items()}
    return usable | {"eos_token_id": ends or None}


def _has_shape(tensor: TensorInfo, own: GgufTensor) -> bool:
    """Writers differ in which axes of length 1 they keep."""
    return [size for size in tensor.shape if size > 1] == [size for size in own.shape if size > 1]


def _has_type(tensor: TensorInfo, own: GgufTensor) -> bool:
    is_matrix = len(own.source_shape) == 2 and tensor.shape[-1] == own.source_shape[-1]
    return tensor.dtype in FLOAT_DTYPES or (tensor.dtype in GGML_TYPES and is_matrix)


def _fits(tensor: TensorInfo, own: GgufTensor) -> bool:
    return _has_shape(tensor, own) and _has_type(tensor, own)


def _parts(tensor: TensorInfo, own: GgufTensor) -> Iterator[TensorInfo]:
    size_bytes = tensor.size_bytes // (own.experts or 1)
    for index, name in enumerate(own.sources):
        offset = tensor.offset + index * size_bytes
        yield TensorInfo(name, tensor.file, tensor.dtype, own.source_shape, offset, size_bytes)


def _extra_blocks(header: Header, layer_count: int) -> tuple[str, ...]:
    """The prefixes of the MTP blocks, which serve only speculative decoding."""
    block_count = header.keys[f"{header.keys['general.architecture']}.block_count"]
    count = max(block_count) if isinstance(block_count, list) else block_count
    return tuple(f"blk.{layer}." for layer in range(layer_count, count))


def _faults(
    stored: dict[str, TensorInfo], expected: dict[str, GgufTensor], extra_blocks: tuple[str, ...]
) -> Iterator[Problem]:
    another = "Use another release of the model."
    if missing := [name for name, own in expected.items() if name not in stored and not own.is_optional]:
        cause = f"The file lacks {names_text(missing, 5)}, which its keys call for."
        yield Problem("error", cause, another, code="tensor-missing", where=missing[0])
    known = expected.keys() | ROTARY_TABLES
    if strays := [name for name in stored if name not in known and not name.startswith(extra_blocks)]:
        cause = f"The file holds {names_text(strays, 5)}, for which mqtui knows no place in this family."
        yield Problem("error", cause, another, code="stray-tensors", where=one_line(strays[0]))
    pairs = [(stored[name], own) for name, own in expected.items() if name in stored]
    if misshapen := [(tensor, own) for tensor, own in pairs if not _has_shape(tensor, own)]:
        (tensor, own), names = misshapen[0], names_text([own.name for _, own in misshapen], 5)
        cause = f"The keys do not fit {names}: {own.name} is {list(tensor.shape)}, not {list(own.shape)}."
        yield Problem("error", cause, another, code="config-contradicts-tensors", where=own.name)
    elif untyped := [tensor for tensor, own in pairs if not _has_type(tensor, own)]:
        types = " or ".join(sorted({tensor.dtype for tensor in untyped}))
        cause = f"{names_text([tensor.name for tensor in untyped], 5)} cannot be decoded from {types}."
        yield Problem("error", cause, another, code="gguf-type-unknown", where=untyped[0].name)
    elif narrow := [
        own.name for tensor, own in pairs if len(own.source_shape) != 2 and tensor.dtype != "F32"
    ]:
        cause = f"llama.cpp needs {names_text(narrow, 5)} in F32."
        yield Problem("error", cause, another, code="tensor-not-f32", where=narrow[0])
