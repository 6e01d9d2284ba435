"""The container that vLLM, SGLang, transformers and TensorRT-LLM load."""

import json
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.descriptions import without_descriptions
from mqtui.checkpoint.files import CONFIG, INDEX, SINGLE_SHARD
from mqtui.checkpoint.headers import Listed, build_header, data_offsets
from mqtui.containers.compressed_tensors.config import quantization_config
from mqtui.containers.compressed_tensors.config_checks import check_config
from mqtui.containers.container import Container, EncodedRows, Shard, TensorPart, WeightSet
from mqtui.errors import Problem
from mqtui.formats.compressed_tensors import layout_specs
from mqtui.formats.schemes import Activations, Scheme
from mqtui.formats.tensors import DTYPE_BITS, Specs


class CompressedTensors(Container):
    """The parts that need NumPy are imported on first use, since planning needs none of them."""

    def specs(self, scheme: Scheme, shape: tuple[int, ...], scale_dtype: str) -> Specs:
        return layout_specs(scheme, scheme.storage, shape, scale_dtype)

    def pack(self, rows: EncodedRows) -> Iterable[TensorPart]:
        from mqtui.containers.compressed_tensors.packing import pack

        return pack(rows)

    def lay_out(
        self, source: Checkpoint, config: Mapping[str, Any], tensors: Mapping[str, list[Listed]]
    ) -> list[Shard]:
        """A tensor stays in its source's shard."""
        shards, count = [], len(tensors)
        for number, origin in enumerate(sorted(tensors), start=1):
            listed = sorted(tensors[origin], key=itemgetter(0))
            listed.sort(key=lambda tensor: -DTYPE_BITS[tensor[1]])  # widest first aligns every tensor
            file = SINGLE_SHARD if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            offsets = data_offsets(listed)
            shards.append(Shard(file, build_header(listed, offsets), listed, offsets))
        return shards

    def config(
        self, source: Checkpoint, modules: Sequence[WeightSet], kv_cache: Activations | None
    ) -> dict[str, Any]:
        config = without_descriptions(source.config)
        if not (quantization := quantization_config(source, modules, kv_cache)):
            return config
        if source.float_dtype == "F32" and not (config.get("dtype") or config.get("torch_dtype")):
            config = config | {"dtype": "float32"}  # or loaders would go by an embedding in BF16
        return config | {"quantization_config": quantization}

    def metadata_files(self, config: Mapping[str, Any], shards: Sequence[Shard]) -> dict[str, bytes]:
        index = {
            "metadata": {"total_size": sum(shard.offsets[-1] for shard in shards)},
            "weight_map": dict(sorted((name, shard.file) for shard in shards for name, _, _ in shard.listed)),
        }
        return {
            CONFIG: json.dumps(config, indent=2).encode() + b"\n",
            INDEX: msgspec.json.format(json.dumps(index).encode(), indent=2) + b"\n",
        }

    def open(self, folder: Path) -> Checkpoint:
        return open_checkpoint(folder)

    def check(self, checkpoint: Checkpoint, values: bool) -> Iterable[Problem]:
        yield from check_config(checkpoint)
        if values:
            from mqtui.containers.compressed_tensors.value_checks import check_scales

            yield from check_scales(checkpoint)
