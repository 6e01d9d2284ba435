"""A comparison's tables and sentences, as the command line, the app and the reports all give them."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from mqtui.comparison.result import Candidate, Comparison, PairVerdict, Passage, RankedFigures, Repair
from mqtui.text import counted, size_text
from mqtui.verification.figures import Figures

_HOPELESS_TOKENS = 10_000_000
_HEAT_STEPS = (0.15, 0.4, 1.0)  # of the passage's worst error


class Table(NamedTuple):
    headings: list[str]
    """One that starts with `>` is aligned right."""
    rows: list[list[str]]


def error_text(value: float) -> str:
    """Three digits, with no exponent down to a millionth."""
    if abs(value) < 1e-9:
        return "0"
    text = f"{value:#.3g}".rstrip(".")
    return f"{value:.7f}" if "e-" in text and abs(value) >= 1e-6 else text


def interval_text(low: float | None, high: float | None) -> str:
    return "–" if low is None or high is None else f"{error_text(low)} to {error_text(high)}"


def basis(comparison: Comparison) -> str:
    return (
        f"Against {comparison.original.name}, on {counted(comparison.tokens, 'token')} in "
        f"{counted(comparison.sequences, 'sequence')} of {', '.join(comparison.data)}."
    )


def overview(comparison: Comparison) -> Table:
    """The original, then the candidates from the closest."""
    original = comparison.original
    headings = ["Candidate", ">Size", ">Quality", *_figure_headings(comparison)]
    first = [f"{original.name} (original)", size_text(original.size_bytes), *[""] * (len(headings) - 2)]
    if original.perplexity:
        first[-1] = _perplexity_text(original.perplexity)
    rows = [
        [candidate.name, size_text(candidate.size_bytes), candidate.quality or "", *_figure_cells(candidate)]
        for candidate in comparison.ranked
    ]
    return Table(headings, [first, *rows])


def recipes(comparison: Comparison) -> Table:
    """How each candidate was made."""
    rows = [[own.name, own.preset or "", own.schemes_text, own.bits_text] for own in comparison.ranked]
    return Table(["Candidate", "Preset", "Schemes and methods", ">Quantized bits"], rows)


def assessments(comparison: Comparison) -> list[str]:
    """Why the best candidate is in its band, and the next step for each poor one."""
    best = comparison.ranked[0]
    return [
        f"{own.name}. {own.assessment} {own.next_step or ''}".strip()
        for own in comparison.ranked
        if own is best or own.is_poor
    ]


def by_kind(comparison: Comparison) -> Table | None:
    kinds = comparison.candidates[0].kinds
    if len(kinds) < 2:
        return None
    rows = [
        [
            f"{kind} ({figures.items:,})" if place == 0 else "",
            candidate.name,
            *_figure_cells(candidate.kinds[kind]),
        ]
        for kind, figures in kinds.items()
        for place, candidate in enumerate(comparison.ranked)
    ]
    return Table([f"Text ({comparison.measure.item})", "Candidate", *_figure_headings(comparison)], rows)


def task_scores(comparison: Comparison) -> Table | None:
    scored = [(score, candidate) for candidate in comparison.ranked for score in candidate.tasks]
    rows = [
        [
            score.task,
            score.metric,
            candidate.name,
            _give_or_take(score.original, score.original_stderr, ".4g"),
            _give_or_take(score.score, score.stderr, ".4g"),
            _give_or_take(score.recovery, score.recovery_stderr, ".1%"),
        ]
        for score, candidate in sorted(scored, key=lambda pair: (pair[0].task, pair[0].metric))
    ]
    return Table(["Task", "Metric", "Candidate", ">Original", ">Score", ">Recovery"], rows) if rows else None


def verdicts(comparison: Comparison) -> list[str]:
    """A sentence for neighbours in the ranking, and for any other two that cannot be told apart."""
    places = {candidate.name: place for place, candidate in enumerate(comparison.ranked)}
    return [
        _verdict(comparison, pair)
        for pair in comparison.pairs
        if abs(places[pair.first] - places[pair.second]) == 1 or pair.verdict == "cannot tell"
    ]


def passage_caption(comparison: Comparison, passage: Passage) -> str:
    caption = f"{passage.where}: {comparison.measure.error} {error_text(passage.error)}"
    if passage.original_choice == passage.candidate_choice:
        return caption
    return f"{caption}; chooses {passage.candidate_choice!r} over the original's {passage.original_choice!r}"


def heat(passage: Passage, error: float | None) -> int:
    """How strongly to mark a piece, from 0 to 3."""
    return sum(error >= step * passage.error for step in _HEAT_STEPS) if error else 0


def repair_text(repair: Repair) -> str:
    layers = repair.group.get("layers")
    one = len(repair.layers) == 1
    subject = f"Layer{'' if one else 's'} {layers}" if layers else f"The {repair.layers[0]}"
    format = repair.group.get("scheme") or repair.group["format"]
    becoming = "unquantized" if format == "keep" else f"in {format}"
    return (
        f"{subject} make{'s' if one else ''} {repair.share:.0%} of the error. "
        f"Having {'it' if one else 'them'} {becoming} adds about {size_text(max(repair.added_bytes, 0))}."
    )


def repair_toml(repair: Repair) -> str:
    return "\n".join(["[[group]]", *(f"{key} = {json.dumps(value)}" for key, value in repair.group.items())])


def answers(comparison: Comparison, candidates: Sequence[Candidate]) -> dict[str, list[tuple[str, str]]]:
    """For each prompt, the name and the answer of each model that gave one."""
    models = [(f"{comparison.original.name} (original)", comparison.original.answers)]
    models += [(candidate.name, candidate.answers) for candidate in candidates]
    found = {
        prompt: [(name, given[index].strip()) for name, given in models if given]
        for index, prompt in enumerate(comparison.prompts)
    }
    return {prompt: given for prompt, given in found.items() if given}


def smoke_phrases(figures: Figures) -> list[str]:
    """What a smoke test measured against the original, with the most important figure first."""
    phrases = []
    if figures.kl is not None:
        interval = f" (95% interval {interval_text(figures.kl_low, figures.kl_high)})"
        phrases.append(f"KL {error_text(figures.kl)}{'' if figures.kl_low is None else interval}")
    agreements = {
        "mean cosine {:.5f}": figures.cosine,
        "rank agreement {:.1%}": figures.rank_agreement,
        "label agreement {:.1%}": figures.label_agreement,
        "top-1 agreement {:.1%}": figures.top1_agreement,
    }
    return phrases + [form.format(value) for form, value in agreements.items() if value is not None][:1]


def _verdict(comparison: Comparison, pair: PairVerdict) -> str:
    if pair.verdict == "same":
        return f"{pair.first} and {pair.second} give the same results."
    if pair.verdict == "better":
        return (
            f"{pair.first} is better than {pair.second}: {comparison.measure.error} lower by "
            f"{error_text(pair.difference)} ({interval_text(pair.low, pair.high)})."
        )
    if pair.low is None:
        outlook = "that takes more than one sequence"
    elif pair.more_tokens is None or pair.more_tokens > _HOPELESS_TOKENS:
        outlook = "they are too close for any practical amount of text"
    else:
        outlook = f"about {pair.more_tokens:,} more tokens would"
    return f"Cannot tell {pair.first} from {pair.second}; {outlook}."


def _figure_headings(comparison: Comparison) -> list[str]:
    measure, predicts = comparison.measure, comparison.purpose == "generator"
    titles = measure.error, "95% interval", "p99", measure.agreement, "Perplexity" if predicts else None
    return [f">{title}" for title in titles if title]


def _figure_cells(figures: RankedFigures) -> list[str]:
    cells = [
        error_text(figures.error),
        interval_text(figures.error_low, figures.error_high),
        error_text(figures.error_p99),
    ]
    cells += [] if figures.top1 is None else [f"{figures.top1:.1%}"]
    return cells + ([] if figures.perplexity is None else [_perplexity_text(figures.perplexity)])


def _perplexity_text(perplexity: float) -> str:
    return f"{perplexity:.2f}" if perplexity < 1e5 else f"{perplexity:.2e}"


def _give_or_take(value: float | None, error: float | None, style: str) -> str:
    if value is None:
        return "–"
    return f"{value:{style}}" + ("" if error is None else f" ± {error:{style.replace('.4g', '.2g')}}")
