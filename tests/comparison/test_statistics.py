"""Seeded simulations, on sequences that differ in length and in how hard they are."""

import numpy as np
import pytest

from mqtui.comparison.statistics import mean_error, paired_difference

TRIALS = 400


def sequences(generator, count, spread=0.5):
    """Each one's length and mean error. The mean over all tokens is 1."""
    return generator.integers(60, 200, count), generator.lognormal(-(spread**2) / 2, spread, count)


def summed(generator, counts, levels):
    """Single tokens' errors are heavy-tailed, as KLs are."""
    return [
        level * generator.lognormal(-1.125, 1.5, count).sum()
        for count, level in zip(counts, levels, strict=True)
    ]


@pytest.mark.parametrize("count", [5, 8, 16, 36])
def test_the_interval_covers_the_truth_as_often_as_it_says(count):
    generator, covered = np.random.default_rng(count), 0
    for _ in range(TRIALS):
        counts, levels = sequences(generator, count)
        _, low, high = mean_error(summed(generator, counts, levels), counts)
        covered += low <= 1 <= high
    print(f"{count} sequences: covered in {covered / TRIALS:.1%}")
    assert 0.90 <= covered / TRIALS <= 0.98


@pytest.mark.parametrize("count", [5, 8, 16, 36])
def test_equal_candidates_are_seldom_called_different(count):
    generator, called = np.random.default_rng(count), 0
    for _ in range(TRIALS):
        counts, levels = sequences(generator, count)
        one, other = (summed(generator, counts, levels) for _ in range(2))
        called += paired_difference(one, other, counts).is_clear
    print(f"{count} sequences: called different in {called / TRIALS:.1%}")
    assert 0.01 <= called / TRIALS <= 0.08


def test_pairing_finds_a_difference_that_the_two_intervals_hide():
    generator = np.random.default_rng(0)
    counts, levels = sequences(generator, 36, spread=1)
    better, worse = summed(generator, counts, levels), summed(generator, counts, 1.3 * levels)
    assert mean_error(better, counts).high > mean_error(worse, counts).low
    assert paired_difference(worse, better, counts).is_clear


def test_the_tokens_asked_for_mostly_settle_a_difference_like_the_one_seen():
    generator = np.random.default_rng(1)
    counts, levels = sequences(generator, 40)
    one, other = (np.array(summed(generator, counts, levels)) for _ in range(2))
    one += (other.sum() * 1.08 - one.sum()) * counts / counts.sum()
    first = paired_difference(one, other, counts)
    assert not first.is_clear
    wanted = 40 + round(first.more_items / counts.mean())
    draws = generator.integers(40, size=(60, wanted))
    settled = np.mean(
        [paired_difference(one[drawn], other[drawn], counts[drawn]).is_clear for drawn in draws]
    )
    assert 0.65 < settled < 0.95


def test_one_sequence_has_no_interval_and_no_error_has_no_width():
    assert mean_error([3.0], [6]) == (0.5, None, None)
    assert not paired_difference([3.0], [1.0], [6]).is_clear
    assert mean_error([0.0] * 20, [9] * 20) == (0, 0, 0)
