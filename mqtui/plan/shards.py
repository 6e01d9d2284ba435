"""The output files: every tensor's name, shape and offset. A tensor stays in its source's shard."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any

from mqtui.checkpoint.files import SINGLE_SHARD
from mqtui.checkpoint.headers import Listed, TensorInfo, build_header, data_offsets
from mqtui.formats.tensors import DTYPE_BITS
from mqtui.plan.entries import Entry, output_name


@dataclass(frozen=True, eq=False)
class Shard:
    file: str
    header: bytes
    """Everything before the data."""
    listed: list[Listed]
    """In stored order."""
    offsets: list[int]
    """Within the data, ending with its length."""

    @property
    def size_bytes(self) -> int:
        return len(self.header) + self.offsets[-1]

    @cached_property
    def tensors(self) -> list[TensorInfo]:
        return [
            TensorInfo(name, self.file, dtype, shape, len(self.header) + start, end - start)
            for (name, dtype, shape), (start, end) in zip(self.listed, pairwise(self.offsets), strict=True)
        ]


def lay_out(entries: Iterable[Entry], extra: Iterable[tuple[str, Listed]]) -> list[Shard]:
    """`extra` holds tensors that belong to no entry, each with the source file that it goes beside."""
    wanted: dict[str, dict[int, list[Listed]]] = defaultdict(lambda: defaultdict(list))  # by file and bits
    for entry in entries:
        for parameter in entry.carried:
            for name, file, dtype, shape, _, _ in (module.tensors[parameter] for module in entry.modules):
                wanted[file][DTYPE_BITS[dtype]].append((name, dtype, shape))
        for file, names in _names_by_file(entry).items():
            for parameter, (dtype, shape) in entry.outputs.items():
                ending = output_name(entry.module, parameter).removeprefix(entry.module.name)
                wanted[file][DTYPE_BITS[dtype]] += [(name + ending, dtype, shape) for name in names]
    for file, tensor in extra:
        wanted[file][DTYPE_BITS[tensor[1]]].append(tensor)
    count = len(wanted)
    return [
        _shard(SINGLE_SHARD if count == 1 else f"model-{number:05}-of-{count:05}.safetensors", wanted[source])
        for number, source in enumerate(sorted(wanted), start=1)
    ]


def _names_by_file(entry: Entry) -> dict[str, list[str]]:
    names = defaultdict(list)
    if entry.outputs:
        main = next(
            name for name, tensor in entry.module.tensors.items() if tensor is entry.module.main_tensor
        )
        for module in entry.modules:
            names[module.tensors[main].file].append(module.name)
    return names


def _shard(file: str, by_bits: dict[int, list[Listed]]) -> Shard:
    listed: list[Listed] = []
    for bits in sorted(by_bits, reverse=True):  # widest first aligns every tensor
        listed += sorted(by_bits[bits], key=itemgetter(0))
    offsets = data_offsets(listed)
    return Shard(file, build_header(listed, offsets), listed, offsets)


def shard_index(shards: list[Shard]) -> dict[str, Any]:
    tensors = sorted(tensor for shard in shards for tensor in shard.tensors)
    return {
        "metadata": {"total_size": sum(tensor.size_bytes for tensor in tensors)},
        "weight_map": {tensor.name: tensor.file for tensor in tensors},
    }
