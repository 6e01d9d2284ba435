"""Rows of a tensor with an adapter merged in, by the same arithmetic and roundings as PEFT's merge."""

from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.adapter import Adapter, Change
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.engine.io.tensor_files import DTYPES, read_part, read_rows
from mqtui.errors import InputError

STEP_WEIGHTS = 1 << 18  # merged at a time, so that the fp32 intermediates stay in the cache


class MergedAdapter:
    """A `WeightView`. It also gives tensors that are not matrices."""

    def __init__(self, adapter: Adapter, path_of: Callable[[str], Path], device: torch.device) -> None:
        self._changes, self._base_path, self._device = adapter.changes, path_of, device
        self._own_path = cache(adapter.source.fetch)
        self._column_norms: dict[Change, Tensor] = {}

    def changes(self, module: Module) -> bool:
        return module.main_tensor.name in self._changes

    def weight(self, module: Module, rows: range) -> Tensor:
        if module.kind == "conv1d":
            return self.rows(module.main_tensor.name)[:, rows.start : rows.stop].T
        return self.rows(module.main_tensor.name, rows)

    def rows(self, name: str, rows: range | None = None) -> Tensor:
        """As the merged tensor would be stored: in the base's dtype and orientation."""
        change = self._changes[name]
        if not change.up:
            merged = self._start(change, rows)
            return merged if change.saved is None else _finite(name, merged)
        rows = range(change.shape[0]) if rows is None else rows
        merged = self._start(change, rows)
        if not change.down:
            return _finite(name, merged.add_(self._factor(change.up, rows) * change.scaling))
        magnitude = change.magnitude and self._factor(
            change.magnitude, None if change.is_transposed else rows
        )
        for step, delta in self._deltas(change, rows):
            if magnitude is None:
                merged[step] += delta.to(merged.dtype) if change.kind == "embedding" else delta
            elif change.is_transposed:
                merged[step] = delta.add_(merged[step]).mul_(magnitude / self._column_norm(change))
            else:
                total = delta.add_(merged[step])
                merged[step] = total.mul_((magnitude[step] / torch.linalg.norm(total, dim=1))[:, None])
        return _finite(name, merged)

    def _start(self, change: Change, rows: range | None) -> Tensor:
        path = self._own_path(change.saved.file) if change.saved else self._base_path(change.base.file)
        return read_rows(path, change.saved or change.base, rows).to(self._device, DTYPES[change.base.dtype])

    def _factor(self, tensor: TensorInfo, rows: range | None = None) -> Tensor:
        return read_rows(self._own_path(tensor.file), tensor, rows).to(self._device, torch.float32)

    def _deltas(self, change: Change, rows: range) -> Iterator[tuple[slice, Tensor]]:
        """What the factors add to these rows, a step of them at a time."""
        assert change.up and change.down
        if change.is_transposed:
            columns = read_part(self._own_path(change.down.file), change.down, None, rows)
            left, right = columns.to(self._device, torch.float32).T, self._factor(change.up).T
        else:
            left, right = self._factor(change.up, rows), self._factor(change.down)
        for step in _steps(change, len(rows)):
            yield step, (left[step] @ right).mul_(change.scaling)

    def _column_norm(self, change: Change) -> Tensor:
        """DoRA normalizes each output, which in a transposed weight runs through all the rows."""
        if change not in self._column_norms:
            every_row = range(change.shape[0])
            squares = torch.zeros(change.shape[1], dtype=torch.float64, device=self._device)
            for step, delta in self._deltas(change, every_row):
                squares += delta.add_(self._start(change, every_row[step])).square_().sum(0)
            self._column_norms[change] = squares.sqrt().float()
        return self._column_norms[change]


def _steps(change: Change, row_count: int) -> Iterator[slice]:
    height = max(1, STEP_WEIGHTS // prod(change.shape[1:]))
    return (slice(start, start + height) for start in range(0, row_count, height))


def _finite(name: str, merged: Tensor) -> Tensor:
    if merged.numel() and not torch.stack(merged.aminmax()).isfinite().all():
        raise InputError(
            f"{name} holds infinity or NaN once the adapter is merged.",
            "Use an adapter from before its training diverged, and an intact copy of the model.",
            code="adapter-values",
            module=name.rpartition(".")[0],
        )
    return merged
