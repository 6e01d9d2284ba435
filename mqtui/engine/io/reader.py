"""A checkpoint's weights as plain matrices, however they are stored."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module, Slice
from mqtui.checkpoint.stacked_experts import Restacked
from mqtui.engine.io.files import Piece, read_pieces
from mqtui.engine.io.gguf_tensors import GgufTensors
from mqtui.engine.io.source_formats import StoredRows
from mqtui.engine.io.tensor_files import DTYPES, equal_parts, host_bytes, read_part, read_rows
from mqtui.engine.transforms.adapter import MergedAdapter
from mqtui.formats.tensors import FLOAT_DTYPES, ceil_div
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Codec, Quantized

_CACHE_LINE_BYTES = 64


class WeightView(Protocol):
    """Weights that stand in for the stored ones."""

    def changes(self, module: Module) -> bool: ...

    def weight(self, module: Module, rows: range) -> Tensor:
        """Some rows of the [out, in] matrix of a module that it changes."""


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
        self._gguf = checkpoint.gguf and GgufTensors(checkpoint.gguf, self.path_of, backend, self.device)
        adapter = checkpoint.adapter
        self._merger = MergedAdapter(adapter, self.path_of, self._decode, self.device) if adapter else None
        self._views: list[WeightView] = [self._merger] if self._merger else []

    def through(self, view: WeightView) -> Self:
        """A reader that asks this view first."""
        reader = copy(self)
        reader._views = [view, *self._views]
        return reader

    def tensor(self, name: str) -> Tensor:
        """A tensor as transformers stores it, with any adapter merged in."""
        if self._gguf:
            return self._gguf.rows(name)
        tensor = self.checkpoint.tensors[name]
        if merger := self._merger_of(tensor):
            return merger.rows(name)
        return read_rows(self.path_of(tensor.file), tensor).to(
            self.device, non_blocking=self.device.type == "cuda"
        )

    def spans(self, wanted: Sequence[tuple[TensorInfo, int, int]]) -> list[memoryview]:
        """For each tensor, start and size, those bytes of it."""
        spans, pieces = [], defaultdict(list)
        for tensor, start_byte, size_bytes in wanted:
            if merger := self._merger_of(tensor):
                spans.append(merger.span(tensor.name, start_byte, size_bytes))
            else:
                spans.append(np.empty(size_bytes, np.uint8).data)
                pieces[tensor.file].append((tensor.offset + start_byte, spans[-1]))
        self._read(pieces)
        return spans

    def host_memory(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def stacks(self, wanted: Sequence[tuple[Sequence[Module], range]], memory: Tensor) -> list[Tensor]:
        """For each set of like modules, these rows of their matrices, as [modules, rows, in].

        Small experts lie side by side in their file, so that one read fills the stacks of all projections.
        They are read into `memory`, which a caller reuses because fresh memory takes a page fault every 4 kB.
        """
        stacks, pieces = [], defaultdict(list)
        for modules, rows in wanted:
            if not _is_plain(modules[0]) or any(view.changes(own) for view in self._views for own in modules):
                weights = [self.weight(module, rows) for module in modules]
                stacks.append(torch.stack(weights) if len(weights) > 1 else weights[0][None])
                continue
            dtype, columns = DTYPES[modules[0].main_tensor.dtype], modules[0].shape[1]
            size_bytes = len(modules) * len(rows) * columns * dtype.itemsize
            if size_bytes > len(memory):  # a few rows may be larger than a run should be
                memory = self.host_memory(size_bytes)
            stack = memory[:size_bytes].view(dtype).view(len(modules), len(rows), columns)
            memory = memory[ceil_div(size_bytes, _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES :]
            for module, buffer in zip(modules, equal_parts(host_bytes(stack), len(modules)), strict=True):
                tensor, row = module.main_tensor, rows.start
                if place := module.slice:
                    row += place.expert * tensor.shape[1] + place.rows.start
                pieces[tensor.file].append((tensor.offset + row * columns * dtype.itemsize, buffer))
            stacks.append(stack)
        self._read(pieces)
        return [stack.to(self.device, non_blocking=self.device.type == "cuda") for stack in stacks]

    def _read(self, pieces: Mapping[str, list[Piece]]) -> None:
        for file, own in pieces.items():
            read_pieces(self.path_of(file), own)

    def _merger_of(self, tensor: TensorInfo) -> MergedAdapter | None:
        adapter = self.checkpoint.adapter
        return self._merger if adapter and tensor.name in adapter.changes else None

    def weight(self, module: Module, rows: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """The module's [out, in] matrix, or some of its rows; by default in a dtype that holds it."""
        rows = range(module.shape[0]) if rows is None else rows
        if isinstance(module, Restacked):
            experts = _joined(module, rows, lambda part: self.weight(part, None, dtype))
            return experts.mT.contiguous() if module.stacking.transposed else experts
        if view := next((view for view in self._views if view.changes(module)), None):
            weight = view.weight(module, rows)
        elif self._gguf:
            weight = self._gguf.rows(module.main_tensor.name, rows, dtype)
        elif module.scheme:
            return self._decode(module, rows, dtype)
        else:
            weight = self._dense(module, rows).to(self.device, non_blocking=True)
        return weight.to(
            dtype or (torch.float32 if weight.dtype == torch.float64 else weight.dtype)
        ).contiguous()

    def _dense(self, module: Module, rows: range) -> Tensor:
        tensor = module.main_tensor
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
        if module.is_stacked:
            experts = (_whole_expert(module, expert) for expert in rows)
            return torch.stack([self._decode(own, range(own.shape[0]), dtype).T for own in experts])
        stored = StoredRows(module, rows, self.path_of)
        if _is_looked_up(module):
            return stored.look_up().to(self.device, dtype)
        quantized, codec, places = stored.read()
        exact = torch.bfloat16 if codec.scale_type == "e8m0" else torch.float32
        weight = self.backend.decode(self._on_device(quantized), codec, module.shape[1], dtype or exact)
        return weight if places is None else weight[:, places.to(self.device)]

    def has_codes(self, module: Module) -> bool:
        """Whether `quantized` serves the module: the kernels know its grid, and no index reorders it."""
        return module.scheme is not None and not (
            self._gguf or module.has_group_index or _is_looked_up(module)
        )

    def decoder(self, module: Module) -> Callable[[torch.dtype], Tensor] | None:
        """What decodes the module's weight into a dtype for each use, so that it can stay packed."""
        if self._gguf and module.scheme:
            return self._gguf.decoder(module.main_tensor.name)
        if not self.has_codes(module):
            return None
        return partial(self.backend.decode, *self.quantized(module), module.shape[1])

    def quantized(self, module: Module, rows: range | None = None) -> tuple[Quantized, Codec]:
        """The stored codes and scales of a module that `has_codes`."""
        stored, codec, _ = StoredRows(module, rows or range(module.shape[0]), self.path_of).read()
        return self._on_device(stored), codec

    def _on_device(self, stored: Quantized) -> Quantized:
        zero_point = None if stored.zero_point is None else stored.zero_point.to(self.device)
        codes, scale = stored.codes.to(self.device), stored.scale.to(self.device)
        return Quantized(codes, scale, zero_point, stored.global_scale)

    def expert_bias(self, module: Module) -> Tensor:
        """One expert's part of a stacked bias, or the stacked bias of experts that are stored apart."""
        if isinstance(module, Restacked):
            return _joined(
                module, range(module.shape[0]), lambda part: self.tensor(part.tensors["bias"].name)
            )
        assert module.slice
        tensor = module.tensors["bias"]
        if merger := self._merger_of(tensor):
            return merger.rows(tensor.name)[module.slice.expert, module.slice.rows].cpu()
        return read_part(self.path_of(tensor.file), tensor, module.slice.expert, module.slice.rows)


def _joined(module: Restacked, experts: range, read: Callable[[Module], Tensor]) -> Tensor:
    """[experts, out, ...], with each expert's gate and up rows in the family's order."""
    axis = 1 if module.stacking.interleaved else 0
    return torch.stack([torch.stack([*map(read, module.experts[at])], axis).flatten(0, 1) for at in experts])


def _is_plain(module: Module) -> bool:
    """Whether the file holds its matrix row after row, in a dtype that the kernels take."""
    is_strided = module.kind == "conv1d" or (
        module.slice and (module.slice.transposed or module.slice.rows.step != 1)
    )
    return not (module.scheme or is_strided) and module.main_tensor.dtype in FLOAT_DTYPES


def _is_looked_up(module: Module) -> bool:
    return module.scheme is not None and module.scheme.definition.type == "table"


def _whole_expert(stacked: Module, expert: int) -> Module:
    """One expert of a quantized stacked tensor, whose logical shape is the float one: [experts, in, out]."""
    _, columns, rows = stacked.shape
    stored = stacked.stored._replace(shape=(rows, columns))
    return replace(stacked, stored=stored, slice=Slice(stacked, expert, range(rows), transposed=True))
