"""Generate with a checkpoint and with its original, and measure how far their predictions differ.

The two models are loaded one after the other, so memory need hold only one.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.comparison.figures import Scores, perplexity
from mqtui.engine.evaluation.chats import prompt_tokens
from mqtui.engine.evaluation.corpus import Sample
from mqtui.engine.evaluation.scoring import require_numbers, running, score_logits
from mqtui.engine.evaluation.smoke_models import Placement, load, placements
from mqtui.engine.evaluation.smoke_outputs import smoke_figures
from mqtui.engine.hardware.devices import Hardware, choose_hardware
from mqtui.engine.hardware.memory import Attempt, release_memory, trim_heap
from mqtui.engine.model.products import fast_products
from mqtui.engine.model.runner import generate_greedily
from mqtui.errors import InputError
from mqtui.events import Emit, Note, Progress, Stage, Token
from mqtui.preset.model import Smoke

Side = Literal["original", "quantized"]
_BLIND_PROMPT_TOKENS = 8


class _Run(NamedTuple):
    answers: list[list[int]]
    placement: Placement


class Trial:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: PreTrainedTokenizerBase | None,
        settings: Smoke,
        hardware: Hardware,
        emit: Emit,
        trust_remote_code: bool,
    ) -> None:
        self._checkpoint, self._tokenizer, self._settings = checkpoint, tokenizer, settings
        self._hardware, self._emit, self._trusted = hardware, emit, trust_remote_code
        with running(checkpoint):
            self._prompts = [self._encode(index) for index in range(len(settings.prompts))]
        self._samples: list[Sample] = []
        self._lacks_answers = False

    def result(self, original: Checkpoint | None, samples: list[Sample], own_text: bool) -> dict[str, Any]:
        """The first model's answers are scored too, unless the samples are the user's `own_text`."""
        self._samples, self._lacks_answers = list(samples), not own_text
        expected: dict[int, Tensor] = {}
        scores: dict[int, Scores] = {}

        def compare(index: int, logits: Tensor) -> None:
            sample, before = self._samples[index], expected.get(index, logits)
            if before.shape != logits.shape:
                raise InputError(
                    "The two models have different vocabularies.",
                    "Compare with the model's own original.",
                    code="vocabularies-differ",
                    options=("against",),
                )
            targets = torch.tensor([sample.rows[0][position] for position in sample.scored])
            scores[index] = score_logits(before, logits, targets)

        before = self._run("original", original, expected.__setitem__) if original else None
        after = self._run("quantized", self._checkpoint, compare)
        whole = Scores.joined(list(scores.values()))
        return smoke_figures("generator", self._samples, list(scores.values()) if before else []) | {
            "generations": [self._generation(index, before, after) for index in range(len(self._prompts))],
            "perplexity": perplexity(whole.losses) if own_text else None,
            "original_perplexity": perplexity(whole.original_losses) if own_text and before else None,
            "loader": after.placement.loader,
            "loader_reason": after.placement.reason,
        }

    def _encode(self, index: int) -> list[int]:
        if self._tokenizer:
            return prompt_tokens(self._tokenizer, self._settings.prompts[index])
        vocabulary = min(text_config(self._checkpoint.config).get("vocab_size", 64), 64)
        generator = torch.Generator().manual_seed(index)
        return torch.randint(vocabulary, (_BLIND_PROMPT_TOKENS,), generator=generator).tolist()

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _run(self, side: Side, checkpoint: Checkpoint, take: Callable[[int, Tensor], None]) -> _Run:
        """In the best place that turns out to have the memory. `take` gets each sample's logits."""
        choices = placements(checkpoint, self._hardware.device)
        for placement in choices:
            with Attempt(last=placement is choices[-1]):
                return self._run_at(placement, side, checkpoint, take)
            release_memory(placement.device)
            self._emit(Note(message=f"The {side} model ran out of memory on {placement.device}."))
        raise MemoryError  # another program has taken it since the test began

    def _run_at(
        self, placement: Placement, side: Side, checkpoint: Checkpoint, take: Callable[[int, Tensor], None]
    ) -> _Run:
        hardware = self._hardware
        if placement.device != hardware.device:
            self._emit(
                Note(message=f"The {side} model does not fit {hardware.device}, so it runs on the CPU.")
            )
            hardware = choose_hardware("cpu", emit=self._emit)
        if placement.reason:
            self._emit(Note(message=f"mqtui's own loader runs the {side} model, because {placement.reason}."))
        self._emit(Stage(message=f"Smoke test: the {side} model, loaded by {placement.loader}"))
        with running(checkpoint):
            model = load(checkpoint, placement.loader, hardware, self._trusted)
            answers = [self._generate(model, side, index) for index in range(len(self._prompts))]
            if self._lacks_answers:
                self._lacks_answers = False
                self._samples += (
                    Sample("answer", "", [prompt + answer], range(len(prompt), len(prompt + answer)))
                    for prompt, answer in zip(self._prompts, answers, strict=True)
                )
            for index, sample in enumerate(self._samples):
                logits = _predict(model, sample)
                require_numbers(checkpoint, logits)
                take(index, logits)
                del logits
                trim_heap()
                if (total := len(self._samples)) > len(answers):
                    self._emit(
                        Progress(
                            label=f"Evaluating the {side} model", done=index + 1, total=total, unit="texts"
                        )
                    )
        del model
        release_memory(placement.device)
        return _Run(answers, placement)

    def _generate(self, model: PreTrainedModel, side: Side, index: int) -> list[int]:
        trial, prompt, answer = self, self._settings.prompts[index], list[int]()

        class Listener(BaseStreamer):
            prompt_seen = False

            def put(self, value: Tensor) -> None:
                if self.prompt_seen:
                    answer.append(int(value.item()))
                    trial._emit(
                        Token(side=side, prompt=prompt, token_id=answer[-1], text=trial._decode(answer))
                    )
                self.prompt_seen = True

            def end(self) -> None:
                pass

        ids = torch.tensor([self._prompts[index]])
        generate_greedily(model, ids, max_new_tokens=self._settings.max_new_tokens, streamer=Listener())
        return answer

    def _generation(self, index: int, before: _Run | None, after: _Run) -> dict[str, Any]:
        answer, other = after.answers[index], before.answers[index] if before else None
        differing = (
            at for at, pair in enumerate(zip(other or [], answer, strict=False)) if pair[0] != pair[1]
        )
        return {
            "prompt": self._settings.prompts[index],
            "original": None if other is None else self._decode(other),
            "quantized": self._decode(answer),
            "first_difference": next(differing, None),
        }


def _predict(model: PreTrainedModel, sample: Sample) -> Tensor:
    """[scored positions, vocabulary], on the CPU."""
    row, start = torch.tensor(sample.rows, device=model.device), 1
    with fast_products(model.device, model.dtype):
        if model.config.is_encoder_decoder:
            start = sample.scored[0]
            logits: Tensor = model(input_ids=row[:, :start], labels=row[:, start:]).logits
        else:
            logits = model(input_ids=row[:, :-1], use_cache=False).logits
    return logits[0].cpu()[[position - start for position in sample.scored]]
