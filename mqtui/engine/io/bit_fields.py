"""Integers of 1 to 8 bits in int32 words. A row is one little-endian stream, so fields may span words."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui.formats.tensors import ceil_div


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned fields of each row, as int16."""
    octets = pad(words.reshape(-1).view(torch.uint8).view(len(words), -1), (0, 1)).short()
    pairs = octets[:, :-1] | octets[:, 1:] << 8
    position = torch.arange(count) * bits
    return pairs[:, position >> 3] >> (position & 7).short() & (1 << bits) - 1


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_fields`. A row's last word ends in zeros."""
    rows, count = fields.shape
    eights = pad(fields, (0, -count % 32)).reshape(rows, -1, 8)
    runs = torch.zeros(
        eights.shape[:2], dtype=torch.int64, device=fields.device
    )  # eight fields fill `bits` whole bytes
    for place in range(8):
        runs |= eights[..., place].long() << place * bits
    octets = runs.view(torch.uint8).view(rows, -1, 8)[..., :bits].reshape(-1).contiguous()
    return octets.view(torch.int32).view(rows, -1)[:, : ceil_div(count * bits, 32)].contiguous()
