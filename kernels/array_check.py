"""The spot check without torch: a corner of a stored matrix, held against the reference in NumPy."""

import math
from typing import NamedTuple

import numpy as np

from mqtui_kernels import array_reference as reference
from mqtui_kernels.array_reference import Bytes, Scales
from mqtui_kernels.codec import Codec, ScaleType
from mqtui_kernels.search import Search

_ROWS, _COLUMNS = 8, 512
# A search may settle a near tie otherwise than the reference. Measured differences are below a thousandth.
SEARCH_TOLERANCE = 1.02
SUM_TOLERANCE = 1e-3


class StoredMatrix(NamedTuple):
    """A matrix of whole groups, and what a kernel made of it. Each array holds the bytes of its rows."""

    weight: Bytes
    codes: Bytes
    scale: Bytes
    zero_point: Bytes
    """Signed and not packed. It is empty for a symmetric codec."""
    global_scale: float
    squared_error: float
    squared_norm: float


def corner_shape(codec: Codec) -> tuple[int, int]:
    """Whole groups, whose codes fill whole words."""
    unit = math.lcm(codec.group_size, 32)
    return max(_ROWS, codec.block_rows), math.ceil(_COLUMNS / unit) * unit


def sample_bytes(codec: Codec, float_type: ScaleType) -> Bytes:
    """A matrix no larger than the check: heavy-tailed, with rows that differ in size, as real ones do."""
    noise = np.random.default_rng(0).standard_normal((3, *corner_shape(codec)), np.float32)
    return reference.narrow(0.02 * noise[0] * np.exp(0.3 * noise[1] + 0.5 * noise[2, :, :1]), float_type)


@np.errstate(all="ignore")  # a wrong kernel's scales may be anything
def stored_fault(stored: StoredMatrix, codec: Codec, float_type: ScaleType, search: Search) -> str | None:
    """What is wrong with the matrix's first rows and columns."""
    rows, columns = corner_shape(codec)
    top = reference.widen(stored.weight[:rows], float_type)
    corner, global_scale = top[:, :columns], stored.global_scale
    x = reference.grouped(corner, codec)
    blocks, _, groups, _ = x.shape
    scale = reference.widen(stored.scale[:blocks], codec.scale_type)[:, :groups]
    zero = np.zeros_like(scale) if codec.symmetric else stored.zero_point.view(np.int8)[:blocks, :groups]
    found = Scales(scale[:, None, :, None], zero.astype(np.float32)[:, None, :, None])
    expected = reference.choose_scales(x, codec, search, global_scale)

    def error(scales: Scales) -> float:
        values = reference.values_under(scales, x, codec, global_scale) - scales.zero
        return float(np.square(x.astype(float) - values * (scales.scale / global_scale)).sum())

    codes = reference.pack(reference.values_under(found, x, codec, global_scale).reshape(corner.shape), codec)
    if not np.array_equal(stored.codes[:rows, : codes.shape[1]], codes):
        return "wrong codes"
    if not search.moves:
        if not np.array_equal(found, expected):
            return "wrong scales"
    elif not error(found) <= SEARCH_TOLERANCE * error(expected):
        return "worse scales"
    if corner.shape == (len(stored.weight), top.shape[1]):
        sums = (stored.squared_error, error(found)), (stored.squared_norm, np.square(x, dtype=float).sum())
        if not all(math.isclose(*pair, rel_tol=SUM_TOLERANCE) for pair in sums):
            return "a wrong measure of the error"
    return None
