"""Documents from the default text, a file or a data set, in an order that makes the first few typical."""

import json
import random
import tomllib
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from mqtui.comparison.options import DEFAULT_LABEL, DEFAULT_TEXT, data_file
from mqtui.engine.calibration.text_files import Records, file_records
from mqtui.engine.calibration.texts import (
    Chat,
    as_chat,
    bad_record,
    hub_records,
    parse_document,
    require_unicode,
)
from mqtui.engine.evaluation.chats import has_answer
from mqtui.errors import InputError, Problem

Warn = Callable[[Problem], None]

_PIECE_TOKENS = 8192  # a .txt file is read in pieces that hold at least this many
# `hub_records` fetches 64 records a row, which most data sets fill many times over.
_HUB_TOKENS_PER_ROW = 1024


class Ranking(NamedTuple):
    """What a reranker is asked."""

    query: str
    documents: list[str]


class Document(NamedTuple):
    kind: str
    where: str
    content: str | list[Any] | Ranking
    """Text, token ids or a chat's turns."""


class Documents:
    def __init__(self, name: str, tokens: int, needs_answers: bool, warn: Warn) -> None:
        """All records are checked now. `tokens` says how much of a Hub data set to fetch."""
        self._path = path = data_file(name)
        self.label = path.name if path else DEFAULT_LABEL if name == DEFAULT_TEXT else name
        self.is_default = name == DEFAULT_TEXT
        self.is_plain_text = bool(path and path.suffix.lower() == ".txt")
        self._records: Records
        if path:
            self._records = file_records(path, _PIECE_TOKENS)
        elif name == DEFAULT_TEXT:
            self._records = _default_records()
        else:
            self._records = hub_records(name, tokens // _HUB_TOKENS_PER_ROW + 1, ("test", "valid"))
        self._order, unanswered = [], []
        for index in range(len(self._records)):
            _, where, content = self._document(index)
            if needs_answers and is_chat(content) and not has_answer(content):
                unanswered.append(where)
            elif content:
                self._order.append(index)
        if unanswered and (path or not self._order):
            raise _unanswered(unanswered, path or name)
        if unanswered:  # a Hub data set is not the user's to repair
            cause = f"{len(unanswered):,} chats of {name} have no assistant's turn, and are left out."
            warn(Problem("warning", cause, code="chat-without-answer", where=name))
        if name != DEFAULT_TEXT:
            random.Random(0).shuffle(self._order)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Document]:
        return map(self._document, self._order)

    def _document(self, index: int) -> Document:
        where, record = self._records[index]
        if self._path:
            where = self.label + where.removeprefix(str(self._path))
        content = _ranking(where, record) or parse_document(where, record)
        require_unicode(where, json.dumps(content, ensure_ascii=False, default=str))
        given = record.get("kind") if isinstance(record, dict) else None
        kind = given.strip() if isinstance(given, str) else ""
        return Document(kind or ("chat" if is_chat(content) else "text"), where, content)


def is_chat(content: str | list[Any] | Ranking) -> TypeGuard[Chat]:
    return isinstance(content, list) and bool(content) and isinstance(content[0], dict)


def _default_records() -> list[tuple[str, Any]]:
    """The kinds in turn."""
    text = tomllib.loads(files("mqtui.comparison").joinpath("default_text.toml").read_text(encoding="utf-8"))
    text["chat"] = list(map(as_chat, text["chat"]))
    return [
        (f"{kind} {number}", {"kind": kind, "messages" if kind == "chat" else "text": content})
        for number, contents in enumerate(zip(*text.values(), strict=True), 1)
        for kind, content in zip(text, contents, strict=True)
    ]


def _ranking(where: str, record: Any) -> Ranking | None:
    if not (isinstance(record, dict) and "query" in record and "documents" in record):
        return None
    query, documents = record["query"], record["documents"]
    has_several = isinstance(documents, list) and len(documents) > 1
    if has_several and all(isinstance(text, str) for text in (query, *documents)):
        return Ranking(query, documents)
    raise bad_record(where, "is not a ranking", 'Give a "query" string and two or more "documents" strings.')


def _unanswered(places: list[str], name: str | Path) -> InputError:
    others = f" Nor have {len(places) - 1:,} more." if len(places) > 1 else ""
    return InputError(
        f"{places[0]} is a chat without an assistant's turn, and only those are scored.{others}",
        'Add the answer as a message with the role "assistant", or remove the record.',
        code="chat-without-answer",
        where=str(name),
        options=("data",),
    )
