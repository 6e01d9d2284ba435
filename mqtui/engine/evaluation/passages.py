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

    def named(choice: int) -> str | None:
        if task_type == "generator":
            return _decoded(tokenizer, [choice])
        if task_type == "classifier":
            return str((config.get("id2label") or {}).get(str(choice), choice))
        return f"document {choice + 1}" if task_type == "reranker" else None

    def passage(sample: Sample, own: Scores) -> Passage:
        worst = int(own.errors.argmax())
        original_choice = int(own.original_choices[worst])
        row = sample.rows[original_choice if task_type == "reranker" else 0]
        return Passage(
            kind=sample.kind,
            where=sample.where,
            error=float(own.errors[worst]),
            pieces=_pieces(tokenizer, row, sample, own),
            original_choice=named(original_choice),
            candidate_choice=named(int(own.choices[worst])),
        )

    ranked = sorted(zip(samples, scores, strict=True), key=lambda pair: -pair[1].errors.max())
    return [passage(sample, own) for sample, own in ranked[:_PASSAGES] if own.errors.max() > 0]


def _pieces(tokenizer: PreTrainedTokenizerBase, row: list[int], sample: Sample, own: Scores) -> list[Piece]:
    """The tokens around the worst one, or the text's beginning if the model has one output for all of it."""
    if not sample.scored and len(own.errors) == 1:
        return [Piece(text=_decoded(tokenizer, row[: _TOKENS_BEFORE + _TOKENS_AFTER]), error=None)]
    positions = sample.scored or range(len(row))
    errors = dict(zip(positions, own.errors.tolist(), strict=True))
    worst = positions[int(own.errors.argmax())]
    start = max(0, worst - _TOKENS_BEFORE)
    texts = _token_texts(tokenizer, row[start : worst + _TOKENS_AFTER + 1])
    return [Piece(text=text, error=errors.get(at)) for at, text in enumerate(texts, start)]


def _token_texts(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> list[str]:
    """What each token adds to the text. Alone, it may lose its space or be half of a character."""
    whole = _decoded(tokenizer, tokens)
    ends = [0]
    for count in range(1, len(tokens) + 1):
        ends.append(max(ends[-1], len(_decoded(tokenizer, tokens[:count]).rstrip("\ufffd"))))
    return [whole[start:end] for start, end in pairwise(ends)]


def _decoded(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
