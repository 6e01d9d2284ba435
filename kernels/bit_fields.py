"""Rows of small unsigned fields as little-endian bit streams. A field may straddle two words."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

# Eight fields of any width fill whole bytes, and fit one int64.


def pack_fields(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Fields [N, K] in words of `dtype`, the first in the lowest bits; a row's last word ends in zeros."""
    rows, count = fields.shape
    octets = pad(fields.to(torch.uint8), (0, -count % 32)).unflatten(1, (-1, 8))
    stream = _regroup(octets, bits, 8)[:, :, :bits].flatten(1)
    words = math.ceil(count * bits / (8 * dtype.itemsize))
    return stream[:, : words * dtype.itemsize].contiguous().flatten().view(dtype).view(rows, words)


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, as uint8."""
    stream = words.flatten().contiguous().view(torch.uint8).view(len(words), words.shape[1] * words.itemsize)
    octets = pad(pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits)), (0, 8 - bits))
    return _regroup(octets, 8, bits).flatten(1)[:, :count]


def _regroup(octets: Tensor, from_bits: int, to_bits: int) -> Tensor:
    """Join each eight fields [..., 8] into one number, and cut that into eight of another width."""
    if from_bits == to_bits:
        return octets
    places = torch.arange(8, device=octets.device)
    joined = (octets.long() << places * from_bits).sum(-1, keepdim=True)
    return ((joined >> places * to_bits) & ((1 << to_bits) - 1)).to(torch.uint8)
