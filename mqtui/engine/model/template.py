"""Give a chat to a model's template as vLLM does."""

import inspect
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
    turns = list(map(shaped, _with_call_ids(turns) if "tool_call_id" in template else turns))
    return str(tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **options))


@lru_cache(maxsize=4)
def _content_forms(tokenizer: PreTrainedTokenizerBase, template: str) -> tuple[bool, bool]:
    """Whether it takes a string, and a list of parts. Some drop the other form without an error."""

    def takes(content: Any) -> bool:
        with suppress(*TEMPLATE_FAULTS):
            turns = [{"role": "user", "content": content}]
            text = tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False)
            return _MARK in text and "unasked" not in text  # as when it prints the whole list
        return False

    return takes(_MARK), takes([{"type": "text", "text": _MARK, "unasked": ""}])


def _with_call_ids(turns: list[Turn]) -> Iterator[Turn]:
    """A server's calls always have ids. Results without one answer the calls in order."""
    waiting: list[str] = []
    for number, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            calls = [
                {"id": f"c{number:05}{at:03}"} | call for at, call in enumerate(calls)
            ]  # Mistral's length
            turn, waiting = turn | {"tool_calls": calls}, [call["id"] for call in calls]
        elif turn["role"] == "tool" and waiting:
            turn = {"tool_call_id": waiting.pop(0)} | turn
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
