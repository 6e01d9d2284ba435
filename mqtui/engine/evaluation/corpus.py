"""Documents cut into the sequences that every model of a comparison is run on."""

import hashlib
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import ceil
from typing import NamedTuple

from torch import Tensor
from xxhash import xxh3_128

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.comparison.options import DEFAULT_TEXT, DEFAULT_TOKENS
from mqtui.comparison.result import TaskType
from mqtui.data.chats import Chat
from mqtui.data.documents import Document, Ranking
from mqtui.data.records import bad_record
from mqtui.engine.calibration.rows import require_known_tokens
from mqtui.engine.evaluation.chats import chat_tokens, first_question
from mqtui.engine.evaluation.documents import Documents, Warn, is_plain_text
from mqtui.engine.model.processor import Processor, first_tokens
from mqtui.errors import InputError, Problem

_WINDOW_TOKENS = 512
_RERANKER_FACTOR = 4  # a reranker reads several documents for one ranking, so it gets more tokens by default
_CHAT_TOKENS, _PAIR_TOKENS = 4096, 128
_WANTED_SEQUENCES, _SHORTEST_WINDOW = 16, 32
_PIECE_CHARACTERS = 1 << 16  # a tokenizer takes hundreds of bytes a character
_RANKED_DOCUMENTS, _QUERY_WORDS = 6, 12
_MOST_IMAGE_CHATS = 64  # by default, since an image costs as much as a thousand tokens that are not scored


class Images(NamedTuple):
    """Those of a sample. They are processed again for each use, since pixels take megabytes."""

    processor: Processor
    chat: Chat
    digest: str

    def inputs(self, tokens: int) -> dict[str, Tensor]:
        """What the model takes beside the first so many tokens."""
        inputs = first_tokens(self.processor.inputs(self.chat), tokens)
        return {key: value for key, value in inputs.items() if key != "input_ids"}


class Sample(NamedTuple):
    """One sequence. The bootstrap resamples these."""

    kind: str
    where: str
    rows: list[list[int]]
    """One row of tokens; for a reranker, one for each document."""
    scored: Sequence[int] = ()
    """The positions of the tokens that a generator has to predict."""
    segments: list[list[int]] | None = None
    question: str = ""
    """For one of the user's chats, what the first scored token answers."""
    images: Images | None = None

    @property
    def targets(self) -> list[int]:
        return [self.rows[0][position] for position in self.scored]

    @property
    def tokens(self) -> int:
        return len(self.scored) or sum(map(len, self.rows))


class Corpus(NamedTuple):
    labels: list[str]
    samples: list[Sample]

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples)


