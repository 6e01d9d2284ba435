"""Chats as tokens, and which of those the assistant wrote."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mqtui.engine.calibration.texts import Chat, render_chat

_QUESTION_CHARACTERS = 200
_STAND_IN = "\ue000"  # of private use, so that no real turn starts or ends like it


def has_answer(chat: Chat) -> bool:
    return any(map(_is_answer, chat))


def transcript(chat: Chat) -> str:
    """A chat as it is given to a model without a chat template."""
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in chat)


def first_question(chat: Chat) -> str:
    """The start of the turn that the assistant first answers."""
    asked = list(takewhile(lambda turn: not _is_answer(turn), chat))
    text = asked[-1]["content"].strip() if asked else ""
    return text if len(text) <= _QUESTION_CHARACTERS else f"{text[:_QUESTION_CHARACTERS]}…"


def prompt_tokens(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    rendered = render_prompt(tokenizer, [{"role": "user", "content": prompt}])
    return list(tokenizer.encode(rendered, add_special_tokens=False))


def render_prompt(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str:
    """Some multimodal templates take only lists of parts, and drop a plain string without an error."""
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    text = str(render(chat))
    if chat[-1]["content"].strip() not in text:
        parts: Chat = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in chat]
        with suppress(TemplateError, TypeError):
            in_parts = str(render(parts))
            return in_parts if chat[-1]["content"].strip() in in_parts else text
    return text


def chat_tokens(
    tokenizer: PreTrainedTokenizerBase, where: str, chat: Chat, length: int
) -> tuple[list[int], list[int]]:
    """The first `length` tokens, and the positions among them of the assistant's turns with their endings.

    A turn is what changes when it is replaced. That holds for any template, even one that rewrites earlier
    turns or marks none.
    """
    whole, scored = _tokens(tokenizer, where, chat), set[int]()
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    for index in (index for index, turn in enumerate(chat) if _is_answer(turn)):
        stand_in = {"role": "assistant", "content": _STAND_IN}
        other = _tokens(tokenizer, where, [*chat[:index], stand_in, *chat[index + 1 :]])
        start = common_prefix(whole, other)
        if start >= min(length, len(whole)):
            break
        end = len(whole) - common_prefix(whole[start:][::-1], other[start:][::-1])
        end += end < len(whole) and whole[end] in special
        scored.update(range(max(start, 1), min(end, length)))
    return whole[: max(scored, default=0) + 1], sorted(scored)


def _is_answer(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or turn.get("tool_calls"))


def _tokens(tokenizer: PreTrainedTokenizerBase, where: str, chat: Chat) -> list[int]:
    text = render_chat(where, chat, tokenizer) if tokenizer.chat_template else transcript(chat)
    return list(tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"])


def first_difference(one: Sequence[int], other: Sequence[int]) -> int | None:
    """None if one is the beginning of the other."""
    shared = common_prefix(one, other)
    return shared if shared < min(len(one), len(other)) else None


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common beginning."""
    differing = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
