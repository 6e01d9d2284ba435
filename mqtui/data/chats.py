"""Chats in any of the usual spellings, brought into the one that vLLM gives to a chat template."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from mqtui.data.images import Image, image_source, parse_image
from mqtui.data.records import bad_record
from mqtui.text import counted, excerpt

Turn = dict[str, Any]
"""Its `content` is a string, or a list of `text` and `image` parts."""

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_CALL = "function_call"
_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
_ROLES |= dict.fromkeys((_CALL, "tool_call"), _CALL)
_TEXT_PARTS = {"refusal": "refusal", "thinking": "thinking"}
_TEXT_PARTS |= dict.fromkeys(("text", "input_text", "output_text"), "text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_OWN_KEYS = {"role", "from", "content", "value", "tool_calls", _CALL, "images", "refusal", *REASONING_KEYS}
_PLACEHOLDER = re.compile(r"\n?<image>\n?")  # LLaVA's data has a newline where templates put their own
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION_KEYS = ("name", "description", "parameters")


@dataclass(frozen=True)
class Chat:
    where: str
    turns: list[Turn]
    variables: Mapping[str, Any] = field(default_factory=dict)
    """What else the template may take, such as `tools` and `documents`."""
    images: Sequence[Image] = ()
    """One for each `image` part, in order."""

    def __bool__(self) -> bool:
        return bool(self.turns)

    def with_turn(self, index: int, turn: Turn) -> "Chat":
        return replace(self, turns=[*self.turns[:index], turn, *self.turns[index + 1 :]])


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).strip().lower() in ("role", "from") for key in value)


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_turn, value))


def role_of(raw: dict[str, Any]) -> str:
    given = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    role = normalize("NFKC", str(given.get("role", given.get("from")))).strip().strip(".:").lower()
    return _ROLES.get(role.replace("-", "_"), role)


def parts_of(turn: Turn) -> list[dict[str, Any]]:
    content = turn["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def turn_text(turn: Turn, image: str = "") -> str:
    """The turn's words and calls, for where there is no template."""
    texts = (part.get("text", image) for part in parts_of(turn))
    calls = (
        json.dumps(call["function"], ensure_ascii=False, default=str) for call in turn.get("tool_calls", ())
    )
    return "\n".join(filter(None, (*texts, *calls)))


def unpacked(value: Any) -> Any:
    """A list or mapping that a cell holds as JSON, or as pandas writes it. Anything else stays as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return value


def listed(value: Any) -> list[Any]:
    """A list, any of whose levels may be JSON, or one item alone."""
    value = None if value in ("null", "None") else unpacked(value)
    return list(map(unpacked, value)) if isinstance(value, list) else [value] if value else []


def parse_tools(where: str, value: Any) -> list[dict[str, Any]]:
    """A server takes them only within OpenAI's wrapper, which ShareGPT leaves out."""
    tools = []
    for tool in listed(value):
        function = unpacked(tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise bad_record(where, "has tools that are not a JSON list of functions with a name each")
        function = {key: function.get(key) for key in _FUNCTION_KEYS} | function
        function["parameters"] = _schema(unpacked(function["parameters"]))
        kept = {key: own for key, own in function.items() if own is not None and key != "type"}
        tools.append({"type": "function", "function": kept})
    return tools


def _schema(value: Any) -> Any:
    """JSON that was exported from a table has a null for each property of the other tools."""
    if not isinstance(value, dict):
        return value
    return {key: _schema(own) for key, own in value.items() if own is not None or key in ("default", "const")}


def parse_chat(
    where: str, given: list[Any], variables: Mapping[str, Any], images: list[Any], folder: Path | None
) -> Chat:
    """`images` fill the placeholders. Without any of those, they open the first request."""
    turns: list[Turn] = []
    for raw in given:
        turn = _turn(where, raw, has_placeholders=bool(images))
        if turn["role"] == _CALL and turns and turns[-1]["role"] == "assistant":
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *turn["tool_calls"]]
        else:
            turns.append(turn | {"role": "assistant"} if turn["role"] == _CALL else turn)
    slots = [part for turn in turns for part in turn["content"] if part["type"] == "image"]
    if images and not slots:
        slots = [{"type": "image", "source": None} for _ in images]
        next((turn for turn in turns if turn["role"] == "user"), turns[0])["content"][:0] = slots
    # Some files name each image both in its part and in the column.
    empty = slots if len(slots) == len(images) else [part for part in slots if not part["source"]]
    if len(empty) != len(images):
        raise bad_record(
            where, f"has {counted(len(images), 'image')} for {counted(len(empty), 'placeholder')}"
        )
    for part, image in zip(empty, images, strict=True):
        part["source"] = image
    found = [parse_image(where, part.pop("source"), folder) for part in slots]
    for turn in turns:
        parts = turn["content"]
        if all(part["type"] == "text" for part in parts) and (len(parts) < 2 or turn["role"] == "tool"):
            turn["content"] = "\n".join(part["text"] for part in parts)
    return Chat(where, turns, variables, found)


