"""ggml's blocks, from the codes and scales that the kernels give, and back.

The kernels keep a row's codes as one little-endian bit stream, and its scales apart, in a record for each
block: the FP16 scale alone or, for a super-block, two FP16 scales and then the int8 multipliers of its
groups' scales and offsets.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mqtui.containers.container import EncodedRows
from mqtui.formats.schemes import Scheme

Bytes = NDArray[np.uint8]


class _Plane(NamedTuple):
    """Some bits of each of a block's values. Values that lie `run` apart share a byte, from its low end."""

    source: str  # codes, multipliers or super_scales; the last is counted in bytes
    n_values: int
    bits: int = 8
    run: int = 1
    lowest_bit: int = 0

    @property
    def size_bytes(self) -> int:
        return self.n_values * self.bits // 8


class _Layout(NamedTuple):
    planes: tuple[_Plane, ...]
    n_groups: int = 0
    """In a super-block."""
    multiplier_offset: int = 0
    """Added to the scales' multipliers before they are stored."""
    six_bit_pairs: bool = False
    """The multipliers are in the 12 bytes of `_join_six_bit_pairs`."""


def _codes(bits: int, run: int, lowest_bit: int = 0, count: int = 256) -> _Plane:
    return _Plane("codes", count, bits, run, lowest_bit)


def _multipliers(count: int, bits: int = 8, run: int = 1, lowest_bit: int = 0) -> _Plane:
    return _Plane("multipliers", count, bits, run, lowest_bit)


_SCALE, _BOTH_SCALES = _Plane("super_scales", 2), _Plane("super_scales", 4)
_NIBBLES = _codes(4, 16, count=32)
_LAYOUTS = {
    "Q8_0": _Layout((_SCALE, _codes(8, 1, count=32))),
    "Q5_0": _Layout((_SCALE, _codes(1, 1, 4, count=32), _NIBBLES)),
    "Q4_0": _Layout((_SCALE, _NIBBLES)),
    "IQ4_NL": _Layout((_SCALE, _NIBBLES)),
    "Q6_K": _Layout((_codes(4, 64), _codes(2, 32, 4), _multipliers(16), _SCALE), 16),
    "Q5_K": _Layout((_BOTH_SCALES, _multipliers(12), _codes(1, 32, 4), _codes(4, 32)), 8, 0, True),
    "Q4_K": _Layout((_BOTH_SCALES, _multipliers(12), _codes(4, 32)), 8, 0, True),
    "IQ4_XS": _Layout((_SCALE, _multipliers(8, 2, 1, 4), _multipliers(8, 4), _codes(4, 16)), 8, 32),
    "Q3_K": _Layout(
        (_codes(1, 32, 2), _codes(2, 32), _multipliers(16, 4, 8), _multipliers(16, 2, 4, 4), _SCALE), 16, 32
    ),
    "Q2_K": _Layout((_multipliers(32, 4, 16), _codes(2, 32), _BOTH_SCALES), 16),
}


def pack(rows: EncodedRows) -> Bytes:
    """Each row's blocks, [B, rows, bytes]. No block spans two rows."""
    layout, (count, height, _) = _LAYOUTS[rows.scheme.format], rows.codes.shape
    codes = _to_bytes(rows.codes, rows.scheme.bits).reshape(-1, rows.scheme.group_width)
    records = rows.scales.reshape(len(codes), -1)
    multipliers = records[:, 4:] + layout.multiplier_offset
    if layout.six_bit_pairs:
        multipliers = _join_six_bit_pairs(multipliers)
    sources = {"codes": codes, "multipliers": multipliers, "super_scales": records}
    planes = [_gather(sources[plane.source][:, : plane.n_values], plane) for plane in layout.planes]
    return np.concatenate(planes, axis=1).reshape(count, height, -1)


