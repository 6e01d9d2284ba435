"""A chat with a checkpoint, and optionally with its original too. Each is loaded once."""

from collections.abc import Mapping
from contextlib import ExitStack
from threading import Event

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.context import RunContext
from mqtui.engine.evaluation.chats import first_difference
from mqtui.engine.evaluation.conversation import Conversation
from mqtui.engine.evaluation.obstacles import why_not_runnable
from mqtui.engine.evaluation.placement import fits, placements
from mqtui.engine.evaluation.scoring import running
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.hardware.devices import Hardware, choose_hardware
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.runner import Runner
from mqtui.errors import InputError
from mqtui.events import Note, Side, Stage, Token
from mqtui.formats.ggml import GGML_TYPES
from mqtui.plan.memory import Footprint
from mqtui.text import counted, names_text, size_text
from mqtui.verification.figures import Generation
from mqtui_kernels.ggml import GGML_CODECS


class Chat:
    """Every model gets the same messages, and sees only its own answers."""

    def __init__(
        self,
        checkpoints: Mapping[Side, Checkpoint],
        system: str | None,
        max_new_tokens: int,
        context: RunContext,
        stack: ExitStack,
    ) -> None:
        """The first model gets the best memory. `stack` unloads them all."""
        self._context, self._emit, self._stack = context, context.emit, stack
        self._max_new_tokens = max_new_tokens
        self._conversations: dict[Side, Conversation] = {}
        for checkpoint in checkpoints.values():
            _require_generator(checkpoint, context.trust_remote_code)
        for side, checkpoint in checkpoints.items():
            with running(checkpoint):
                tokenizer = load_tokenizer(checkpoint, context.trust_remote_code)
            if not (tokenizer.chat_template or self._conversations):
                self._emit(
                    Note(message="The model has no chat template, so it may not answer as an assistant.")
                )
            self._conversations[side] = Conversation(
                self._load(checkpoint), tokenizer, system, max_new_tokens
            )

    def say(self, text: str, stop: Event) -> Generation:
        """Raises before any model answers, if one of them cannot take the message."""
        prompts = {side: own.prompt_for(text) for side, own in self._conversations.items()}
        if omitted := max(omitted for _, omitted in prompts.values()):
            oldest = "message is" if omitted == 2 else f"{omitted // 2} messages are"
            self._emit(
                Note(message=f"The conversation has outgrown the context, so your oldest {oldest} forgotten.")
            )
        answers = {side: self._reply(side, text, prompt, stop) for side, (prompt, _) in prompts.items()}
        texts = {side: self._conversations[side].text_of(tokens) for side, tokens in answers.items()}
        return Generation(
            prompt=text,
            quantized=texts["quantized"],
            original=texts.get("original"),
            first_difference=first_difference(answers["quantized"], answers.get("original", [])),
        )

    def clear(self) -> None:
        for conversation in self._conversations.values():
            conversation.turns = []

    def _reply(self, side: Side, text: str, prompt: list[int], stop: Event) -> list[int]:
        def report(token: int, so_far: str) -> None:
            self._emit(Token(side=side, prompt=text, token_id=token, text=so_far))

        conversation = self._conversations[side]
        tokens = conversation.reply(text, stop, report)
        if len(tokens) == conversation.limit_for(prompt) and not conversation.has_ended(tokens):
            is_full = len(tokens) < self._max_new_tokens
            reason = ", as the context is full" if is_full else ""
            message = f"The answer was cut at {counted(len(tokens), 'token')}{reason}."
            self._emit(Note(message=message, options=() if is_full else ("max_new_tokens",)))
        return tokens

    def _load(self, checkpoint: Checkpoint) -> Runner:
        """In the best memory that has room. Without any, the weights are read whenever they are needed."""
        self._emit(Stage(message=f"Loading {checkpoint.short_name}"))
        downloads = Downloads(checkpoint.source, checkpoint.shards, None, self._emit)
        self._stack.callback(downloads.close, keep_files=True)
        for shard in checkpoint.shards:
            downloads.path(shard)
        chosen = self._context.hardware
        whole = (own.device for own in placements(checkpoint, chosen.device) if not own.is_streamed)
        for device in dict.fromkeys(whole):
            hardware = chosen if device == chosen.device else choose_hardware("cpu", emit=self._emit)
            if hardware is not chosen:
                self._emit(
                    Note(message=f"{checkpoint.short_name} runs on the CPU: {chosen.device} is too small.")
                )
            with Attempt(last=False), running(checkpoint):
                return self._runner(checkpoint, hardware, resident=True)
            release_memory(device)
        needed = size_text(Footprint.of(checkpoint).running_bytes())
        message = (
            f"{checkpoint.short_name} needs {needed} of memory, which is not free. It is read from disk for "
            "every token, so it answers very slowly."
        )
        self._emit(Note(message=message, severity="warning"))
        with running(checkpoint):
            return self._runner(checkpoint, chosen, resident=False)

    def _runner(self, checkpoint: Checkpoint, hardware: Hardware, resident: bool) -> Runner:
        runner = Runner(
            Reader(checkpoint, hardware.backend, hardware.device), self._context.trust_remote_code
        )
        if resident:
            runner.load_all(packed := not fits(checkpoint, hardware.device))
            types = {tensor.dtype for tensor in checkpoint.tensors.values()} & GGML_TYPES.keys()
            if packed and (slow := sorted(types - GGML_CODECS.keys())):
                message = (
                    f"{checkpoint.short_name} fits only while packed, and mqtui has no kernel for "
                    f"{names_text(slow)}, so it answers very slowly. llama.cpp runs it far faster."
                )
                self._emit(Note(message=message, severity="warning"))
        return self._stack.enter_context(runner)


def _require_generator(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    if obstacle := why_not_runnable(checkpoint, trust_remote_code):
        raise InputError(
            f"{checkpoint.name} cannot chat: {obstacle.reason}.",
            "Trust its code if you know its source." if obstacle.options else "Choose a chat model.",
            code="cannot-chat",
            where=checkpoint.name,
            options=obstacle.options,
        )
    if (task_type := task_type_of(checkpoint)) != "generator":
        raise InputError(
            f"{checkpoint.name} is not a chat model: {task_type}s generate no text.",
            "`mqtui compare` measures its outputs against the original's.",
            code="cannot-chat",
            where=checkpoint.name,
        )
