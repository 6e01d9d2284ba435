"""Parts of a tensor with an adapter merged in, by the same arithmetic and roundings as PEFT's merge."""

import threading
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from math import lcm, prod
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.adapter import Adapter
from mqtui.checkpoint.adapter_changes import Change, Lora, Matrix, as_slice
from mqtui.checkpoint.module import Module
from mqtui.engine.io.tensor_files import DTYPES, host_bytes, read_part, read_rows
from mqtui.errors import InputError
from mqtui.formats.tensors import ceil_div

STEP_WEIGHTS = 1 << 18  # merged at a time, so that the fp32 intermediates stay in the cache

Decode = Callable[[Module, range, torch.dtype], Tensor]
"""Some rows of a quantized module of the base, or some experts of a stacked one."""


class MergedAdapter:
    """A `WeightView`. It also gives tensors that are not matrices."""

    def __init__(
        self, adapter: Adapter, path_of: Callable[[str], Path], decode: Decode, device: torch.device
    ) -> None:
        self._changes, self._base_path, self._decode, self._device = adapter.changes, path_of, decode, device
        self._own_path = cache(adapter.source.fetch)
        self._column_norms: dict[Change, Tensor] = {}
        self._initial_factors, self._decomposing = lru_cache(maxsize=64)(self._decompose), threading.Lock()

    def changes(self, module: Module) -> bool:
        return module.main_tensor.name in self._changes

    def weight(self, module: Module, rows: range) -> Tensor:
        name, place = module.main_tensor.name, module.slice
        if place or module.kind == "conv1d":
            outputs, expert = (place.rows[as_slice(rows)], place.expert) if place else (rows, 0)
            inputs = range(module.shape[1])
            if place and not place.transposed:
                return self._merged(name, expert, outputs, inputs)
            return self._merged(name, expert, inputs, outputs).T
        return self.rows(name, rows)

    def rows(self, name: str, rows: range | None = None) -> Tensor:
        """A range of the first axis, or all, as it would be stored: in the base's dtype and orientation."""
        change = self._changes[name]
        shape = change.shape if rows is None else (len(rows), *change.shape[1:])
        each = change.matrix_shape[0] if change.is_stacked else 1
        rows = range(prod(change.shape[:1])) if rows is None else rows
        return self._flat_rows(name, range(rows.start * each, rows.stop * each)).reshape(shape)

    def span(self, name: str, start_byte: int, size_bytes: int) -> memoryview:
        change = self._changes[name]
        row_bytes = change.matrix_shape[1] * DTYPES[change.base.dtype].itemsize
        rows = range(start_byte // row_bytes, ceil_div(start_byte + size_bytes, row_bytes))
        return host_bytes(self._flat_rows(name, rows).flatten()).data[start_byte % row_bytes :][:size_bytes]

    def _flat_rows(self, name: str, rows: range) -> Tensor:
        """Rows that are counted on from one expert to the next."""
        height, width = self._changes[name].matrix_shape
        parts = []
        for index in range(rows.start // height, ceil_div(rows.stop, height)):
            own = range(max(rows.start - index * height, 0), min(rows.stop - index * height, height))
            parts.append(self._merged(name, index, own, range(width)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _merged(self, name: str, index: int, rows: range, columns: range) -> Tensor:
        """These rows and columns of one of the tensor's matrices."""
        change = self._changes[name]
        merged = self._start(change, index, rows, columns)
        if change.tokens:
            ids, values = torch.tensor(change.tokens.ids, device=self._device), change.tokens.values
            inside = (ids >= rows.start) & (ids < rows.stop)
            merged[ids[inside] - rows.start] = self._read(values)[inside].to(merged.dtype)
        if change.addend:
            merged += self._read(change.addend[0].take(rows)) * change.addend[1]
        for lora in change.loras.get(index, ()):
            magnitude = lora.magnitude and self._read(Matrix.of(lora.magnitude, 0))[0]
            for step, delta in self._deltas(change, lora, rows, columns):
                if magnitude is None:
                    merged[step] += delta.to(merged.dtype) if lora.is_rounded else delta
                elif lora.is_transposed:
                    factors = magnitude / self._column_norm(change, lora)
                    merged[step] = delta.add_(merged[step]).mul_(factors[as_slice(columns)])
                else:
                    total = delta.add_(merged[step])
                    factors = magnitude[as_slice(rows[step])] / torch.linalg.norm(total, dim=1)
                    merged[step] = total.mul_(factors[:, None])
        return _finite(name, merged) if change.shape else merged  # a scalar may be an infinite limit

    def _start(self, change: Change, index: int, rows: range, columns: range) -> Tensor:
        """What training started from."""
        stored = self._stored(change, index, rows, columns)
        for lora in (lora for lora in change.loras.get(index, ()) if lora.decomposition):
            with self._decomposing:  # threads that hold other rows wait for the same factors
                left, right = self._initial_factors(change, lora)
            stored -= left[as_slice(rows)] @ right[:, as_slice(columns)]
        return stored

    def _decompose(self, change: Change, lora: Lora) -> tuple[Tensor, Tensor]:
        """The factors of what PiSSA or OLoRA took out of a matrix, which PEFT also finds anew as it loads."""
        weight, rank = self._stored(change, 0, *map(range, change.matrix_shape)).float(), lora.up.shape[1]
        if lora.decomposition == "olora":
            weight = weight.T if (is_flipped := lora.is_transposed) else weight
            basis, scaling = torch.linalg.qr(weight[:, :rank]).Q, lora.scaling
        else:  # the leading singular vectors, from the smaller Gram matrix, are far quicker than a whole SVD
            weight = weight.T if (is_flipped := weight.shape[0] > weight.shape[1]) else weight
            basis, scaling = torch.linalg.eigh(weight @ weight.T).eigenvectors[:, -rank:].clone(), 1.0
        coordinates = scaling * basis.T @ weight
        return (coordinates.T, basis.T) if is_flipped else (basis, coordinates)

    def _stored(self, change: Change, index: int, rows: range, columns: range) -> Tensor:
        dtype = DTYPES[change.base.dtype]
        if index in change.saved:
            return self._read(change.saved[index].take(rows, columns), dtype)
        if not (module := change.quantized):
            height = change.matrix_shape[0]
            own = Matrix.of(change.base, change.row_axes).take(range(index * height, (index + 1) * height))
            return _read(self._base_path, own.take(rows, columns)).to(self._device)
        if change.is_stacked:
            return self._decode(module, range(index, index + 1), dtype)[0, as_slice(rows), as_slice(columns)]
        assert module.scheme
        unit = lcm(32, *(module.scheme.block or ())[:1])  # decoding cuts no block and no packed word
        first = rows.start - rows.start % unit
        decoded = self._decode(
            module, range(first, min(ceil_div(rows.stop, unit) * unit, module.shape[0])), dtype
        )
        return decoded[rows.start - first : rows.stop - first, as_slice(columns)]

    def _read(self, matrix: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
        return _read(self._own_path, matrix).to(self._device, dtype)

    def _deltas(
        self, change: Change, lora: Lora, rows: range, columns: range
    ) -> Iterator[tuple[slice, Tensor]]:
        """What the factors add to these rows, a step of them at a time."""
        outputs, inputs = (columns, rows) if lora.is_transposed else (rows, columns)
        if lora.outputs is None and lora.blocks == (1, 1):
            up, down = self._read(lora.up.take(outputs)), self._read(lora.down.take(columns=inputs))
        else:
            up = torch.block_diag(*self._read(lora.up).chunk(lora.blocks[0]))
            down = torch.block_diag(*self._read(lora.down).chunk(lora.blocks[1]))
            padded = up.new_zeros(change.matrix_shape[lora.is_transposed], up.shape[1])
            padded[as_slice(lora.outputs)] = up
            up, down = padded[as_slice(outputs)], down[:, as_slice(inputs)]
        left, right = (down.T, up.T) if lora.is_transposed else (up, down)
        height = max(1, STEP_WEIGHTS // len(columns))
        for start in range(0, len(rows), height):
            step = slice(start, start + height)
            yield step, (left[step] @ right).mul_(lora.scaling)

    def _column_norm(self, change: Change, lora: Lora) -> Tensor:
        """DoRA normalizes each output, which in a transposed weight runs through all the rows."""
        if change not in self._column_norms:
            rows, columns = map(range, change.matrix_shape)
            squares = torch.zeros(len(columns), dtype=torch.float64, device=self._device)
            for step, delta in self._deltas(change, lora, rows, columns):
                squares += delta.add_(self._start(change, 0, rows[step], columns)).square_().sum(0)
            self._column_norms[change] = squares.sqrt().float()
        return self._column_norms[change]


def _read(path_of: Callable[[str], Path], matrix: Matrix) -> Tensor:
    tensor, rows, columns, is_transposed = matrix
    if rows.step == 1 and len(columns) == tensor.shape[1]:
        values = read_rows(path_of(tensor.file), tensor, rows)
    else:
        values = read_part(path_of(tensor.file), tensor, rows, columns)
    return values.T if is_transposed else values


def _finite(name: str, merged: Tensor) -> Tensor:
    if merged.numel() and not torch.stack(merged.aminmax()).isfinite().all():
        raise InputError(
            f"{name} holds infinity or NaN once the adapter is merged.",
            "Use an adapter from before its training diverged, and an intact copy of the model.",
            code="adapter-values",
            module=name.rpartition(".")[0],
        )
    return merged
