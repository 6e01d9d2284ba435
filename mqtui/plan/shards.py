"""The output files: every tensor's name, shape and offset. A tensor stays in its source's shard."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mqtui.checkpoint.files import SINGLE_SHARD
from mqtui.checkpoint.headers import TensorInfo, build_header
from mqtui.formats.tensors import DTYPE_BITS, tensor_bytes
from mqtui.plan.entries import Entry, output_name

Wanted = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""


@dataclass(frozen=True)
class Shard:
    file: str
    header: bytes
    """Everything before the data."""
    tensors: list[TensorInfo]
    size_bytes: int


def lay_out(entries: Iterable[Entry], extra: Iterable[tuple[str, Wanted]]) -> list[Shard]:
    """`extra` holds tensors that belong to no entry, each with the source file that it goes beside."""
    wanted: dict[str, list[Wanted]] = defaultdict(list)
    for entry in entries:
        for module in entry.modules:
            for parameter in entry.carried:
                tensor = module.tensors[parameter]
                wanted[tensor.file].append((tensor.name, tensor.dtype, tensor.shape))
            if entry.outputs:
                beside = wanted[module.main_tensor.file]
                beside += [
                    (output_name(module, parameter), *spec) for parameter, spec in entry.outputs.items()
                ]
    for file, tensor_wanted in extra:
        wanted[file].append(tensor_wanted)
    count = len(wanted)
    return [
        _shard(SINGLE_SHARD if count == 1 else f"model-{number:05}-of-{count:05}.safetensors", wanted[source])
        for number, source in enumerate(sorted(wanted), start=1)
    ]


def _shard(file: str, wanted: list[Wanted]) -> Shard:
    wanted.sort(key=lambda tensor: (-DTYPE_BITS[tensor[1]], tensor[0]))  # widest first aligns every tensor
    header = build_header(wanted)
    tensors = []
    offset = len(header)
    for name, dtype, shape in wanted:
        size_bytes = tensor_bytes(dtype, shape)
        tensors.append(TensorInfo(name, file, dtype, shape, offset, size_bytes))
        offset += size_bytes
    return Shard(file, header, tensors, offset)


def shard_index(shards: list[Shard]) -> dict[str, Any]:
    tensors = sorted(tensor for shard in shards for tensor in shard.tensors)
    return {
        "metadata": {"total_size": sum(tensor.size_bytes for tensor in tensors)},
        "weight_map": {tensor.name: tensor.file for tensor in tensors},
    }
