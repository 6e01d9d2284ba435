"""What a record holds: text, token ids, a chat or a reranker's query."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from mqtui.data.chats import (
    REASONING_KEYS,
    Chat,
    Turn,
    is_turn,
    is_turns,
    listed,
    parse_chat,
    parse_tools,
    role_of,
    turn_text,
    unpacked,
)
from mqtui.data.images import IMAGE_SUFFIXES, Image
from mqtui.data.records import Record, bad_record
from mqtui.text import names_text

IMAGE_FIELDS = ("images", "image", "image_path", "image_paths", "image_url", "image_urls")
DESCRIBE = "Describe this image."
_TEXT_FIELDS = ("text", "content", "caption", "article")
_CHAT_FIELDS = ("messages", "conversations", "conversation", "texts")
_SYSTEM_FIELDS = ("system", "system_prompt")
# For each side, the fields that are joined, and those that count only alone: they may be labels or names.
_SIDES = {
    "user": (
        ("prompt", "instruction", "context", "question", "input"),
        ("problem", "inputs", "query", "user"),
    ),
    "assistant": (
        ("completion", "response", "output"),
        ("chosen", "solution", "answer", "answers", "targets", "assistant"),
    ),
}
_TURN_FIELDS = [key for joined, alone in _SIDES.values() for key in (*joined, *alone)]
_UNUSABLE_FIELDS = ("videos", "video", "audios", "audio", "pixel_values")
FIELDS = {"input_ids", *_TEXT_FIELDS, *_CHAT_FIELDS, *_SYSTEM_FIELDS, *_TURN_FIELDS, *IMAGE_FIELDS}
"""Any of these makes a mapping a record."""


class Ranking(NamedTuple):
    """What a reranker is asked."""

    query: str
    documents: list[str]


class Document(NamedTuple):
    where: str
    content: str | list[int] | Chat | Ranking
    """It is false if the record is empty."""
    kind: str = "text"

    @property
    def images(self) -> Sequence[Image]:
        return self.content.images if isinstance(self.content, Chat) else ()

    @property
    def text(self) -> str:
        """Its words. Token ids have none."""
        if isinstance(content := self.content, Chat):
            return "\n\n".join(map(turn_text, content.turns))
        if isinstance(content, Ranking):
            return "\n\n".join([content.query, *content.documents])
        return content if isinstance(content, str) else ""


def field_name(key: object) -> str:
    return "_".join(str(key).lower().split())


def alternating(texts: Iterable[str]) -> list[Turn]:
    """The user and the assistant take turns."""
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def parse_document(record: Record) -> Document:
    where, value = record.where, record.read()
    if not isinstance(value, dict):
        value = {"messages" if isinstance(value, list) else "text": value}
    names = ["messages" if key == "chat" and is_turns(value[key]) else field_name(key) for key in value]
    fields = {name: own for name, own in zip(names, value.values(), strict=True) if not _is_blank(own)}
    images = _images(fields, is_metadata="metadata." in where)
    if not (images or FIELDS.intersection(names).difference(_SYSTEM_FIELDS)):
        raise _no_text(where, f" Its fields are {names_text(names)}." if names else "")
    content = _content(record, fields, images)
    kind = fields["kind"].strip() if isinstance(fields.get("kind"), str) else None
    usual = "text" if not isinstance(content, Chat) else "image chat" if content.images else "chat"
    return Document(where, content, kind or usual)


def _is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value


def _images(fields: dict[str, Any], is_metadata: bool) -> list[Any]:
    """An image folder's metadata has them under `file_name`."""
    if key := next((key for key in IMAGE_FIELDS if key in fields), None):
        return [image for image in listed(fields[key]) if image]
    name = str(fields.get("file_name"))
    return [name] if is_metadata and name.lower().endswith(IMAGE_SUFFIXES) else []


def _content(record: Record, fields: dict[str, Any], images: list[Any]) -> str | list[int] | Chat | Ranking:
    where = record.where
    if key := next((key for key in _UNUSABLE_FIELDS if listed(fields.get(key))), None):
        raise bad_record(where, f'has "{key}", which mqtui cannot give to a model', "Give text and images.")
    if "input_ids" in fields and not images:
        return _token_ids(where, unpacked(fields["input_ids"]))
    key = next((key for key in (*_CHAT_FIELDS, *_TEXT_FIELDS) if key in fields), None)
    if key not in _CHAT_FIELDS and {"query", "documents"} <= fields.keys():
        return _ranking(where, fields["query"], unpacked(fields["documents"]))
    if key == "caption":
        fields[key] = _first(fields[key])
    if key in _TEXT_FIELDS and isinstance(fields[key], str) and not images:
        return str(fields[key])
    if key in _CHAT_FIELDS or (key and not isinstance(fields[key], str)):
        turns = _given_turns(where, key, fields[key])
        if (chosen := fields.get("chosen")) and turns and role_of(turns[-1]) != "assistant":
            turns = _answered(turns, chosen)
    elif not (turns := _turns_by_field(fields)) and images:
        turns = alternating([DESCRIBE, *([fields[key]] if key else [])])
    elif len(turns) == 1 and turns[0].get("content") == fields.get("chosen", ()):  # a whole transcript
        return str(fields["chosen"])
    if not turns:
        return ""
    system = next((fields[key] for key in _SYSTEM_FIELDS if key in fields), None)
    if system and role_of(turns[0]) != "system":
        turns = [{"role": "system", "content": system}, *turns]
    return parse_chat(where, turns, _variables(where, fields), images, record.folder)


