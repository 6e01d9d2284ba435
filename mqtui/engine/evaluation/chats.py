"""Chats as tokens, and which of those the assistant wrote."""

from collections.abc import Sequence
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from mqtui.data.chats import Chat, Turn, parts_of, turn_text
from mqtui.engine.model.processor import Processor
from mqtui.engine.model.template import apply_template
from mqtui.errors import InputError

_QUESTION_CHARACTERS = 200
_STAND_IN = "\ue000"  # of private use, so that no real turn starts or ends like it


def has_answer(chat: Chat) -> bool:
    return any(map(_is_answer, chat.turns))


def first_question(chat: Chat) -> str:
    """The start of the turn that the assistant first answers."""
    asked = list(takewhile(lambda turn: not _is_answer(turn), chat.turns))
    text = turn_text(asked[-1], "[image]").strip() if asked else ""
    return text if len(text) <= _QUESTION_CHARACTERS else f"{text[:_QUESTION_CHARACTERS]}…"


def prompt_tokens(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    rendered = apply_template(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    return list(tokenizer.encode(rendered, add_special_tokens=False))


def chat_tokens(processor: Processor, chat: Chat, length: int) -> tuple[list[int], list[int]]:
    """The first `length` tokens, and the positions among them of the assistant's turns with their endings.

    A turn is what changes when it is replaced. That holds for any template, even one that rewrites earlier
    turns or marks none.
    """
    whole, scored, tokenizer = processor.tokens(chat), set[int](), processor.tokenizer
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    for index in (index for index, turn in enumerate(chat.turns) if _is_answer(turn)):
        other = _replaced(processor, chat, index)
        start = common_prefix(whole, other)
        if start >= min(length, len(whole)):
            break
        end = len(whole) - common_prefix(whole[start:][::-1], other[start:][::-1])
        end += end < len(whole) and whole[end] in special
        for result in chat.turns[index + 1 : index + 2]:
            if result["role"] == "tool" and isinstance(result["content"], str):  # Gemma 4 puts it in the turn
                other = processor.tokens(chat.with_turn(index + 1, result | {"content": _STAND_IN}))
                end = min(end, common_prefix(whole, other))
        scored.update(range(max(start, 1), min(end, length)))
    return whole[: max(scored, default=0) + 1], sorted(scored)


def _is_answer(turn: Turn) -> bool:
    is_text = all("text" in part for part in parts_of(turn))
    return turn["role"] == "assistant" and is_text and bool(turn_text(turn).strip())


def _replaced(processor: Processor, chat: Chat, index: int) -> list[int]:
    """Some templates refuse a result without its call. Then only the call's arguments are replaced."""
    try:
        return processor.tokens(chat.with_turn(index, {"role": "assistant", "content": _STAND_IN}))
    except InputError:
        calls = [
            call | {"function": call["function"] | {"arguments": {_STAND_IN: 0}}}
            for call in chat.turns[index].get("tool_calls", ())
        ]
        if not calls:
            raise
        return processor.tokens(
            chat.with_turn(index, {"role": "assistant", "content": "", "tool_calls": calls})
        )


def first_difference(one: Sequence[int], other: Sequence[int]) -> int | None:
    """None if one is the beginning of the other."""
    shared = common_prefix(one, other)
    return shared if shared < min(len(one), len(other)) else None


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common beginning."""
    differing = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
