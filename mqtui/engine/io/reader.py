"""A checkpoint's weights as plain matrices, however they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module, Slice
from mqtui.engine.io.merging import Merger
from mqtui.engine.io.source_formats import StoredRows
from mqtui.engine.io.tensor_files import DTYPES, read_bytes, read_part, read_rows
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Codec, Quantized


class Reader:
    """Reads onto one device. Safe to share between threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        device: torch.device | str = "cpu",
        path_of: Callable[[str], Path] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.device = torch.device(device)
        self.path_of: Callable[[str], Path] = path_of or cache(checkpoint.source.fetch)
        self._merger = Merger(checkpoint.adapter, self.path_of, self.device) if checkpoint.adapter else None

    def tensor(self, name: str) -> Tensor:
        """A tensor as stored, with any adapter merged in."""
        tensor = self.checkpoint.tensors[name]
        if merger := self._merger_of(tensor):
            return merger.rows(name)
        return read_rows(self.path_of(tensor.file), tensor).to(
            self.device, non_blocking=self.device.type == "cuda"
        )

    def span(self, tensor: TensorInfo, start_byte: int, size_bytes: int) -> Tensor:
        """Some bytes of `tensor`, on the CPU."""
        if not (merger := self._merger_of(tensor)):
            return read_bytes(self.path_of(tensor.file), [tensor.offset + start_byte], size_bytes)
        row_bytes = tensor.size_bytes // prod(tensor.shape[:1])
        rows = range(start_byte // row_bytes, -(-(start_byte + size_bytes) // row_bytes))
        data = merger.rows(tensor.name, rows if tensor.shape else None).reshape(-1).view(torch.uint8)
        return data[start_byte % row_bytes :][:size_bytes].cpu()

    def _merger_of(self, tensor: TensorInfo) -> Merger | None:
        adapter = self.checkpoint.adapter
        return self._merger if adapter and tensor.name in adapter.changes else None

    def weight(self, module: Module, rows: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """The module's [out, in] matrix, or some of its rows; by default in a dtype that holds it."""
        rows = range(module.shape[0]) if rows is None else rows
        if module.is_bank and module.scheme:
            return torch.stack([self.weight(_whole_expert(module, expert), None, dtype).T for expert in rows])
        if module.scheme:
            return self._decode(module, rows, dtype)
        weight = self._dense(module, rows).to(self.device, non_blocking=True)
        return weight.to(
            dtype or (torch.float32 if weight.dtype == torch.float64 else weight.dtype)
        ).contiguous()

    def stack(self, modules: Sequence[Module]) -> Tensor:
        """The matrices of like modules in one file, one below the other."""
        first, tensor = modules[0], modules[0].main_tensor
        is_merged = self._merger and any(self._merger_of(module.main_tensor) for module in modules)
        if is_merged or first.scheme or first.slice or first.kind == "conv1d" or tensor.dtype == "F64":
            return torch.cat([self.weight(module) for module in modules])
        offsets = [module.main_tensor.offset for module in modules]
        data = read_bytes(self.path_of(tensor.file), offsets, tensor.size_bytes, self.device.type == "cuda")
        return data.to(self.device, non_blocking=True).view(DTYPES[tensor.dtype]).view(-1, first.shape[1])

    def _dense(self, module: Module, rows: range) -> Tensor:
        tensor = module.main_tensor
        if merger := self._merger_of(tensor):
            if module.kind == "conv1d":
                return merger.rows(tensor.name)[:, rows.start : rows.stop].T
            return merger.rows(tensor.name, rows)
        path, pinned = self.path_of(tensor.file), self.device.type == "cuda"
        if place := module.slice:
            own = place.rows[rows.start : rows.stop]
            if place.transposed:
                return read_part(path, tensor, place.expert, None, own).T
            return read_part(path, tensor, place.expert, own)
        if module.kind == "conv1d":
            return read_part(path, tensor, None, rows).T
        return read_rows(path, tensor, rows, pinned)

    def _decode(self, module: Module, rows: range, dtype: torch.dtype | None) -> Tensor:
        stored = StoredRows(module, rows, self.path_of)
        if _is_looked_up(module):
            return stored.look_up().to(self.device, dtype)
        quantized, codec, places = stored.read()
        exact = torch.bfloat16 if codec.scale_type == "e8m0" else torch.float32
        weight = self.backend.decode(self._on_device(quantized), codec, module.shape[1], dtype or exact)
        return weight if places is None else weight[:, places.to(self.device)]

    def has_codes(self, module: Module) -> bool:
        """Whether `quantized` serves the module: the kernels know its grid, and no index reorders it."""
        is_indexed = bool(module.tensors.keys() & {"g_idx", "weight_g_idx"})
        return module.scheme is not None and not is_indexed and not _is_looked_up(module)

    def quantized(self, module: Module, rows: range | None = None) -> tuple[Quantized, Codec]:
        """The stored codes and scales of a module that `has_codes`."""
        stored, codec, _ = StoredRows(module, rows or range(module.shape[0]), self.path_of).read()
        return self._on_device(stored), codec

    def _on_device(self, stored: Quantized) -> Quantized:
        zero_point = None if stored.zero_point is None else stored.zero_point.to(self.device)
        codes, scale = stored.codes.to(self.device), stored.scale.to(self.device)
        return Quantized(codes, scale, zero_point, stored.global_scale)

    def expert_bias(self, module: Module) -> Tensor:
        """One expert's part of its bank's bias."""
        assert module.slice
        tensor = module.tensors["bias"]
        return read_part(self.path_of(tensor.file), tensor, module.slice.expert, module.slice.rows)


def _is_looked_up(module: Module) -> bool:
    return module.scheme is not None and module.scheme.definition.type == "table"


def _whole_expert(bank: Module, expert: int) -> Module:
    """One expert of a quantized bank, whose logical shape is the float one: [experts, in, out]."""
    _, columns, rows = bank.shape
    stored = bank.stored._replace(shape=(rows, columns))
    return replace(bank, stored=stored, slice=Slice(bank, expert, range(rows), transposed=True))
