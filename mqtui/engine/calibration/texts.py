"""Read documents from a text file, a JSON file or a Hub data set, and cut them into rows of tokens."""

import json
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mqtui.errors import InputError
from mqtui.preset.files import CALIBRATION_SUFFIXES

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
# Plain text is sampled in pieces of this many characters a token, so that one piece fills a row.
_CHARACTERS_PER_TOKEN = 8
_HUB_RECORDS_PER_ROW = 64

Record = tuple[str, Any]
"""Where a document is, for messages, and the document."""


def file_records(path: Path, sequence_length: int) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix not in CALIBRATION_SUFFIXES:
        raise InputError(
            f"{path} is not a {', '.join(CALIBRATION_SUFFIXES)} file. Save the text as one of those."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    if suffix == ".txt":
        text, size = text.strip(), sequence_length * _CHARACTERS_PER_TOKEN
        return [(str(path), text[start : start + size]) for start in range(0, len(text), size)]
    if suffix == ".jsonl":
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [(f"{path}, line {number}", _parse(line, path, number)) for number, line in lines]
    content = _parse(text, path, 1)
    records = content if isinstance(content, list) and not _is_chat(content) else [content]
    return [(f"{path}, record {number}", record) for number, record in enumerate(records, 1)]


def hub_records(name: str, samples: int) -> list[Record]:
    """The first records of a data set, named `org/name` or `org/name:configuration`."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is not a file, and Hub data sets need an extra: pip install 'mqtui[datasets]'."
        ) from None
    repo, _, configuration = name.partition(":")
    try:
        splits = datasets.load_dataset(repo, configuration or None, streaming=True)
        split = min(splits, key=lambda split: not split.startswith("train"))
        records = list(islice(splits[split], samples * _HUB_RECORDS_PER_ROW))
    except Exception as error:  # from the Hub client, from `datasets` or from a file reader
        raise InputError(
            f"{name} is neither a file nor a Hub data set that loads: {str(error).partition(chr(10))[0]} "
            "Check the name; a configuration goes after a colon, as in org/name:english."
        ) from error
    return [(f"{name}, record {number}", record) for number, record in enumerate(records, 1)]


def token_rows(
    records: list[Record], tokenizer: PreTrainedTokenizerBase, samples: int, sequence_length: int, seed: int
) -> list[list[int]]:
    """Up to `samples` rows of equal length, from documents joined in an order that `seed` decides.

    Each row starts at the start of a document. Text too short for one row gives one shorter row.
    """
    documents = [(where, document) for where, record in records if (document := _document(where, record))]
    random.Random(seed).shuffle(documents)
    rows = _fill_rows(
        (_tokenize(where, document, tokenizer) for where, document in documents), sequence_length
    )
    return list(islice(rows, samples))


def _fill_rows(documents: Iterable[list[int]], length: int) -> Iterator[list[int]]:
    """What overflows a row is set aside, and used only once every document has had its turn."""
    row: list[int] = []
    overflow: list[int] = []
    any_full = False
    for tokens in documents:
        row += tokens
        if len(row) >= length:
            yield row[:length]
            overflow += row[length:]
            row, any_full = [], True
    row += overflow
    if row and not any_full:
        yield row
    else:
        yield from (row[start : start + length] for start in range(0, len(row) - length + 1, length))


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}, is not JSON: {error.msg}. "
            "A .json file holds one list, and a .jsonl file one record a line."
        ) from None
    except RecursionError:
        raise InputError(f"{path}, from line {first_line}, is nested too deeply. Check the file.") from None


def _is_chat(record: Any) -> bool:
    return isinstance(record, list) and all(
        isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in record
    )


def _document(where: str, record: Any) -> str | list[Any]:
    """A record as text, token ids or chat messages; empty if it holds nothing."""
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        known = [key for key in ("input_ids", *_CHAT_KEYS, *_TEXT_KEYS) if key in fields]
        key = min(known, key=lambda key: not fields[key], default=None)
        if (
            key == "input_ids"
            and isinstance(ids := fields[key], list)
            and all(type(id_) is int for id_ in ids)
        ):
            return ids
        if key:
            record = fields[key] or ""
        elif fields.keys() & _TURN_KEYS.keys():
            record = _turns(fields)
    if isinstance(record, str):
        return record if record.strip() else ""
    if _is_chat(record):
        return [_message(where, turn) for turn in record]
    raise InputError(
        f'{where} holds no text. Give each record a "text" string, '
        'or "messages" with a "role" and a "content" each.'
    )


def _turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A record with a field for each side, such as `prompt` and `completion`, as a chat."""
    turns: list[dict[str, Any]] = []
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
        raise InputError(f'{where} has a message without text. Give each message a "content" string.')
    return turn | {"role": _ROLES.get(role, role), "content": content or ""}


def _tokenize(where: str, document: str | list[Any], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    if isinstance(document, str):
        tokens = _encode(where, document, tokenizer, special=True)
        # Documents are joined, so one that nothing marks off gets an end-of-text token.
        is_marked = {*tokens[:1], *tokens[-1:]} & {tokenizer.bos_token_id, tokenizer.eos_token_id}
        return tokens if is_marked or tokenizer.eos_token_id is None else [*tokens, tokenizer.eos_token_id]
    if isinstance(document[0], int):
        return document
    if not tokenizer.chat_template:
        return _encode(where, "\n\n".join(turn["content"] for turn in document), tokenizer, special=True)
    try:
        text = tokenizer.apply_chat_template(document, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The model's chat template refuses {where}: {error}. Repair the record.") from None
    return _encode(where, str(text), tokenizer, special=False)


def _encode(where: str, text: str, tokenizer: PreTrainedTokenizerBase, special: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a UTF-16 surrogate pair. Repair the record.") from None
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])
