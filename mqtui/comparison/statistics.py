"""Intervals for a mean over tokens. The tokens of a sequence are correlated, so sequences are resampled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_DRAWS, _DRAWS_AT_ONCE = 2000, 50
# Student's t at 97.5% by the number of sequences, where too few differ for resampling to mean anything.
_STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447}
_NORMAL, _POWER = 1.960, 0.842  # quantiles at 97.5% and 80%


class Estimate(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    """The 95% interval. One sequence gives none."""


class Difference(NamedTuple):
    estimate: Estimate
    is_clear: bool
    more_items: int | None
    """How many more would settle it four times out of five, were the true difference the one seen."""


def mean_error(sums: Sequence[float], counts: Sequence[int]) -> Estimate:
    """The mean from each sequence's summed error and count. The interval is skewed, as the errors are."""
    bootstrap = _Bootstrap(sums, counts)
    if bootstrap.size < 2:
        return Estimate(bootstrap.mean, None, None)
    below, above = bootstrap.margins(symmetric=False)
    return Estimate(bootstrap.mean, max(0.0, bootstrap.mean - below), bootstrap.mean + above)


def paired_difference(first: Sequence[float], second: Sequence[float], counts: Sequence[int]) -> Difference:
    """`first` less `second`, on the same sequences. Pairing takes out how hard each sequence is."""
    bootstrap = _Bootstrap(np.subtract(first, second).tolist(), counts)
    if bootstrap.size < 2:
        return Difference(Estimate(bootstrap.mean, None, None), False, None)
    margin, _ = bootstrap.margins(symmetric=True)
    estimate = Estimate(bootstrap.mean, bootstrap.mean - margin, bootstrap.mean + margin)
    is_clear = abs(bootstrap.mean) > margin
    if is_clear or not bootstrap.mean:
        return Difference(estimate, is_clear, None)
    growth = ((_NORMAL + _POWER) * bootstrap.error / bootstrap.mean) ** 2
    return Difference(estimate, False, _rounded_up(max(growth - 1, 1) * sum(counts)))


def ratio_error(above: Sequence[float], below: Sequence[float]) -> float:
    """The standard error of mean(above) / mean(below), for scores of the same questions."""
    return float(_ratio(np.asarray(above, float), np.asarray(below, float))[1])


class _Bootstrap:
    def __init__(self, sums: Sequence[float], counts: Sequence[int]) -> None:
        self._sums, self._counts = np.asarray(sums, float), np.asarray(counts, float)
        self.size = len(sums)
        self.mean, self.error = map(float, _ratio(self._sums, self._counts))

    def margins(self, symmetric: bool) -> tuple[float, float]:
        """How far the interval goes below and above the mean, by the studentized bootstrap.

        Plain percentiles cover too seldom on a few dozen skewed sequences.
        """
        if self.size in _STUDENT:
            margin = _STUDENT[self.size] * self.error
            if symmetric or not self.mean:
                return margin, margin
            return margin, self.mean * math.expm1(margin / self.mean)  # upwards, on the scale of logarithms
        pivots = self._pivots()
        if not len(pivots):
            return 0.0, 0.0
        if symmetric:
            return (max(float(np.quantile(abs(pivots), 0.95)), _NORMAL) * self.error,) * 2
        least, most = map(float, np.quantile(pivots, (0.025, 0.975)))
        return max(most, 0) * self.error, max(-least, 0) * self.error

    def _pivots(self) -> Floats:
        generator, pivots = np.random.default_rng(0), []
        for _ in range(_DRAWS // _DRAWS_AT_ONCE):
            drawn = generator.integers(self.size, size=(_DRAWS_AT_ONCE, self.size))
            means, errors = _ratio(self._sums[drawn], self._counts[drawn])
            varies = errors > 1e-6 * self.error
            pivots.append((means[varies] - self.mean) / errors[varies])
        return np.concatenate(pivots)


def _ratio(sums: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """The ratio of the totals along the last axis, and its standard error."""
    size, total = sums.shape[-1], counts.sum(-1)
    mean = sums.sum(-1) / total
    residuals = sums - np.expand_dims(mean, -1) * counts
    return mean, np.sqrt((residuals**2).sum(-1) * size / max(size - 1, 1)) / abs(total)


def _rounded_up(count: float) -> int:
    """To two digits, which is already more than is known."""
    step: int = 10 ** max(0, int(math.log10(count)) - 1)
    return math.ceil(count / step) * step
