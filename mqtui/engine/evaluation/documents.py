"""Documents from the default text, a file or a data set, in an order that makes the first few typical."""

import tomllib
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from pathlib import Path

from mqtui.comparison.options import DEFAULT_LABEL, DEFAULT_TEXT, data_file
from mqtui.data.chats import Chat
from mqtui.data.documents import Document, alternating, require_unicode
from mqtui.data.files import HELD_OUT
from mqtui.data.records import Record
from mqtui.data.sampling import Shuffled, open_records
from mqtui.engine.evaluation.chats import has_answer
from mqtui.engine.model.processor import Processor
from mqtui.errors import InputError, Problem
from mqtui.preset.data import data_kind

Warn = Callable[[Problem], None]

_PIECE_TOKENS = 8192  # plain text is read in pieces that hold at least this many
_HUB_TOKENS_PER_ROW = 1024  # most data sets fill a row many times over


class Documents:
    def __init__(self, name: str, tokens: int, processor: Processor, needs_answers: bool, warn: Warn) -> None:
        """All records are checked now. `tokens` says how much of a Hub data set to fetch."""
        self._path = path = data_file(name)
        self.is_default = name == DEFAULT_TEXT
        self.label = path.name if path else DEFAULT_LABEL if self.is_default else name
        unanswered = []

        def admits(document: Document, in_full: bool) -> bool:
            document = self._labelled(document)
            require_unicode(document.where, document.text)
            if needs_answers and isinstance(document.content, Chat) and not has_answer(document.content):
                unanswered.append(document.where)
                return False
            return processor.check(document, in_full and needs_answers and not self.is_default)

        records: Iterable[Record] = _default_records()
        if not self.is_default:
            records = open_records(name, HELD_OUT, tokens // _HUB_TOKENS_PER_ROW + 1, _PIECE_TOKENS)
        self._documents = Shuffled(records, None if self.is_default else 0, admits)
        if unanswered and (path or not self._documents):
            raise _unanswered(unanswered, path or name)
        if unanswered:  # a Hub data set is not the user's to repair
            cause = f"{len(unanswered):,} chats of {name} have no assistant's turn, and are left out."
            warn(Problem("warning", cause, code="chat-without-answer", where=name))
        if limit := self._documents.limit:
            warn(Problem("note", f"The text comes from {limit} of {self.label}.", code="data-limited"))

    def __len__(self) -> int:
        return len(self._documents)

    def __iter__(self) -> Iterator[Document]:
        return map(self._labelled, self._documents)

    def _labelled(self, document: Document) -> Document:
        """A report shows no local path."""
        if not self._path:
            return document
        return document._replace(where=self.label + document.where.removeprefix(str(self._path)))


def is_plain_text(document: Document) -> bool:
    """Whether it is a piece of a text file, whose place is only the file's name."""
    return data_kind(document.where) == "text"


def _default_records() -> list[Record]:
    """The kinds in turn."""
    text = tomllib.loads(files("mqtui.comparison").joinpath("default_text.toml").read_text(encoding="utf-8"))
    text["chat"] = list(map(alternating, text["chat"]))
    return [
        Record.of(f"{kind} {number}", {"kind": kind, "messages" if kind == "chat" else "text": content})
        for number, contents in enumerate(zip(*text.values(), strict=True), 1)
        for kind, content in zip(text, contents, strict=True)
    ]


def _unanswered(places: list[str], name: str | Path) -> InputError:
    others = f" Nor have {len(places) - 1:,} more." if len(places) > 1 else ""
    return InputError(
        f"{places[0]} is a chat without an assistant's turn, and only those are scored.{others}",
        'Add the answer as a message with the role "assistant", or remove the record.',
        code="chat-without-answer",
        where=str(name),
        options=("data",),
    )
