"""Documents, cut into the rows that calibration runs on."""

import tomllib
from collections.abc import Iterable, Iterator
from itertools import chain
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.roles import text_config
from mqtui.data.chats import Chat
from mqtui.data.documents import Document, alternating, require_unicode
from mqtui.data.records import Record, bad_record
from mqtui.engine.model.blocks import Batch
from mqtui.engine.model.processor import Processor, first_tokens
from mqtui.errors import InputError

_SPARE_TOKENS = 1024  # a text that is cut short ends in other tokens than the whole one has there


class Samples(NamedTuple):
    tokens: Tensor
    """[rows, length] on the CPU. There may be no rows if there are images."""
    images: list[Batch] = []  # noqa: RUF012
    """The chats with images, each a batch of one row."""

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.images)

    def first(self, rows: int) -> "Samples":
        """With as large a share of images as the whole has."""
        images = self.images[: ceil(len(self.images) * rows / self.rows)]
        return Samples(self.tokens[: rows - len(images)], images)


def builtin_records() -> list[Record]:
    """Prose, code, other languages and chats that ship with mqtui. A language model wrote them for it."""
    records: list[Record] = []
    for path in sorted(Path(__file__).with_name("text").glob("*.toml")):
        table = tomllib.loads(path.read_text(encoding="utf-8"))
        chats = map(alternating, table.get("chats", ()))
        records += [Record.of("The built-in text", record) for record in (*table.get("texts", ()), *chats)]
    return records


def take_samples(
    documents: Iterable[Document], processor: Processor, shape: tuple[int, int], by_tokens: bool = False
) -> Samples:
    """Up to so many rows. Documents without images are joined into rows of equal length.

    Each row starts at the start of a document. Text too short for one row gives one shorter row.
    `by_tokens`, a chat with images counts as the number of rows that its tokens would fill.
    """
    (samples, length), rows, images = shape, list[list[int]](), list[Batch]()
    room = float(samples)

    def texts() -> Iterator[Document]:
        nonlocal room
        for document in documents:
            if room <= 0:
                return
            if isinstance(chat := document.content, Chat) and chat.images:
                images.append(image_row(chat, processor, length))
                room -= max(1, by_tokens * images[-1]["input_ids"].numel() / length)
            else:
                yield document

    for row in _fill_rows(texts(), processor, samples, length):
        if room <= 0:
            break
        rows.append(row)
        room -= 1
    return Samples(torch.tensor(rows) if rows else torch.empty(0, length, dtype=torch.long), images)


def image_row(chat: Chat, processor: Processor, length: int) -> Batch:
    """Its images are whole, and their tokens do not count towards the length."""
    inputs = processor.inputs(chat)
    added, end = processor.image_span(chat, inputs["input_ids"][0].tolist())
    context = text_config(processor.checkpoint.config).get("max_position_embeddings") or 2**31
    if end > context:
        fault = f"has images that end at token {end:,}, past the model's {context:,} positions"
        raise bad_record(chat.where, fault, "Give it fewer or smaller images.", "sequence-too-long")
    return first_tokens(inputs, max(end, min(added + length, context)))


def _fill_rows(
    documents: Iterator[Document], processor: Processor, samples: int, length: int
) -> Iterator[list[int]]:
    """What overflows a row is set aside, and used only once every document has had its turn."""
    row: list[int] = []
    overflow: list[int] = []
    any_full = False
    for document in documents:
        useful = length + max(0, samples * length - len(overflow))
        row += _tokenize(document, processor, useful)[:useful]
        if len(row) >= length:
            yield row[:length]
            overflow += row[length:]
            row, any_full = [], True
    row += overflow
    if row and not any_full:
        yield row
    else:
        yield from (row[start : start + length] for start in range(0, len(row) - length + 1, length))


def _tokenize(document: Document, processor: Processor, count: int) -> list[int]:
    """The document's tokens; of a long one, only the first `count` are right."""
    where, content, tokenizer = document.where, document.content, processor.tokenizer
    if isinstance(content, list):
        return content
    if isinstance(content, Chat) and processor.has_template:
        return _encode(where, processor.text(content), tokenizer, count, special=False)
    tokens = _encode(where, document.text, tokenizer, count, special=True)
    # Texts are joined, so one that nothing marks off gets an end-of-text token.
    is_marked = isinstance(content, Chat) or {*tokens[:1], *tokens[-1:]} & {
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
    }
    return tokens if is_marked or tokenizer.eos_token_id is None else [*tokens, tokenizer.eos_token_id]


def _encode(
    where: str, text: str, tokenizer: PreTrainedTokenizerBase, count: int, special: bool
) -> list[int]:
    """A tokenizer takes hundreds of bytes a character, so it gets little more than `count` tokens' worth."""
    end = 4 * (count + _SPARE_TOKENS)
    while True:
        require_unicode(where, text[:end])
        tokens = list(tokenizer(text[:end], add_special_tokens=special, verbose=False)["input_ids"])
        if end >= len(text) or len(tokens) >= count + _SPARE_TOKENS:
            return tokens
        end *= 2


def require_known_tokens(where: str, rows: list[list[int]], vocabulary: int) -> None:
    for token in chain.from_iterable(rows):
        if not 0 <= token < vocabulary:
            raise InputError(
                f"{where} gives token {token}, but the model has {vocabulary:,} tokens.",
                "Tokenize it with this model's tokenizer.",
                code="data-foreign-tokens",
                where=where,
            )
