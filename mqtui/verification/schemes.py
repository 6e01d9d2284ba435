"""How a checkpoint's quantized weights are stored and were rounded, in brief."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.verification.figures import QuantizedWeights, UsedScheme
from mqtui.verification.manifest import Manifest, manifest_of

_Part = tuple[str, str | None, int, int]
"""A scheme and its method, with a number of weights and their bytes."""


def weights_in(manifest: Manifest) -> QuantizedWeights:
    def parts() -> Iterator[_Part]:
        for module in manifest.modules:
            if module.scheme:
                method = "+".join(filter(None, (module.transform, module.rounding or module.method)))
                yield module.scheme, method or None, prod(module.shape), module.size_bytes

    return _summary(parts())


def weights_of(checkpoint: Checkpoint) -> QuantizedWeights:
    """Only a manifest tells the methods."""
    if manifest := manifest_of(checkpoint):
        return weights_in(manifest)
    quantized = (module for module in checkpoint.modules.values() if module.scheme)
    return _summary((module.label, None, module.weight_count, module.size_bytes) for module in quantized)


def _summary(parts: Iterable[_Part]) -> QuantizedWeights:
    counts, total_bytes = Counter[tuple[str, str | None]](), 0
    for scheme, method, count, size_bytes in parts:
        counts[scheme, method] += count
        total_bytes += size_bytes
    return QuantizedWeights(
        schemes=tuple(
            UsedScheme(scheme=scheme, method=method) for (scheme, method), _ in counts.most_common()
        ),
        quantized_bits_per_weight=round(8 * total_bytes / counts.total(), 3) if counts.total() else None,
    )
