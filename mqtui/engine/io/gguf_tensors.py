"""The tensors of a GGUF file, decoded and put back into transformers' order."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.gguf.model import GgufModel
from mqtui.checkpoint.gguf.tensors import Order, restored
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.engine.io.tensor_files import DTYPES, read_bytes
from mqtui.formats.ggml import GGML_TYPES

_WEIGHTS_AT_ONCE = 1 << 22  # so that an embedding never exists whole in FP32


class GgufTensors:
    def __init__(self, model: GgufModel, path_of: Callable[[str], Path], device: torch.device) -> None:
        self._model, self._path_of, self._device = model, path_of, device

    def rows(self, name: str, rows: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor, or a range of its first axis; by default in a dtype that holds it."""
        tensor, holder = self._model.tensors[name], self._model.holders[name]
        stored = self._stored(tensor, range(tensor.shape[0]) if rows is None else rows)
        if tensor.dtype in GGML_TYPES:
            values = self._decoded(stored, tensor, dtype or torch.float32)
        else:
            values = stored.view(DTYPES[tensor.dtype]).view(-1, *tensor.shape[1:]).to(self._device)
        if holder.column_order:
            values = values[:, _places(holder.column_order, self._device)]
        if holder.change:
            values = restored(holder.change, values.float())
        return values.to(dtype or values.dtype)

    def _stored(self, tensor: TensorInfo, rows: range) -> Tensor:
        """The bytes of these rows, as transformers numbers them."""
        row_bytes, first, count, places = tensor.size_bytes // tensor.shape[0], rows.start, len(rows), None
        if order := self._model.holders[tensor.name].row_order:
            places = _places(order, torch.device("cpu"))[rows.start : rows.stop]
            first, count = int(places.min()), int(places.max() - places.min()) + 1
        stored = read_bytes(self._path_of(tensor.file), tensor.offset + first * row_bytes, count * row_bytes)
        stored = stored.view(count, row_bytes)
        return stored if places is None else stored[places - first]

    def _decoded(self, blocks: Tensor, tensor: TensorInfo, dtype: torch.dtype) -> Tensor:
        from gguf import GGMLQuantizationType, dequantize

        values = torch.empty(len(blocks), tensor.shape[1], dtype=dtype, device=self._device)
        step = max(1, _WEIGHTS_AT_ONCE // tensor.shape[1])
        for part, rows in zip(blocks.split(step), values.split(step), strict=True):
            rows.copy_(torch.from_numpy(dequantize(part.numpy(), GGMLQuantizationType[tensor.dtype])))
        return values

    def decoder(self, module: Module) -> Callable[[torch.dtype], Tensor]:
        return lambda dtype: self.rows(module.main_tensor.name, None, dtype)


@lru_cache(maxsize=64)
def _places(order: Order, device: torch.device) -> Tensor:
    """Where each of transformers' rows, or columns, lies in the file."""
    return torch.from_numpy(order.inverse.indices()).to(device)
