"""The reference for element types: their nearest values, and their stored codes."""

import torch
from torch import Tensor

from mqtui_kernels.bit_fields import pack_fields, unpack_fields
from mqtui_kernels.codec import GRIDS, Codec, Element

_EXPONENT_BITS = 0x7F800000
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def round_to_grid(x: Tensor, element: Element) -> Tensor:
    """The nearest value of the element type, in fp32: clamped, with ties to the even code."""
    grid = GRIDS[element]
    x = x.float().clamp(grid.lowest, grid.highest)
    if grid.is_table:
        return x.new_tensor(grid.levels)[_level_indices(x, element)]
    if grid.is_integer:
        return x.round()
    spacing = floor_power_of_two(x).clamp(min=2.0**grid.min_exponent) * 2.0**-grid.mantissa_bits
    return (x / spacing).round() * spacing


def pack(values: Tensor, codec: Codec) -> Tensor:
    """Grid values [N, K] as stored codes."""
    if codec.element == "e2m1":
        magnitudes = values.new_tensor(_E2M1_MAGNITUDES)
        codes = torch.bucketize(values.abs().contiguous(), magnitudes) + 8 * values.signbit()
        return pack_fields(codes, 4, torch.uint8)
    if codec.codes_dtype == torch.int32:
        fields = _level_indices(values, codec.element) if codec.grid.is_table else values + codec.code_offset
        return pack_fields(fields, codec.code_bits, torch.int32)
    return values.to(codec.codes_dtype).contiguous()


def unpack(codes: Tensor, codec: Codec, columns: int) -> Tensor:
    """Stored codes as fp32 grid values [N, columns]."""
    if codec.element == "e2m1":
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[unpack_fields(codes, 4, columns).int()]
    if codec.codes_dtype != torch.int32:
        return codes.float()
    fields = unpack_fields(codes, codec.code_bits, columns)
    if codec.grid.is_table:
        return torch.tensor(codec.grid.levels, device=codes.device)[fields.int()]
    return fields.float() - codec.code_offset


def floor_power_of_two(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _level_indices(x: Tensor, element: Element) -> Tensor:
    return torch.bucketize(x.contiguous(), x.new_tensor(GRIDS[element].midpoints))
