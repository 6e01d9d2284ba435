"""The tensors of a GGUF file, decoded and put back into transformers' order."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mqtui.checkpoint.gguf.model import GgufModel
from mqtui.checkpoint.gguf.tensors import Order, restored
from mqtui.checkpoint.headers import TensorInfo
from mqtui.containers.gguf.packing import unpack
from mqtui.engine.io.tensor_files import DTYPES, read_bytes
from mqtui.formats.ggml import GGML_TYPES
from mqtui.formats.schemes import ggml_scheme
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Quantized
from mqtui_kernels.ggml import GGML_CODECS

_WEIGHTS_AT_ONCE = 1 << 20  # NumPy's intermediate arrays then stay in the cache


class GgufTensors:
    def __init__(
        self, model: GgufModel, path_of: Callable[[str], Path], backend: Backend, device: torch.device
    ) -> None:
        self._model, self._path_of, self._backend, self._device = model, path_of, backend, device

    def rows(self, name: str, rows: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor, or a range of its first axis; by default in a dtype that holds it."""
        tensor = self._model.tensors[name]
        stored = self._stored(tensor, range(tensor.shape[0]) if rows is None else rows)
        if tensor.dtype in GGML_TYPES:
            values = self._decoded(stored, tensor, dtype or torch.float32)
        else:
            values = stored.view(DTYPES[tensor.dtype]).view(-1, *tensor.shape[1:]).to(self._device)
        values = self._restored(name, values)
        return values.to(dtype or values.dtype)

    def decoder(self, name: str) -> Callable[[torch.dtype], Tensor]:
        """Holds a quantized matrix packed. A type that has no kernel is read from its file for each use."""
        tensor = self._model.tensors[name]
        if not (codec := GGML_CODECS.get(tensor.dtype)):
            return partial(self.rows, name, None)
        stored = self._unpacked(self._stored(tensor, range(tensor.shape[0])), tensor)
        return lambda dtype: self._restored(name, self._backend.decode(stored, codec, tensor.shape[1], dtype))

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
        if codec := GGML_CODECS.get(tensor.dtype):
            return self._backend.decode(self._unpacked(blocks, tensor), codec, tensor.shape[1], dtype)
        from gguf import GGMLQuantizationType, dequantize

        values = torch.empty(len(blocks), tensor.shape[1], dtype=dtype, device=self._device)
        step = _rows_at_once(tensor)
        for part, rows in zip(blocks.split(step), values.split(step), strict=True):
            rows.copy_(torch.from_numpy(dequantize(part.numpy(), GGMLQuantizationType[tensor.dtype])))
        return values

    def _unpacked(self, blocks: Tensor, tensor: TensorInfo) -> Quantized:
        """The same codes and scales in the kernels' form, on the device."""
        codec, scheme = GGML_CODECS[tensor.dtype], ggml_scheme(tensor.dtype)
        parts = [unpack(scheme, part.numpy()) for part in blocks.split(_rows_at_once(tensor))]
        codes, scales = (torch.from_numpy(np.concatenate(own)) for own in zip(*parts, strict=True))
        return Quantized(
            codes.view(codec.codes_dtype).to(self._device), scales.view(codec.scale_dtype).to(self._device)
        )

    def _restored(self, name: str, values: Tensor) -> Tensor:
        holder = self._model.holders[name]
        if holder.column_order:
            values = values[:, _places(holder.column_order, self._device)]
        return restored(holder.change, values.float()) if holder.change else values


def _rows_at_once(tensor: TensorInfo) -> int:
    return max(1, _WEIGHTS_AT_ONCE // tensor.shape[1])


@lru_cache(maxsize=64)
def _places(order: Order, device: torch.device) -> Tensor:
    """Where each of transformers' rows, or columns, lies in the file."""
    return torch.from_numpy(order.inverse.indices()).to(device)
