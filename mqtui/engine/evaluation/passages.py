"""The places where a candidate strays furthest from the original."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase

from mqtui.comparison.figures import Scores
from mqtui.comparison.result import Passage, Piece, TaskType
from mqtui.engine.evaluation.corpus import Sample

_PASSAGES = 5
_TOKENS_BEFORE, _TOKENS_AFTER = 32, 12


def worst_passages(
    task_type: TaskType,
    tokenizer: PreTrainedTokenizerBase,
    config: dict[str, Any],
    samples: Sequence[Sample],
    scores: Sequence[Scores],
) -> list[Passage]:
    """The text around the worst token, for each of the sequences whose worst token is worst."""
    worst = sorted(zip(samples, scores, strict=True), key=lambda pair: -pair[1].errors.max())[:_PASSAGES]
    return [_passage(task_type, tokenizer, config, *pair) for pair in worst if pair[1].errors.max() > 0]


def _passage(
    task_type: TaskType,
    tokenizer: PreTrainedTokenizerBase,
    config: dict[str, Any],
    sample: Sample,
    scores: Scores,
) -> Passage:
    worst = int(scores.errors.argmax())
    error, choices = (
        float(scores.errors[worst]),
        [int(scores.original_choices[worst]), int(scores.choices[worst])],
    )
    row = sample.rows[choices[0] if task_type == "reranker" else 0]
    if sample.scored or len(scores.errors) > 1:
        positions = sample.scored or range(len(row))
        errors = dict(zip(positions, scores.errors.tolist(), strict=True))
        start = max(0, positions[worst] - _TOKENS_BEFORE)
        texts = _token_texts(tokenizer, row[start : positions[worst] + _TOKENS_AFTER + 1])
        pieces = [Piece(text=text, error=errors.get(at)) for at, text in enumerate(texts, start)]
    else:
        beginning = _decoded(tokenizer, row[: _TOKENS_BEFORE + _TOKENS_AFTER])
        pieces = [Piece(text=beginning, error=None)]
    if task_type == "generator":
        names = [_decoded(tokenizer, [choice]) for choice in choices]
    elif task_type == "classifier":
        names = [str((config.get("id2label") or {}).get(str(choice), choice)) for choice in choices]
    else:
        names = [f"document {choice + 1}" for choice in choices]
    original, own = (None, None) if task_type == "embedder" else names
    return Passage(
        kind=sample.kind,
        where=sample.where,
        error=error,
        pieces=pieces,
        original_choice=original,
        candidate_choice=own,
    )


def _token_texts(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> list[str]:
    """What each token adds to the text. Alone, it may lose its space or be half of a character."""
    whole = _decoded(tokenizer, tokens)
    ends = [0]
    for count in range(1, len(tokens) + 1):
        ends.append(max(ends[-1], len(_decoded(tokenizer, tokens[:count]).rstrip("\ufffd"))))
    return [whole[start:end] for start, end in pairwise(ends)]


def _decoded(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
