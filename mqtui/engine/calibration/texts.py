"""Documents from a file or a Hub data set, cut into rows of tokens."""

import random
import tomllib
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from packaging.version import Version
from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.background import BackgroundPool, first_result
from mqtui.engine.calibration.text_files import Record, Records, is_turn, no_datasets_package
from mqtui.errors import InputError

Chat = list[dict[str, Any]]

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_TURN_KEYS = {
    "system": "system",
    "prompt": "user",
    "instruction": "user",
    "question": "user",
    "input": "user",
}
_TURN_KEYS |= dict.fromkeys(("completion", "response", "answer", "output"), "assistant")
_ROLES = {"human": "user", "gpt": "assistant"}
_HUB_RECORDS_PER_ROW = 64
_LAST_HANGING_DATASETS = Version("4.8.5")
_SPARE_TOKENS = 1024  # a text that is cut short ends in other tokens than the whole one has there


def builtin_records() -> list[Record]:
    """Prose, code, other languages and chats that ship with mqtui. A language model wrote them for it."""
    records: list[Record] = []
    for path in sorted(Path(__file__).with_name("text").glob("*.toml")):
        table = tomllib.loads(path.read_text(encoding="utf-8"))
        chats = map(as_chat, table.get("chats", ()))
        records += [("The built-in text", record) for record in (*table.get("texts", ()), *chats)]
    return records


def as_chat(turns: Iterable[str]) -> Chat:
    """The user and the assistant take turns."""
    return [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]


def hub_records(name: str, samples: int, prefer: tuple[str, ...] = ("train",)) -> list[Record]:
    """The first records of a data set, named `org/name` or `org/name:configuration`."""
    try:
        import datasets
    except ImportError:
        raise no_datasets_package(name) from None
    if Version(datasets.__version__) <= _LAST_HANGING_DATASETS:
        raise InputError(
            f"datasets {datasets.__version__} would hang on streaming {name}.",
            f"Upgrade it: pip install 'datasets>{_LAST_HANGING_DATASETS}'.",
            code="datasets-too-old",
            where=name,
        )
    repo, _, configuration = name.partition(":")

    def stream() -> list[Any]:
        splits = datasets.load_dataset(repo, configuration or None, streaming=True)
        split = min(splits, key=lambda split: not split.startswith(prefer))
        return list(islice(splits[split], samples * _HUB_RECORDS_PER_ROW))

    try:
        records = first_result(BackgroundPool().submit(stream))  # Ctrl-C does not reach into Arrow's reads
    except Exception as error:  # from the Hub client, from `datasets` or from a file reader
        raise InputError(
            f"{name} is neither a file nor a Hub data set that loads: {str(error).partition(chr(10))[0]}",
            "Check the name; a configuration goes after a colon, as in org/name:english.",
            code="data-set-not-found",
            where=name,
        ) from error
    return [(f"{name}, record {number}", record) for number, record in enumerate(records, 1)]


def token_rows(
    records: Records, tokenizer: PreTrainedTokenizerBase, samples: int, sequence_length: int, seed: int
) -> list[list[int]]:
    """Up to `samples` rows of equal length, from documents joined in an order that `seed` decides.

    Each row starts at the start of a document. Text too short for one row gives one shorter row.
    """
    order = array("I", (index for index in range(len(records)) if parse_document(*records[index])))
    random.Random(seed).shuffle(order)
    rows = _fill_rows(map(records.__getitem__, order), tokenizer, samples, sequence_length)
    return list(islice(rows, samples))


def _fill_rows(
    records: Iterator[Record], tokenizer: PreTrainedTokenizerBase, samples: int, length: int
) -> Iterator[list[int]]:
    """What overflows a row is set aside, and used only once every document has had its turn."""
    row: list[int] = []
    overflow: list[int] = []
    any_full = False
    for where, record in records:
        useful = length + max(0, samples * length - len(overflow))
        row += _tokenize(where, parse_document(where, record), tokenizer, useful)[:useful]
        if len(row) >= length:
            yield row[:length]
            overflow += row[length:]
            row, any_full = [], True
    row += overflow
    if row and not any_full:
        yield row
    else:
        yield from (row[start : start + length] for start in range(0, len(row) - length + 1, length))