def _turn(where: str, raw: dict[str, Any], has_placeholders: bool) -> Turn:
    """Its content is still a list of parts."""
    given = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    role = role_of(raw)
    content = given.get("content", given.get("value", given.get("refusal")))
    reasoning = next((given[key] for key in REASONING_KEYS if given.get(key)), None)
    calls = listed(given.get("tool_calls") or given.get(_CALL))
    if role == _CALL:
        if isinstance(content, str) and (thought := _THOUGHT.fullmatch(content)):
            reasoning, content = thought[1].strip(), thought[2]
        tagged = _TAGGED_CALL.findall(content) if isinstance(content, str) else None
        calls, content = calls or listed(tagged or content) or [None], None
    elif role == "tool" and content is not None and not _is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None and not (calls or reasoning or given.get("images")):
        raise bad_record(where, "has a message without text", 'Give each message a "content" string.')
    parts = [{"type": "image", "source": image} for image in listed(given.get("images"))]
    for part in content if isinstance(content, list) else [content] if content is not None else ():
        parts += _parts(where, part, has_placeholders)
    turn = {"role": role, "content": parts} | {key: given[key] for key in given if key not in _OWN_KEYS}
    if calls:
        turn["tool_calls"] = [_call(where, call) for call in calls]
    return turn | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def _is_text_or_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *_IMAGE_PARTS)
    is_parts = isinstance(content, list) and all(
        isinstance(own, dict) and own.get("type") in kinds for own in content
    )
    return isinstance(content, str) or (is_parts and bool(content))


def _parts(where: str, part: Any, has_placeholders: bool) -> Iterator[dict[str, Any]]:
    if isinstance(part, dict):
        kind = str(part.get("type") or next((key for key in (*_IMAGE_PARTS, "text") if part.get(key)), None))
        if kind in _IMAGE_PARTS:
            yield {"type": "image", "source": image_source(part)}
            return
        if kind not in _TEXT_PARTS:
            remedy = "mqtui takes text and images. Give tool calls as OpenAI's API has them."
            raise bad_record(where, f"has a content part of the type {excerpt(kind)}", remedy)
        texts = (part.get(key) for key in (_TEXT_PARTS[kind], "value", "content"))
        is_empty = not any(own for key, own in part.items() if key != "type")
        part = next((text for text in texts if text is not None), "" if is_empty else None)
    if not isinstance(part, str):
        raise bad_record(where, "has a message without text", 'Give each message a "content" string.')
    first, *others = _PLACEHOLDER.split(part) if has_placeholders else [part]
    if first or not others:
        yield {"type": "text", "text": first}
    for text in others:
        yield {"type": "image", "source": None}
        if text:
            yield {"type": "text", "text": text}


def _call(where: str, call: Any) -> dict[str, Any]:
    """Templates want the arguments as a mapping, which OpenAI's API gives as a string."""
    function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise bad_record(where, 'has a tool call that is not JSON with a "name" and "arguments"')
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise bad_record(
            where, f"calls {excerpt(str(function['name']))} with arguments that are no JSON object"
        )
    plain = {"type": "function", "function": {"name": str(function["name"]), "arguments": arguments}}
    return {"id": call["id"]} | plain if call.get("id") else plain
