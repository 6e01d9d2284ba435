"""The model that an adapter is merged into, and the original of one that bitsandbytes has quantized."""

import re
import struct
from bisect import bisect
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from mqtui.checkpoint.cards import read_metadata
from mqtui.checkpoint.files import CARD
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.sources import Source
from mqtui.formats.tensors import FLOAT_DTYPES, tensor_bytes
from mqtui.text import template

BITSANDBYTES_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)

_SAMPLED_WEIGHTS = 4096
_MAX_SAMPLED_MODULES = 12
# Some codes differ where the weights were converted between FP16 and BF16 on their way.
_MAX_DIFFERING_SHARE = 0.01
_STRUCT_CODES = {"F32": "f", "F16": "e", "I8": "b", "U8": "B"}


class Base(NamedTuple):
    source: Source
    config: dict[str, Any]
    modules: Mapping[str, Module]
    tied_head: Module | None
    float_dtype: str
    is_original: bool = False
    """Whether it stands in for the quantized copy that the adapter names."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))


def possible_originals(source: Source) -> list[str]:
    """The Hub ids that a quantized repository gives for its original: in its own name, and in its card."""
    named = read_metadata(source.fetch(CARD)).get("base_model", []) if CARD in source.files else []
    names = [named] if isinstance(named, str) else named[:1]
    if source.revision and BITSANDBYTES_SUFFIX.search(source.name):
        names.insert(0, BITSANDBYTES_SUFFIX.sub("", source.name))  # unlike the card's, it is rarely gated
    return [name for name in dict.fromkeys(names) if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)]


def is_quantized_from(copy: Base, original: Base) -> bool:
    """Whether samples of the original's weights round to the copy's codes.

    A card alone does not tell: that of a fine-tune names the model from before the training.
    """
    # Of like modules, the last layer's is taken, since a fine-tune may leave the first ones frozen.
    by_depth = sorted(copy.modules.values(), key=lambda module: module.layer or 0)
    sampled = {
        template(module.name): (module, other)
        for module in by_depth
        if module.layout == "bitsandbytes" and (other := original.modules.get(module.name))
    }
    pairs = sorted(sampled.values(), key=lambda pair: pair[0].role == "vision")[:_MAX_SAMPLED_MODULES]
    shapes = ((own.shape, original.modules.get(name, own).shape) for name, own in copy.modules.items())
    if not pairs or any(own != other for own, other in shapes):
        return False
    return all(
        other.main_tensor.dtype in FLOAT_DTYPES
        and _rounds_to(original.source, other.main_tensor, copy.source, own)
        for own, other in pairs
    )


def _rounds_to(source: Source, weight: TensorInfo, copy: Source, module: Module) -> bool:
    """Checks the first few blocks. Each has its largest magnitude as its scale."""
    assert module.scheme
    block_size = module.scheme.group_size or module.shape[1]
    count = min(max(_SAMPLED_WEIGHTS // block_size, 1) * block_size, module.weight_count)
    if table := module.tensors.get("weight.quant_map"):
        grid = _first_values(copy, table, 16)
        octets = _first_values(copy, module.main_tensor._replace(dtype="U8"), count // 2)
        stored = [grid[code] for octet in octets for code in divmod(int(octet), 16)]
    else:
        grid = [code / 127 for code in range(-127, 128)]
        stored = [code / 127 for code in _first_values(copy, module.main_tensor, count)]
    rounded = _rounded(_first_values(source, weight, len(stored)), block_size, sorted(grid))
    differing = sum(own != other for own, other in zip(stored, rounded, strict=True))
    return differing <= _MAX_DIFFERING_SHARE * len(stored)


def _rounded(values: list[float], block_size: int, grid: list[float]) -> Iterator[float]:
    midpoints = [(low + high) / 2 for low, high in pairwise(grid)]
    for start in range(0, len(values), block_size):
        block = values[start : start + block_size]
        scale = max(map(abs, block)) or 1
        yield from (grid[bisect(midpoints, value / scale)] for value in block)


def _first_values(source: Source, tensor: TensorInfo, count: int) -> list[float]:
    data = source.read(tensor.file, tensor.offset, tensor_bytes(tensor.dtype, [count]))
    if tensor.dtype == "BF16":  # the upper half of an FP32
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return list(struct.unpack(f"<{count}{_STRUCT_CODES.get(tensor.dtype, 'f')}", data))