def text_id(samples: Iterable[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(json.dumps([sample.rows, list(sample.scored), sample.segments]).encode())
        digest.update(sample.images.digest.encode() if sample.images else b"")
    return digest.hexdigest()[:16]


def context_of(checkpoint: Checkpoint) -> int:
    config = text_config(checkpoint.config)
    return config.get("max_position_embeddings") or config.get("n_positions") or 2**31


class Chunker:
    """Cuts documents into samples for one model."""

    def __init__(
        self, processor: Processor, task_type: TaskType, warn: Warn, sequence_length: int | None = None
    ) -> None:
        checkpoint, tokenizer = processor.checkpoint, processor.tokenizer
        self._processor, self._tokenizer, self._task_type, self._warn = processor, tokenizer, task_type, warn
        self.sequence_length = sequence_length
        config = text_config(checkpoint.config)
        self._vocabulary = config.get("vocab_size") or len(tokenizer)
        self._has_encoder = bool(checkpoint.config.get("is_encoder_decoder"))
        self.context = context_of(checkpoint)
        if task_type != "generator":  # RoBERTa's config counts two positions that no token can take
            self.context = min(self.context, int(tokenizer.model_max_length))
        self._lead = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]

    def corpus(self, data: Sequence[str], tokens: int | None, default_tokens: int = DEFAULT_TOKENS) -> Corpus:
        """The sources get equal shares of the tokens."""
        if (self.sequence_length or 0) > self.context:
            raise InputError(
                f"A length of {self.sequence_length:,} is past the model's {self.context:,} positions.",
                "Lower it.",
                code="sequence-too-long",
                options=("sequence_length",),
            )
        names = list(dict.fromkeys(data or [DEFAULT_TEXT]))
        wanted = tokens or default_tokens * (_RERANKER_FACTOR if self._task_type == "reranker" else 1)
        share, corpus = ceil(wanted / len(names)), Corpus([], [])
        for name in names:
            documents = Documents(name, share, self._processor, self._task_type == "generator", self._warn)
            samples = self._samples(documents, share, None if tokens else _MOST_IMAGE_CHATS)
            if not samples:
                raise _empty(name, bool(documents), self._task_type)
            if len(names) > 1 and name != DEFAULT_TEXT:
                samples = [sample._replace(kind=f"{documents.label}: {sample.kind}") for sample in samples]
            if tokens and (found := sum(sample.tokens for sample in samples)) < share:
                cause = f"Of the {share:,} tokens wanted, {documents.label} has {found:,} to score."
                self._warn(Problem("warning", cause, "Give more text.", code="data-short", options=("data",)))
            corpus.labels.append(documents.label)
            corpus.samples.extend(samples)
        return corpus

    def _samples(self, documents: Documents, tokens: int, most_images: int | None) -> list[Sample]:
        window = self.sequence_length or min(
            _WINDOW_TOKENS, max(tokens // _WANTED_SEQUENCES + 1, _SHORTEST_WINDOW)
        )
        if self._task_type == "generator":
            stream = self._spread(documents, min(window, self.context), tokens)
        elif self._task_type == "reranker":
            stream = self._rankings(_texts(documents))
        else:
            stream = (self._encoded(document) for document in _texts(documents))
        taken, with_images = [], 0
        for sample in stream:
            if sample.images:  # it is taken whole, and its image tokens may lie beyond the embedding
                with_images += 1
            else:
                require_known_tokens(sample.where, sample.rows, self._vocabulary)
            if len(sample.scored) > tokens and not sample.images:
                scored = sample.scored[:tokens]
                sample = sample._replace(rows=[sample.rows[0][: scored[-1] + 1]], scored=scored)
            taken.append(sample)
            if (tokens := tokens - sample.tokens) <= 0 or with_images == most_images:
                break
        return taken

    def _spread(self, documents: Documents, window: int, tokens: int) -> Iterator[Sample]:
        """No document gives more than its share of windows until all have had their turn."""
        share = ceil(tokens / window / max(len(documents), 1))
        spare: list[Sample] = []
        for document in documents:
            if isinstance(document.content, Chat):
                self._processor.check(document, in_full=not documents.is_default)
                yield from self._chat(document, document.content, not documents.is_default)
                continue
            windows = self._windows(document, window)
            yield from islice(windows, share)
            spare += islice(windows, max(0, 2 * ceil(tokens / window) - len(spare)))
        yield from spare

    def _chat(self, document: Document, chat: Chat, is_users: bool) -> Iterator[Sample]:
        length = self.sequence_length or min(_CHAT_TOKENS, self.context)
        if not self._processor.has_template:
            cause = 'The model has no chat template, so chats are written out as "User: … Assistant: …".'
            self._warn(Problem("note", cause, code="no-chat-template"))
        if sample := self.chat_sample(chat, length):
            question = first_question(chat) if is_users else ""
            yield sample._replace(kind=document.kind, where=document.where, question=question)
        else:
            cause = f"Chats with no answer in their first {length:,} tokens are left out."
            self._warn(Problem("warning", cause, code="chat-too-long", options=("sequence_length",)))

    def chat_sample(self, chat: Chat, length: int) -> Sample | None:
        """None if no answer lies within the length, towards which the tokens of images do not count."""
        processor, images, end = self._processor, None, 0
        if chat.images:
            inputs, digest = processor.inputs(chat), xxh3_128()
            added, end = processor.image_span(chat, whole := inputs.pop("input_ids")[0].tolist())
            if end >= self.context:
                fault = f"has images that end at token {end:,}, past the model's {self.context:,} positions"
                raise bad_record(chat.where, fault, "Give it fewer or smaller images.", "sequence-too-long")
            for key in sorted(inputs):
                digest.update(inputs[key].float().contiguous().numpy().data)
            images, length = Images(processor, chat, digest.hexdigest()), min(length + added, self.context)
        tokens, scored = chat_tokens(processor, chat, length)
        # The model counts an image's tokens, so the row goes on to the last image even if that is not scored.
        row = whole[: max(len(tokens), end + 1)] if images else tokens
        return Sample("chat", chat.where, [row], scored, images=images) if scored else None

    def _windows(self, document: Document, window: int) -> Iterator[Sample]:
        content, shuffle = document.content, random.Random(0).shuffle
        if isinstance(content, Ranking | Chat):
            content = document.text
        lead = self._lead if isinstance(content, str) else []
        step = window - len(lead)
        starts = list(range(0, len(content), _PIECE_CHARACTERS))
        shuffle(starts)
        for start in starts:
            piece = content[start : start + _PIECE_CHARACTERS]
            if isinstance(piece, str):
                piece = self._tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            rows = [[*lead, *piece[at : at + step]] for at in range(0, len(piece), step)]
            shuffle(rows)
            for row in (row for row in rows if len(row) > 1):
                first = len(row) // 2 if self._has_encoder else 1
                yield Sample(document.kind, document.where, [row], range(first, len(row)))

    def _encoded(self, document: Document) -> Sample:
        length, content = self.sequence_length or min(_WINDOW_TOKENS, self.context), document.content
        if isinstance(content, list):
            return Sample(document.kind, document.where, [content[:length]])
        text = content.documents[0] if isinstance(content, Ranking) else document.text
        row = self._tokenizer(text[:_PIECE_CHARACTERS], truncation=True, max_length=length)["input_ids"]
        return Sample(document.kind, document.where, [row])

    def _rankings(self, documents: Iterator[Document]) -> Iterator[Sample]:
        """A document without a query is searched for among a few others by its first words."""
        while group := list(islice(documents, _RANKED_DOCUMENTS)):
            texts = [document.content for document in group if isinstance(document.content, str)]
            for document in group:
                if isinstance(document.content, Ranking):
                    yield self._pairs(document, document.content, _WINDOW_TOKENS)
                elif isinstance(document.content, str) and len(texts) > 1:
                    query = " ".join(document.content.split(maxsplit=_QUERY_WORDS)[:_QUERY_WORDS])
                    yield self._pairs(document, Ranking(query, texts), _PAIR_TOKENS)

    def _pairs(self, document: Document, ranking: Ranking, length: int) -> Sample:
        encoded = self._tokenizer(
            [ranking.query[:_PIECE_CHARACTERS]] * len(ranking.documents),
            [text[:_PIECE_CHARACTERS] for text in ranking.documents],
            truncation=True,
            max_length=self.sequence_length or min(length, self.context),
        )
        return Sample(document.kind, document.where, encoded["input_ids"], (), encoded.get("token_type_ids"))


def _texts(documents: Documents) -> Iterator[Document]:
    """For a model with one output a text: chats as their words, a .txt file by paragraphs or lines."""
    for document in documents:
        if isinstance(document.content, Chat):
            yield document._replace(content=document.text)
        elif is_plain_text(document):
            content = document.text
            paragraphs = re.split(r"\n\s*\n", content)
            parts = list(filter(str.strip, paragraphs if len(paragraphs) > 1 else content.split("\n")))
            random.Random(0).shuffle(parts)
            yield from (document._replace(content=part) for part in parts)
        else:
            yield document


def _empty(name: str, has_documents: bool, task_type: TaskType) -> InputError:
    cause = f"{name} holds {'too little' if has_documents else 'no'} text to score."
    remedy = (
        "Give several documents to rank." if task_type == "reranker" else "Give a file with some pages in it."
    )
    return InputError(cause, remedy, code="data-empty", where=name, options=("data",))
