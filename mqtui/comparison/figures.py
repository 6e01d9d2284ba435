"""From the errors of single tokens or outputs to a candidate's figures, and to verdicts on pairs."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mqtui.comparison.result import PairVerdict, RankedFigures, TaskType
from mqtui.comparison.statistics import Estimate, mean_error, paired_difference

_LARGEST_LOSS = 700  # its exponential is still a float


class Scores(NamedTuple):
    """The scores of one sequence, with an entry for each token or output that is scored."""

    errors: NDArray[Any]
    choices: NDArray[Any]
    original_choices: NDArray[Any]
    """The token, label or document that each model puts first."""
    losses: NDArray[Any]
    original_losses: NDArray[Any]
    """The negative log-likelihood of the true next token. Zeros for a model that generates nothing."""

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def split(self, counts: Sequence[int]) -> list["Scores"]:
        ends = np.cumsum(counts)[:-1]
        return list(map(Scores._make, zip(*(np.split(part, ends) for part in self), strict=True)))


def figures_of(task_type: TaskType, scores: Sequence[Scores]) -> RankedFigures:
    whole = Scores.joined(scores)
    mean, low, high = mean_error(_sums(scores), _counts(scores))
    p99 = float(np.quantile(whole.errors, 0.99))
    agreement = float((whole.choices == whole.original_choices).mean())
    divergence = {"kl": mean, "kl_low": low, "kl_high": high, "kl_p99": p99, "top1_agreement": agreement}
    own: dict[TaskType, Mapping[str, float | None]] = {
        "generator": divergence
        | {
            "perplexity": _perplexity(whole.losses),
            "original_perplexity": _perplexity(whole.original_losses),
        },
        "classifier": divergence | {"label_agreement": agreement},
        "embedder": {"cosine": 1 - mean},
        "reranker": {"rank_agreement": 1 - mean, "top1_agreement": agreement},
    }
    common = {"error": mean, "error_low": low, "error_high": high, "error_p99": p99}
    return RankedFigures.model_validate(
        {"items": len(whole.errors), "sequences": len(scores), **common, **own[task_type]}
    )


def pairs_of(scores: Mapping[str, Sequence[Scores]], tokens: int) -> list[PairVerdict]:
    """Every two candidates, the best ones first. `tokens` is how many the text has."""
    sums = {name: _sums(own) for name, own in scores.items()}
    counts, pairs = _counts(next(iter(scores.values()))), []
    for first, second in combinations(sorted(sums, key=lambda name: sum(sums[name])), 2):
        estimate, is_clear, more = paired_difference(sums[second], sums[first], counts)
        is_same = sums[first] == sums[second]
        mean, low, high = Estimate(0.0, 0.0, 0.0) if is_same else estimate
        pairs.append(
            PairVerdict(
                first=first,
                second=second,
                verdict="same" if is_same else "better" if is_clear else "cannot tell",
                difference=mean,
                low=low,
                high=high,
                more_tokens=more and round(more * tokens / sum(counts)),
            )
        )
    return pairs


def _sums(scores: Sequence[Scores]) -> list[float]:
    return [float(sequence.errors.sum(dtype=float)) for sequence in scores]


def _counts(scores: Sequence[Scores]) -> list[int]:
    return [len(sequence.errors) for sequence in scores]


def _perplexity(losses: NDArray[Any]) -> float:
    return math.exp(min(float(losses.mean(dtype=float)), _LARGEST_LOSS))
