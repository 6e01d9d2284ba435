"""Many small pieces of a file as few large reads or writes."""

import numpy as np
from numpy.typing import NDArray

from mqtui.engine.io.files import Span

Integers = NDArray[np.int64]


def joined(offsets: Integers, sizes: Integers) -> list[Span]:
    """The pieces in their order, with each joined to the one before if it follows that in the file."""
    starts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + sizes)[:-1]))
    return list(map(Span, offsets[starts].tolist(), np.add.reduceat(sizes, starts).tolist()))


def laid_out(offsets: Integers, sizes: Integers) -> tuple[Integers, list[Span]]:
    """Each piece's place in a buffer that holds them in the file's order, and the spans of that buffer."""
    order = np.argsort(offsets, axis=None)
    ordered_sizes, places = sizes.flatten()[order], np.empty_like(order)
    places[order] = ordered_sizes.cumsum() - ordered_sizes
    order, ordered_sizes = order[ordered_sizes > 0], ordered_sizes[ordered_sizes > 0]
    return places.reshape(offsets.shape), joined(offsets.flatten()[order], ordered_sizes)
