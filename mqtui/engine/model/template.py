"""Give a chat to a model's template as vLLM does."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from jinja2.defaults import DEFAULT_NAMESPACE
from transformers import PreTrainedTokenizerBase

from mqtui.data.chats import Chat, Turn, parts_of, turn_text, unpacked
from mqtui.data.records import bad_record
from mqtui.text import excerpt

TEMPLATE_FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
_MARK = "\ue000"  # of private use, so that no template holds it
_ID_LENGTH = 9  # Mistral's templates take no other, and vLLM keeps so much of the end of an id
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "conversations"}
_NOT_VARIABLES -= {"tools", "documents"}
_NOT_VARIABLES |= {"messages", "tokenizer", "turns", "template", "image", *DEFAULT_NAMESPACE}


def apply_template(
    tokenizer: PreTrainedTokenizerBase,
    turns: list[Turn],
    template: str | None = None,
    image: str = "",
    **options: Any,
) -> str:
    """`image` stands for an image where the template takes only strings. It raises `TEMPLATE_FAULTS`."""
    template = template or tokenizer.get_chat_template(tools=options.get("tools"))
    takes_strings, takes_parts = _content_forms(tokenizer, template)

    def shaped(turn: Turn) -> Turn:
        if not takes_parts:
            return turn | {"content": "\n".join(part.get("text", image) for part in parts_of(turn))}
        return turn if takes_strings or turn["role"] == "tool" else turn | {"content": parts_of(turn)}

    if "developer" not in template and any(turn["role"] == "developer" for turn in turns):
        system = [turn for turn in turns if turn["role"] in ("system", "developer")]
        joined = {"role": "system", "content": "\n\n".join(filter(None, map(turn_text, system)))}
        turns = [joined, *(turn for turn in turns if turn not in system)]
    turns = list(map(shaped, _with_call_ids(turns, template) if "tool_call_id" in template else turns))
    if any(turn.get("tool_calls") for turn in turns) and _wants_string_arguments(tokenizer, template):
        turns = list(map(_with_string_arguments, turns))

    def render(turns: list[Turn]) -> str:
        return str(tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **options))

    text, roles = render(turns), [turn["role"] for turn in turns]
    # Mistral's templates show the system prompt only while a request is the last turn, as it is in a server.
    is_answered = roles[:1] + roles[-2:] == ["system", "user", "assistant"]
    if (
        is_answered
        and turn_text(turns[0]).strip() not in text
        and text.startswith(asked := render(turns[1:-1]))
    ):
        return render(turns[:-1]) + text.removeprefix(asked)
    return text


def _tried(tokenizer: PreTrainedTokenizerBase, template: str, *turns: Turn) -> str:
    """Empty if the template refuses the turns."""
    with suppress(*TEMPLATE_FAULTS):
        return str(tokenizer.apply_chat_template(list(turns), chat_template=template, tokenize=False))
    return ""


@lru_cache(maxsize=4)
def _content_forms(tokenizer: PreTrainedTokenizerBase, template: str) -> tuple[bool, bool]:
    """Whether it takes a string, and a list of parts. Some drop the other form without an error."""

    def takes(content: Any) -> bool:
        text = _tried(tokenizer, template, {"role": "user", "content": content})
        return _MARK in text and "unasked" not in text  # as when it prints the whole list

    return takes(_MARK), takes([{"type": "text", "text": _MARK, "unasked": ""}])


@lru_cache(maxsize=4)
def _wants_string_arguments(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    """DeepSeek's templates fail on a mapping."""
    call = {"id": "0" * _ID_LENGTH, "type": "function", "function": {"name": "find", "arguments": {}}}
    request, turn = (
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    )
    takes_mappings = _tried(tokenizer, template, request, turn)
    return not takes_mappings and bool(_tried(tokenizer, template, request, _with_string_arguments(turn)))


def _with_string_arguments(turn: Turn) -> Turn:
    calls = []
    for call in turn.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls} if calls else turn


def _with_call_ids(turns: list[Turn], template: str) -> Iterator[Turn]:
    """A server's calls always have ids. Results without one answer the calls in order."""

    def fitted(id_: Any) -> Any:
        return str(id_)[-_ID_LENGTH:].zfill(_ID_LENGTH) if f"length != {_ID_LENGTH}" in template else id_

    waiting: list[str] = []
    for number, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            waiting = [fitted(call.get("id", f"c{number:05}{at:03}")) for at, call in enumerate(calls)]
            yield turn | {"tool_calls": [call | {"id": waiting[at]} for at, call in enumerate(calls)]}
        elif turn["role"] == "tool" and waiting:
            yield turn | {"tool_call_id": fitted(turn.get("tool_call_id", waiting.pop(0)))}
        else:
            yield turn


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    chat: Chat,
    template: str | None = None,
    image: str = "",
    **options: Any,
) -> str:
    try:
        template = template or tokenizer.get_chat_template(tools=chat.variables.get("tools"))
        variables = _taken(chat.variables, template, tokenizer) | options
        return apply_template(tokenizer, chat.turns, template, image, **variables)
    except TEMPLATE_FAULTS as error:
        raise bad_record(chat.where, f"is refused by the model's chat template: {error}") from None


def _taken(variables: Mapping[str, Any], template: str, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Those that the template names. A cell of a CSV file has only a string for any value."""
    names = variables.keys() - _NOT_VARIABLES - tokenizer.special_tokens_map.keys()
    taken = {name: unpacked(variables[name]) for name in names if name in template}
    truth = {"true": True, "false": False}
    return {
        name: truth.get(own.strip().lower(), own) if isinstance(own, str) else own
        for name, own in taken.items()
    }


def marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """The chat with a mark in each turn and call, and what each mark stands for.

    Templates leave out old reasoning, and the words beside a call, by design. So those get none.
    """
    marks: dict[str, str] = {}

    def mark(what: str) -> str:
        marks[text := f"{_MARK}{len(marks)}{_MARK}"] = what
        return text

    turns = []
    for number, turn in enumerate(chat.turns, 1):
        if calls := turn.get("tool_calls"):
            functions = (call["function"] for call in calls)
            named = [own | {"name": own["name"] + mark(f"a tool call in turn {number}")} for own in functions]
            calls = [call | {"function": function} for call, function in zip(calls, named, strict=True)]
            turn = turn | {"tool_calls": calls}
        elif turn_text(turn).strip():
            text, parts = mark(f"turn {number}, whose role is {excerpt(turn['role'])}"), [*parts_of(turn)]
            last = max(at for at, part in enumerate(parts) if "text" in part)
            parts[last] = parts[last] | {"text": parts[last]["text"] + text}
            turn = turn | {"content": parts[0]["text"] if isinstance(turn["content"], str) else parts}
        turns.append(turn)
    return Chat(chat.where, turns, chat.variables, chat.images), marks