def _given_turns(where: str, key: str, value: Any) -> list[Turn]:
    """A list of turns, of their texts or of pairs of them, or a mapping of columns as `datasets` makes."""
    value = unpacked(value)
    if isinstance(value, dict) and all(isinstance(own, list) for own in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    if is_turns(turns := listed(value)):
        return turns
    if key == "conversations" and _are_strings(value):
        return alternating(value)
    if all(isinstance(own, dict) and {"user", "assistant"} <= own.keys() for own in turns):
        return alternating(text for own in turns for text in (own["user"], own["assistant"]))
    raise _no_text(where, " A chat in a cell must be JSON." if isinstance(value, str) else "")


def _turns_by_field(fields: dict[str, Any]) -> list[Turn]:
    """A record with a field for each side, such as `prompt` and `completion`, after Alpaca's `history`."""
    pairs = [pair for pair in listed(fields.get("history")) if isinstance(pair, list) and len(pair) == 2]
    turns = alternating(str(text) for pair in pairs for text in pair)
    if (request := _side(fields, "user")) is not None:
        turns += _as_turns(request, "user")
    if (answer := _side(fields, "assistant")) is None:
        return turns
    if "tools" in fields and answer is fields.get("answers"):
        return [*turns, {"role": "assistant", "tool_calls": answer}]
    *turns, last = _answered(turns, answer)
    reasoning = {key: fields[key] for key in REASONING_KEYS if isinstance(fields.get(key), str)}
    return [*turns, {key: own for key, own in reasoning.items() if own not in ("on", "off")} | last]


def _side(fields: dict[str, Any], role: str) -> Any:
    """What the user or the assistant says. A list of turns already holds what the fields beside it do."""
    joined, alone = ([key for key in keys if key in fields] for keys in _SIDES[role])
    values = [fields[key] for key in (joined + alone[:1] if joined in ([], ["context"]) else joined)]
    if len(values) < 2:
        return values[0] if values else None
    return next(filter(_holds_turns, values), None) or "\n\n".join(str(_first(own)) for own in values)


def _holds_turns(value: Any) -> bool:
    return is_turn(value) or bool((turns := unpacked(value)) and is_turns(turns))


def _as_turns(value: Any, role: str) -> list[Turn]:
    return listed(value) if _holds_turns(value) else [{"role": role, "content": str(_first(value))}]


def _answered(request: list[Turn], answer: Any) -> list[Turn]:
    """Preference data may repeat the request at the start of each answer."""
    turns = _as_turns(answer, "assistant")
    return turns if role_of(turns[0]) in ("system", "user") else request + turns


def _first(value: Any) -> Any:
    """One of several captions or accepted answers."""
    if isinstance(value, dict) and "text" in value:
        value = value["text"] or ""
    return value[0] if _are_strings(value) else value


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(own, str) for own in value)


def _variables(where: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The other fields, for the template to take those that it knows."""
    variables = {key: own for key, own in fields.items() if key not in FIELDS and not isinstance(own, bytes)}
    given = unpacked(variables.pop("chat_template_kwargs", {}))
    if not isinstance(given, dict):
        raise bad_record(where, "has chat_template_kwargs that are no JSON object")
    variables |= {str(key): own for key, own in given.items()}
    tools = parse_tools(where, variables.pop("tools", None) or variables.pop("functions", None))
    documents = [
        own if isinstance(own, dict) else {"text": own} for own in listed(variables.pop("documents", None))
    ]
    if effort := variables.get("reasoning_effort"):
        variables.setdefault("enable_thinking", effort != "none")
    return variables | {key: own for key, own in (("tools", tools), ("documents", documents)) if own}


def _token_ids(where: str, ids: Any) -> list[int]:
    """A table library writes them as floats."""
    if isinstance(ids, list) and all(
        type(id_) is int or (type(id_) is float and id_.is_integer()) for id_ in ids
    ):
        return list(map(int, ids))
    raise bad_record(where, "has input_ids that are not one list of whole numbers, without quotes")


def _ranking(where: str, query: Any, documents: Any) -> Ranking:
    if isinstance(query, str) and _are_strings(documents) and len(documents) > 1:
        return Ranking(query, documents)
    raise bad_record(where, "is not a ranking", 'Give a "query" string and two or more "documents" strings.')


def _no_text(where: str, detail: str) -> Exception:
    remedy = 'Give each record a "text" string, or "messages" with a "role" and a "content" each.'
    return bad_record(where, "holds no text", remedy + detail)


def require_unicode(where: str, text: str) -> None:
    """JSON can spell a lone surrogate, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise bad_record(where, "holds half of a UTF-16 surrogate pair") from None