def unpack(scheme: Scheme, blocks: Bytes) -> tuple[Bytes, Bytes]:
    """The inverse of `pack`, for [rows, bytes]: the bytes of the kernels' codes, and of their scales."""
    layout, height = _LAYOUTS[scheme.format], len(blocks)
    blocks = blocks.reshape(-1, sum(plane.size_bytes for plane in layout.planes))
    codes = np.zeros((len(blocks), scheme.group_width), np.uint8)
    records = np.zeros((len(blocks), 4 + 2 * layout.n_groups if layout.n_groups else 2), np.uint8)
    sources, start = {"codes": codes, "multipliers": records[:, 4:], "super_scales": records}, 0
    for plane in layout.planes:
        sources[plane.source][:, : plane.n_values] |= _scatter(
            blocks[:, start : start + plane.size_bytes], plane
        )
        start += plane.size_bytes
    if layout.six_bit_pairs:
        records[:, 4:] = _split_six_bit_pairs(records[:, 4:16])
    records[:, 4 : 4 + layout.n_groups] -= layout.multiplier_offset
    return _to_stream(codes, scheme.bits).reshape(height, -1), records.reshape(height, -1)


def _gather(values: Bytes, plane: _Plane) -> Bytes:
    runs = _runs(values, plane.run).reshape(len(values), -1, 8 // plane.bits, _words(plane.run))
    mask = _in_every_byte((1 << plane.bits) - 1, runs.itemsize)
    shared = runs[:, :, 0] >> plane.lowest_bit & mask
    for index in range(1, runs.shape[2]):
        shared |= (runs[:, :, index] >> plane.lowest_bit & mask) << index * plane.bits
    result: Bytes = shared.reshape(len(values), -1).view(np.uint8)
    return result


def _scatter(data: Bytes, plane: _Plane) -> Bytes:
    shared = _runs(data, plane.run).reshape(len(data), -1, _words(plane.run))
    mask = _in_every_byte((1 << plane.bits) - 1, shared.itemsize)
    runs = [(shared >> shift & mask) << plane.lowest_bit for shift in range(0, 8, plane.bits)]
    return np.stack(runs, axis=2).reshape(len(data), -1).view(np.uint8)


def _runs(data: Bytes, run: int) -> NDArray[np.unsignedinteger]:
    """Long runs are moved eight bytes at a time."""
    return np.ascontiguousarray(data).view(f"<u{min(run, 8)}")


def _words(run: int) -> int:
    return max(run // 8, 1)


def _in_every_byte(byte: int, n_bytes: int) -> int:
    return int.from_bytes(bytes([byte] * n_bytes))


def _halvings(bits: int) -> list[tuple[int, int, int]]:
    """The three steps that spread eight fields over the bytes of a uint64, by fours, by twos and singly.

    Each has the mask of the fields that stay, and the shifts from and to which the others move.
    """
    return [
        (sum(((1 << n * bits) - 1) << start for start in range(0, 64, 16 * n)), n * bits, 8 * n)
        for n in (4, 2, 1)
    ]


def _to_bytes(stream: Bytes, bits: int) -> Bytes:
    """A bit stream's fields, one to a byte."""
    if bits == 8:
        return stream
    # Each eight fields fill `bits` bytes. They are read as overlapping words, whose excess the masks drop.
    padded = np.concatenate([stream.ravel(), np.zeros(8, np.uint8)])
    words: NDArray[np.uint64] = np.ndarray(stream.size // bits, "<u8", padded, strides=bits).copy()
    for mask, joined, apart in _halvings(bits):
        upper = words >> joined
        upper &= mask
        upper <<= apart
        words &= mask
        words |= upper
    return words.view(np.uint8)


def _to_stream(fields: Bytes, bits: int) -> Bytes:
    words = fields.reshape(-1, 8).view("<u8")
    for mask, joined, apart in reversed(_halvings(bits)):
        words = words & mask | (words >> apart & mask) << joined
    return np.ascontiguousarray(words.view(np.uint8)[:, :bits])


def _join_six_bit_pairs(multipliers: Bytes) -> Bytes:
    """The first four scales and offsets have a byte each. The last four lend them their two high bits."""
    scales, late_scales, offsets, late_offsets = np.hsplit(multipliers, 4)
    shared = late_scales & 15 | late_offsets << 4
    return np.hstack([scales | late_scales >> 4 << 6, offsets | late_offsets >> 4 << 6, shared])


def _split_six_bit_pairs(data: Bytes) -> Bytes:
    scales, offsets, shared = np.hsplit(data, 3)
    return np.hstack(
        [scales & 63, shared & 15 | scales >> 6 << 4, offsets & 63, shared >> 4 | offsets >> 6 << 4]
    )
