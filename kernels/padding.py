"""Give the compiled kernels whole groups of a convenient width, so that their loops need no edge cases.

Zeros fill the gaps: they change no group's range and round without error. Nearly every real matrix already
fits, and then nothing is copied.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.bit_fields import pack_fields, unpack_fields
from mqtui_kernels.codec import Codec

_ALIGNMENT = 16


class Padding:
    """Moves tensors between a matrix [rows, columns] under `stored` and the padded one under `codec`."""

    def __init__(self, stored: Codec, rows: int, columns: int) -> None:
        self._stored, self._rows, self._columns = stored, rows, columns
        self.scale_shape = stored.scale_shape(rows, columns)
        blocks, self._groups = stored.groups_shape(rows, columns)
        self._group_size = min(stored.group_size, max(columns, 1))
        width = self._group_size + -self._group_size % _ALIGNMENT
        self.codec = stored if width == stored.group_size else replace(stored, group_size=width)
        self.shape = blocks * stored.block_rows, self._groups * width
        self._fits = self.shape == (rows, columns)
        self._row_bytes = self.shape[1] * stored.code_bits // 8
        self._codes_fit = self._fits and self._row_bytes % stored.codes_dtype.itemsize == 0

    def pad_weight(self, weight: Tensor) -> Tensor:
        return weight.contiguous() if self._fits else self._pad_rows(self._spread(weight))

    def pad_importance(self, importance: Tensor) -> Tensor:
        return importance.contiguous() if self._fits else self._spread(importance[None])[0].contiguous()

    def crop_weight(self, weight: Tensor) -> Tensor:
        return weight if self._fits else self._gather(weight).contiguous()

    def pad_codes(self, codes: Tensor) -> Tensor:
        """Stored codes as the bytes that a kernel reads."""
        if self._codes_fit:
            return codes.contiguous().view(torch.uint8)
        fields = self._spread(unpack_fields(codes, self.codec.code_bits, self._columns))
        return self._pad_rows(pack_fields(fields, self.codec.code_bits, torch.uint8))

    def empty_codes(self, device: torch.device) -> Tensor:
        """The bytes that a kernel writes."""
        return torch.empty(self.shape[0], self._row_bytes, dtype=torch.uint8, device=device)

    def crop_codes(self, data: Tensor) -> Tensor:
        if self._codes_fit:
            return data.view(self.codec.codes_dtype)
        fields = self._gather(unpack_fields(data, self.codec.code_bits, self.shape[1]))
        return pack_fields(fields, self.codec.code_bits, self.codec.codes_dtype)

    def _spread(self, matrix: Tensor) -> Tensor:
        matrix = pad(matrix, (0, -self._columns % self._group_size))
        groups = matrix.unflatten(1, (self._groups, self._group_size))
        return pad(groups, (0, self.codec.group_size - self._group_size)).flatten(1)

    def _gather(self, matrix: Tensor) -> Tensor:
        groups = matrix[: self._rows].unflatten(1, (self._groups, self.codec.group_size))
        return torch.flatten(groups[:, :, : self._group_size], 1)[:, : self._columns]

    def _pad_rows(self, matrix: Tensor) -> Tensor:
        return pad(matrix, (0, 0, 0, self.shape[0] - self._rows)).contiguous()
