"""One model's side of a chat: its turns, which must fit its context, and the KV cache of what it has read."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from threading import Event
from typing import Any

from torch import Tensor
from transformers import DynamicCache, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mqtui.data.chats import Turn
from mqtui.engine.evaluation.chats import common_prefix
from mqtui.engine.evaluation.corpus import context_of
from mqtui.engine.evaluation.scoring import answer, running
from mqtui.engine.model.processor import transcript
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.template import TEMPLATE_FAULTS, apply_template
from mqtui.errors import InputError

_NEXT_TURN = re.compile(r"\nUser:.*|\n(U|Us|Use|User)\Z", re.DOTALL)
"""A model without a chat template goes on to write the user's turn too."""


class _Stopped(BaseException):
    """It passes through the model's code, and through the handlers of that code's failures."""


class Conversation:
    def __init__(
        self, runner: Runner, tokenizer: PreTrainedTokenizerBase, system: str | None, max_new_tokens: int
    ) -> None:
        self._runner, self._tokenizer, self._max_new_tokens = runner, tokenizer, max_new_tokens
        self._opening = [{"role": "system", "content": system}] if system else []
        self.context = context_of(runner.checkpoint)
        self.turns: list[Turn] = []
        self._cache: Any = None
        self._cached_tokens: list[int] = []
        own = runner.model.generation_config.eos_token_id
        ends = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
        self._end_tokens = [token for token in ends if token is not None]

    def prompt_for(self, text: str) -> tuple[list[int], int]:
        """The tokens to continue, and how many of the oldest turns they omit to leave room for an answer."""
        asked, room = {"role": "user", "content": text}, min(self._max_new_tokens, self.context // 4)
        for omitted in range(0, len(self.turns) + 1, 2):
            tokens = self._tokens([*self._opening, *self.turns[omitted:], asked])
            if len(tokens) + room <= self.context:
                break
        if len(tokens) >= self.context:
            cause = f"The message takes {len(tokens):,} tokens, and the model's context is {self.context:,}."
            raise InputError(cause, "Shorten it.", code="sequence-too-long")
        return tokens, omitted

    def reply(self, text: str, stop: Event, on_token: Callable[[int, str], None]) -> list[int]:
        """Answer greedily. `on_token` is given each token, with the whole text so far."""
        prompt, omitted = self.prompt_for(text)
        tokens: list[int] = []

        def take(so_far: list[int]) -> None:
            tokens[:] = so_far
            on_token(tokens[-1], self.text_of(tokens))
            if not self._tokenizer.chat_template and "\nUser:" in self._decoded(tokens):
                raise _Stopped

        def heed_stop(*_: object) -> None:
            if stop.is_set():
                raise _Stopped

        with suppress(_Stopped), running(self._runner.checkpoint), ExitStack() as hooks:
            # A large model takes minutes over a long prompt, so the user is heeded before every block.
            for module in (self._runner.model, *self._runner.blocks.values()):
                hooks.enter_context(module.register_forward_pre_hook(heed_stop))
            answer(self._generate, prompt, self.limit_for(prompt), take)
        said = [{"role": "user", "content": text}, {"role": "assistant", "content": self.text_of(tokens)}]
        self.turns = [*self.turns[omitted:], *said]
        return tokens

    def limit_for(self, prompt: list[int]) -> int:
        return min(self._max_new_tokens, self.context - len(prompt))

    def has_ended(self, tokens: list[int]) -> bool:
        return bool(tokens) and tokens[-1] in self._end_tokens

    def text_of(self, tokens: list[int]) -> str:
        """It only ever grows with more tokens, so half a character and trailing spaces are held back."""
        text = self._decoded(tokens).rstrip("\ufffd")
        return (text if self._tokenizer.chat_template else _NEXT_TURN.sub("", text)).strip()

    def _decoded(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _tokens(self, chat: list[Turn]) -> list[int]:
        tokenizer = self._tokenizer
        try:
            if tokenizer.chat_template:
                text = apply_template(tokenizer, chat, add_generation_prompt=True)
            elif self._runner.model.config.is_encoder_decoder:  # it was trained on single instructions
                text = chat[-1]["content"]
            else:
                text = f"{transcript(chat)}\n\nAssistant:"
        except TEMPLATE_FAULTS as error:
            raise InputError(
                f"The model's chat template refuses this conversation: {error}.",
                "Leave out the system prompt." if self._opening else "Check the template.",
                code="chat-refused",
                options=("system",) if self._opening else (),
            ) from None
        return list(
            tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
        )

    def _generate(self, prompts: Tensor, **options: Any) -> Tensor:
        """An answer that is stopped leaves the cache half updated, so only a finished one keeps it."""
        cache, self._cache = self._reusable_cache(prompts[0].tolist()), None
        options |= {} if cache is None else {"past_key_values": cache}
        output: Any = self._runner.generate(
            prompts, return_dict_in_generate=True, eos_token_id=self._end_tokens or None, **options
        )
        self._cache, self._cached_tokens = output.get("past_key_values"), output.sequences[0, :-1].tolist()
        return output.sequences  # type: ignore[no-any-return]

    def _reusable_cache(self, prompt: list[int]) -> DynamicCache | None:
        """The cache of the prompt's start. A template may rewrite old turns, so tokens are compared."""
        cache = self._cache
        if type(cache) is not DynamicCache or not (shared := common_prefix(self._cached_tokens, prompt[:-1])):
            return None
        excess = len(self._cached_tokens) - shared
        # A sliding window can go on but not go back, and not every recurrent layer takes several tokens.
        kinds = {DynamicLayer} if excess else {DynamicLayer, DynamicSlidingWindowLayer}
        if not set(map(type, cache.layers)) <= kinds:
            return None
        if excess:
            cache.crop(-excess)
        return cache
