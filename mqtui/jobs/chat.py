"""A conversation with a checkpoint. It is neither queued nor kept in the history, since a person waits."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any, Literal

from pydantic import BaseModel, PrivateAttr

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.errors import InputError, Problem
from mqtui.events import Emit, Message, Note, Ready, Side
from mqtui.jobs.compare import running_faults
from mqtui.jobs.request import Request
from mqtui.text import counted
from mqtui.verification.figures import Generation
from mqtui.verification.original import chosen_original

MAX_NEW_TOKENS = 2048


class ChatResult(BaseModel, frozen=True):
    turns: list[Generation]
    problems: list[dict[str, Any]]
    """Why any message was refused."""


class _Inbox:
    """The messages that wait. A stop does not wait: it applies at once to all that was said before it."""

    def __init__(self) -> None:
        self.waiting = SimpleQueue[tuple[Message, Event]]()
        self._stop = Event()

    def put(self, message: Message) -> None:
        if message.kind == "stop":
            self._stop, stopped = Event(), self._stop
            stopped.set()
        else:
            self.waiting.put((message, self._stop))


class ChatRequest(Request[ChatResult], frozen=True):
    """It reports `Ready` whenever it has dealt with a message, and runs until it is told to end."""

    kind: Literal["chat"] = "chat"
    model: str
    revision: str | None = None
    with_original: bool = False
    against: str | None = None
    """The original, which implies `with_original`; by default the manifest's, if it needs no download."""
    system: str | None = None
    max_new_tokens: int = MAX_NEW_TOKENS
    device: str = "auto"
    backend: str = "auto"
    trust_remote_code: bool = False
    _inbox: _Inbox = PrivateAttr(default_factory=_Inbox)

    @property
    def title(self) -> str:
        return f"Chat with {Path(self.model).name}"

    def summary(self, result: ChatResult) -> str:
        return counted(len(result.turns), "turn")

    @property
    def has_original(self) -> bool:
        return self._original[0] is not None

    def tell(self, message: Message) -> None:
        self._inbox.put(message)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.model, self.revision)

    @cached_property
    def _original(self) -> tuple[Checkpoint | None, Problem | None]:
        return chosen_original(self._checkpoint, self.against)

    @property
    def _sides(self) -> dict[Side, Checkpoint]:
        if not (self.with_original or self.against):
            return {"quantized": self._checkpoint}
        original, problem = self._original
        if original is None:
            cause = f"The original of {self._checkpoint.name} is not known, or is not on this machine."
            remedy = "Name it, or chat without it."
            raise InputError(
                problem.cause if problem else cause, remedy, code="no-original", options=("against",)
            )
        return {"quantized": self._checkpoint, "original": original}

    def _check(self) -> Iterator[Problem]:
        if self.max_new_tokens < 1:
            cause, remedy = f"An answer cannot have {self.max_new_tokens:,} tokens.", "Give 1 or more."
            yield Problem("error", cause, remedy, code="number-out-of-range", options=("max_new_tokens",))
        for checkpoint in self._sides.values():
            yield from running_faults(checkpoint)
        if self.against:
            yield from filter(None, self._original[1:])

    def _perform(self, emit: Emit) -> ChatResult:
        from mqtui.engine.context import RunContext
        from mqtui.engine.evaluation.chat import Chat
        from mqtui.engine.hardware.devices import choose_hardware, reads_fp8

        sides, result = self._sides, ChatResult(turns=[], problems=[])
        hardware = choose_hardware(self.device, self.backend, emit, fp8=any(map(reads_fp8, sides.values())))
        context = RunContext(hardware, emit, trust_remote_code=self.trust_remote_code)
        remedy = "Close other programs, keep the conversation shorter or choose another device."
        with hardware.in_use(remedy, "device"), ExitStack() as stack:
            chat = Chat(sides, self.system and _unicode(self.system), self.max_new_tokens, context, stack)
            while True:
                emit(Ready(sides=tuple(sides)))
                message, stop = self._inbox.waiting.get()
                if message.kind == "end":
                    return result
                try:
                    if message.kind == "clear":
                        chat.clear()
                    else:
                        result.turns.append(chat.say(_unicode(message.text), stop))
                except InputError as error:
                    if error.code != "sequence-too-long":
                        raise
                    result.problems.append(error.problems[0].json())
                    emit(Note.of(error.problems[0]))


def _unicode(text: str) -> str:
    """No tokenizer takes the surrogates that stand for bytes which were not UTF-8."""
    return text.encode(errors="replace").decode()