def _is_chat(record: Any) -> bool:
    return isinstance(record, list) and all(map(is_turn, record))


def parse_document(where: str, record: Any) -> str | list[Any]:
    """A record as text, token ids or chat messages; empty if it holds nothing."""
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        known = [key for key in ("input_ids", *_CHAT_KEYS, *_TEXT_KEYS) if key in fields]
        key = min(known, key=lambda key: not fields[key], default=None)
        if key == "input_ids" and fields[key]:
            return _token_ids(where, fields[key])
        if key:
            record = fields[key] or ""
        elif fields.keys() & _TURN_KEYS.keys():
            record = _turns(fields)
    if isinstance(record, str):
        return record if record.strip() else ""
    if _is_chat(record):
        return [_message(where, turn) for turn in record]
    remedy = 'Give each record a "text" string, or "messages" with a "role" and a "content" each.'
    raise bad_record(where, "holds no text", remedy)


def _token_ids(where: str, ids: Any) -> list[int]:
    """A table library writes them as floats."""
    if isinstance(ids, list) and all(
        type(id_) is int or (type(id_) is float and id_.is_integer()) for id_ in ids
    ):
        return list(map(int, ids))
    raise bad_record(where, "has input_ids that are not one list of whole numbers, without quotes")


def _turns(fields: dict[str, Any]) -> Chat:
    """A record with a field for each side, such as `prompt` and `completion`, as a chat."""
    turns: Chat = []
    for key, role in _TURN_KEYS.items():
        if not (content := fields.get(key)):
            continue
        if _is_chat(content):
            turns += content
        elif turns and turns[-1].get("role") == role:
            turns[-1] = {"role": role, "content": f"{turns[-1].get('content')}\n\n{content}"}
        else:
            turns.append({"role": role, "content": str(content)})
    return turns


def _message(where: str, turn: dict[str, Any]) -> dict[str, Any]:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    if not isinstance(content, str) and "tool_calls" not in turn:
        raise bad_record(where, "has a message without text", 'Give each message a "content" string.')
    return turn | {"role": _ROLES.get(role, role), "content": content or ""}


def _tokenize(
    where: str, document: str | list[Any], tokenizer: PreTrainedTokenizerBase, count: int
) -> list[int]:
    """The document's tokens; of a long one, only the first `count` are right."""
    if isinstance(document, str):
        tokens = _encode(where, document, tokenizer, count, special=True)
        # Documents are joined, so one that nothing marks off gets an end-of-text token.
        is_marked = {*tokens[:1], *tokens[-1:]} & {tokenizer.bos_token_id, tokenizer.eos_token_id}
        return tokens if is_marked or tokenizer.eos_token_id is None else [*tokens, tokenizer.eos_token_id]
    if isinstance(document[0], int):
        return document
    if not tokenizer.chat_template:
        text = "\n\n".join(turn["content"] for turn in document)
        return _encode(where, text, tokenizer, count, special=True)
    return _encode(where, render_chat(where, document, tokenizer), tokenizer, count, special=False)


def render_chat(where: str, chat: Chat, tokenizer: PreTrainedTokenizerBase) -> str:
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    except (TemplateError, TypeError, ValueError) as error:
        raise bad_record(where, f"is refused by the model's chat template: {error}") from None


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


def require_unicode(where: str, text: str) -> None:
    """JSON can spell a lone surrogate, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise bad_record(where, "holds half of a UTF-16 surrogate pair") from None


def require_known_tokens(where: str, rows: list[list[int]], vocabulary: int) -> None:
    for token in chain.from_iterable(rows):
        if not 0 <= token < vocabulary:
            raise InputError(
                f"{where} gives token {token}, but the model has {vocabulary:,} tokens.",
                "Tokenize it with this model's tokenizer.",
                code="data-foreign-tokens",
                where=where,
            )


def bad_record(where: str, fault: str, remedy: str = "Repair the record.") -> InputError:
    return InputError(f"{where} {fault}.", remedy, code="data-record-unusable", where=where)
