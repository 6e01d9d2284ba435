"""What we write into each row of self-sampled text, so that the rows cover what a model is used for.

Left to itself a model seldom writes code, and never the start of its own chat template. Yet a model can be
ten times as sensitive there.
"""

import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import cycle, islice
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

# Each {} takes a random word of the vocabulary, which spreads the rows over topics.
_REQUESTS = (
    "Explain {}",
    "Write a function that {}",
    "How do I {}",
    "Write a story about {}",
    "Solve this problem. A {}",
    "Summarize this: {}",
    "I need advice on {}",
    "What is the difference between {}",
)
_CODE = (
    "import os\nimport re\n\n\nclass {}",
    "#include <stdio.h>\n\nstatic int {}",
    'def {}(self, value):\n        """',
    "export function {}",
    "# Copyright 2019. All rights reserved.\n\nfrom {}",
    "public class {}",
)
_DOCUMENTS = ("{} was", "The {}", "# {}\n\n", "In 19", "Abstract: {}", '"{}')
# Each tool's name, description and parameter, a request that needs it, and how its result starts.
_TOOLS = (
    ("search", "Search the web.", "query", "Find recent news about {}.", '{{"results": [{{"title": "'),
    ("read_file", "Read a text file.", "path", "What does the file {} do?", "import"),
    ("get_order", "Look up an order.", "item", "Has my {} shipped yet?", '{{"item": "{}", "'),
    ("run_command", "Run a shell command.", "command", "Run {} and tell me why it fails.", "Error:"),
    ("define", "Look up a word.", "word", "What does {} mean?", "{} ("),
)
_REQUEST_TOKENS, _ANSWER_TOKENS, _RESULT_TOKENS = 32, 160, 24
_MARK = "\ue000"  # of private use, so that no template holds it
# Some templates state the date, which would change the text from day to day.
_TODAY, _DAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)"""), date(2026, 1, 1)


class Turn(NamedTuple):
    given: Sequence[int]
    most: int
    """How many tokens the model may then write."""


@dataclass(frozen=True)
class Script:
    turns: Sequence[Turn]
    endings: frozenset[int] = frozenset()
    """Tokens with which the model ends its turn. It goes on freely after the last turn."""

    def reader(self) -> Callable[[int], int]:
        """Takes the model's draw for each position in turn, and gives the token that stands there."""
        turns, given, room = deque(self.turns), deque[int](), 0

        def token(drawn: int) -> int:
            nonlocal room
            if not given and turns and (room == 0 or drawn in self.endings):
                given.extend(turns[0].given)
                room = turns.popleft().most
            if given:
                return given.popleft()
            room -= 1
            return drawn

        return token


def write_scripts(
    tokenizer: PreTrainedTokenizerBase, vocabulary: int, shape: tuple[int, int], seed: int
) -> list[Script]:
    """The kinds of row take turns, so that any part of the text is as mixed as the whole."""
    writer = _Writer(tokenizer, vocabulary, shape[1], seed)
    anything, chats, documents = writer.anything(), writer.chats(), writer.texts(_DOCUMENTS)
    kinds = (anything, chats, writer.texts(_CODE), documents, chats, anything, documents)
    return [next(kind, None) or next(anything) for kind in islice(cycle(kinds), shape[0])]


def chat_opening_tokens(tokenizer: PreTrainedTokenizerBase) -> int:
    """How many tokens the chat template puts before the first request."""
    frame = _frame(tokenizer)
    return len(tokenizer.encode(frame[0], add_special_tokens=False)) if frame else 0


def _frame(tokenizer: PreTrainedTokenizerBase) -> list[str] | None:
    """The template's text before the first request, before an answer, and before a later request."""
    parts = _around(tokenizer, [_marked("user"), _marked("assistant"), _marked("user")], 3)
    return parts and parts[:-1]


def _reasoning_frame(tokenizer: PreTrainedTokenizerBase) -> list[str] | None:
    """The text before the request, before the reasoning, and if the template tells, before the answer."""
    answer = _marked("assistant") | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _MARK)
    if parts := _around(tokenizer, [_marked("user"), answer], 3, enable_thinking=True):
        return parts[:-1]
    # DeepSeek-R1's template drops all reasoning from a chat, and opens it when it asks for an answer.
    parts = _around(tokenizer, [_marked("user")], 1, enable_thinking=True, add_generation_prompt=True)
    return parts if parts and parts[1].rstrip().endswith("<think>") else None


def _tool_frame(tokenizer: PreTrainedTokenizerBase, tool: tuple[str, ...], listed: bool) -> list[str] | None:
    """The text before the request, the call's argument, the result, the answer and a later request."""
    (name, description, parameter), call_id = tool[:3], "call00001"  # Mistral wants nine characters
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": schema}
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {parameter: _MARK}}}
    chat = [
        _marked("user"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        _marked("tool") | {"tool_call_id": call_id, "name": name},
        _marked("assistant"),
        _marked("user"),
    ]
    parts = _around(tokenizer, chat, 5, [{"type": "function", "function": function}] if listed else None)
    return parts and parts[:-1]


def _marked(role: str) -> dict[str, Any]:
    return {"role": role, "content": _MARK}


def _around(
    tokenizer: PreTrainedTokenizerBase, chat: list[dict[str, Any]], marks: int, tools: Any = None, **more: Any
) -> list[str] | None:
    """The template's text around the chat's marks, if it keeps them all."""
    if not tokenizer.chat_template:
        return None
    try:
        template = tokenizer.get_chat_template(tools=tools)
        template = _TODAY.sub(lambda call: repr(_DAY.strftime(call[2])), template)
        text = tokenizer.apply_chat_template(chat, tools, chat_template=template, tokenize=False, **more)
    except (TemplateError, TypeError, ValueError):  # it wants another kind of chat
        return None
    parts = str(text).split(_MARK)
    return parts if len(parts) == marks + 1 else None


class _Writer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, length: int, seed: int) -> None:
        self._tokenizer, self._vocabulary, self._length = tokenizer, vocabulary, length
        self._random = random.Random(seed)
        added = tokenizer.added_tokens_decoder
        self._special = frozenset((*tokenizer.all_special_ids, *(at for at in added if added[at].special)))
        self._ordinary = sorted(
            at for at in {*tokenizer.get_vocab().values()} - self._special if at < vocabulary
        )
        self._lead = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]

    def anything(self) -> Iterator[Script]:
        while True:
            yield Script([Turn([*self._lead, self._random.choice(self._ordinary)], self._length)])

    def texts(self, openings: Sequence[str]) -> Iterator[Script]:
        for opening in cycle(openings):
            if given := self._tokens(opening.format(self._word())):
                yield Script([Turn([*self._lead, *given], self._length)])
            else:
                return

    def chats(self) -> Iterator[Script]:
        """Where the template has them, a third have reasoning and a third a tool call."""
        plain = self._plain_chats()
        for kind in cycle((plain, self._reasoned_chats(), self._tool_chats())):
            if not (script := next(kind, None) or next(plain, None)):
                return
            yield script

    def _plain_chats(self) -> Iterator[Script]:
        """None without a template, or if that would take up most of a row."""
        frame = _frame(self._tokenizer)
        if not frame or not self._fits(frame[0]):
            return
        start, to_answer, to_request = frame
        answering = Turn(self._tokens(to_answer), _ANSWER_TOKENS)
        asking = Turn(self._tokens(to_request), _REQUEST_TOKENS)
        later = list(islice(cycle((answering, asking)), self._length))
        for request in cycle(_REQUESTS):
            first = Turn(self._tokens(start + request.format(self._word())), _REQUEST_TOKENS)
            yield Script([first, *later], self._special)

    def _reasoned_chats(self) -> Iterator[Script]:
        """Reasoning that is not over after a third of the row is cut short, so that an answer follows."""
        frame = _reasoning_frame(self._tokenizer)
        if not frame or not self._fits(frame[0]):
            return
        later = [Turn(self._tokens(text), self._length // 3) for text in frame[1:]]
        for request in cycle(_REQUESTS):
            first = Turn(self._tokens(frame[0] + request.format(self._word())), _REQUEST_TOKENS // 2)
            yield self._script(first, *later)

    def _tool_chats(self) -> Iterator[Script]:
        """We write the call, and the model its result and the answer. A short row lists no tools."""
        for tool in cycle(_TOOLS):
            frames = (_tool_frame(self._tokenizer, tool, listed) for listed in (True, False))
            frame = next((own for own in frames if own and self._fits("".join(own[:3]), 0.6)), None)
            if not frame:
                return
            start, to_argument, to_result, to_answer, to_request = frame
            word = self._word()
            given = start + tool[3].format(word) + to_argument + word + to_result + tool[4].format(word)
            yield self._script(
                Turn(self._tokens(given), max(_RESULT_TOKENS, self._length // 8)),
                Turn(self._tokens(to_answer), _ANSWER_TOKENS),
                Turn(self._tokens(to_request), _REQUEST_TOKENS),
            )

    def _script(self, first: Turn, *later: Turn) -> Script:
        """Tokens such as `</think>` end a turn too, though tokenizers do not count them as special."""
        added = self._tokenizer.added_tokens_decoder.keys()
        closing = added & {token for turn in later for token in turn.given}
        words = {token for token in closing if str(self._tokenizer.decode([token])).strip()}
        return Script([first, *later], self._special | words)

    def _fits(self, opening: str, share: float = 0.75) -> bool:
        return 0 < len(self._tokens(opening)) <= share * self._length

    def _word(self) -> str:
        """Half of a large vocabulary is pieces of words and other alphabets, so a few draws are made."""
        drawn = self._tokenizer.batch_decode(
            [[token] for token in self._random.choices(self._ordinary, k=16)]
        )
        return next((word for word in drawn if word[:1] == " " and word[1:].isalpha()), drawn[0]).strip()

    def _tokens(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return [token for token in tokens if token < self._vocabulary]
