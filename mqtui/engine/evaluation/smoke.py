"""The smoke test: load a checkpoint as its users will, generate with it, and compare it with its original.

The two models are loaded one after the other, so memory has to hold only one. A model that is too large
even so is scored one block at a time, and generates nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.checkpoint.tasks import has_tower
from mqtui.comparison.figures import Scores, figures_of
from mqtui.engine.context import RunContext
from mqtui.engine.evaluation.chats import first_difference, prompt_tokens
from mqtui.engine.evaluation.compatibility import require_same_tokens
from mqtui.engine.evaluation.corpus import Chunker, Sample, text_id
from mqtui.engine.evaluation.obstacles import Obstacle, check_comparison, why_no_room, why_not_runnable
from mqtui.engine.evaluation.picture import PROMPT, PictureTest
from mqtui.engine.evaluation.placement import Placement, load_whole, placements
from mqtui.engine.evaluation.scoring import (
    answer,
    batches_of,
    logits_of,
    outputs_of,
    predict,
    running,
    score_outputs,
)
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.hardware.devices import choose_hardware, reads_fp8
from mqtui.engine.hardware.memory import Attempt, release_memory, trim_heap
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.processor import Processor
from mqtui.engine.model.runner import Runner, generate_greedily
from mqtui.engine.steps import TESTING
from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.events import Note, Progress, Side, Stage, Token
from mqtui.plan.memory import Footprint
from mqtui.preset.model import Smoke
from mqtui.verification.figures import Generation, SmokeResult, requires_kl
from mqtui.verification.schemes import weights_of

_TOKENS, _SEQUENCE_TOKENS = 2048, 192  # of the default text
_LARGE_BYTES = 4e9  # on a CPU, a larger model gets half as many tokens
_RANDOM_PROMPT_TOKENS = 8
_UNUSABLE_TOKENIZER = ("unknown-tokenizer", "tokenizer-unusable")


class UserText(NamedTuple):
    path: Path
    tokens: int


def smoke_test(
    checkpoint: Checkpoint,
    original: Checkpoint | None,
    settings: Smoke,
    context: RunContext,
    text: UserText | None = None,
) -> SmokeResult:
    """Compare on `text` if it is given, and otherwise on the original's answers and some of the default text.

    It raises above `max_kl`, and where a `max_kl` that the user gave cannot be checked.
    """
    if context.hardware.device.type == "mps" and any(map(reads_fp8, filter(None, (checkpoint, original)))):
        context = replace(context, hardware=choose_hardware("mps", emit=context.emit, fp8=True))
    device = context.hardware.device
    skipped = why_not_runnable(checkpoint, context.trust_remote_code)
    if not skipped:
        only_generates = task_type_of(checkpoint) == "generator" and not (original or text)
        skipped = why_no_room(checkpoint, device, only_generates)
    no_comparison = check_comparison(checkpoint, original, settings, device, skipped)
    if no_comparison and (skipped or original):
        context.emit(no_comparison)
    if skipped:
        return SmokeResult(skipped=skipped.reason)
    test = _SmokeTest(checkpoint, None if no_comparison else original, settings, context, text)
    remedy = "Close other programs, use shorter prompts or choose another device."
    with context.hardware.in_use(remedy, "device"):
        result = test.run()
    result.require_within(settings.kl_limit)
    return result


class _SmokeTest:
    def __init__(
        self,
        checkpoint: Checkpoint,
        original: Checkpoint | None,
        settings: Smoke,
        context: RunContext,
        text: UserText | None,
    ) -> None:
        self._checkpoint, self._original, self._settings, self._text = checkpoint, original, settings, text
        self._context, self._emit, self._task_type = context, context.emit, task_type_of(checkpoint)
        self._generates = self._task_type == "generator"
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._is_streamed = not self._generates
        self._samples: list[Sample] = []
        self._answers: dict[Side, list[list[int]]] = {}
        self._expected: dict[int, Tensor] = {}
        self._scores: dict[int, Scores] = {}
        self._picture: PictureTest | None = None

    def run(self) -> SmokeResult:
        first = None
        try:
            self._load_text()
            first = self._run("original" if self._original else "quantized")
            placement = self._run("quantized") if self._original else first
        except MqtuiError as error:
            is_required = self._text or requires_kl(self._settings) or error.code == "predicts-nan"
            is_unsupported = (self._is_streamed and not first) or error.code == "unknown-experts"
            if is_required or not is_unsupported:
                raise
            # Some models take more than text, or cannot run in blocks. Then the output is not at fault.
            obstacle = Obstacle(error.problems[0].cause.removesuffix("."))
            self._emit(obstacle.warning("is skipped"))
            return SmokeResult(skipped=obstacle.reason)
        return self._result(placement)

    def _warn(self, message: str) -> None:
        self._emit(Note(message=message, severity="warning"))

    def _load_text(self) -> None:
        """A generator can do without the default text, and even without a tokenizer."""
        try:
            self._tokenizer = load_tokenizer(self._checkpoint, self._context.trust_remote_code)
            processor = Processor(self._checkpoint, self._tokenizer, self._context.trust_remote_code)
            if has_tower(self._checkpoint):
                self._picture = PictureTest(processor, self._settings.max_new_tokens, self._emit)
            if self._text or not self._generates or self._original:
                self._samples = self._cut_text(processor)
        except InputError as error:
            if self._text or not self._generates or error.code in _UNUSABLE_TOKENIZER:
                problems = (replace(own, options=own.options and ("text",)) for own in error.problems)
                raise InputError.of(problems) from None
            if self._tokenizer:
                self._warn(f"Only the answers are scored. Of the default text, {error.problems[0].cause}")
            else:
                self._warn("There is no tokenizer, so the prompts are random token ids.")

    def _cut_text(self, processor: Processor) -> list[Sample]:
        with running(self._checkpoint):
            chunker = Chunker(processor, self._task_type, lambda _: None)
        if self._text:
            return chunker.corpus([str(self._text.path.absolute())], self._text.tokens).samples
        is_large = Footprint.of(self._checkpoint).dense_bytes > _LARGE_BYTES
        tokens = _TOKENS // 2 if is_large and self._context.hardware.device.type != "cuda" else _TOKENS
        chunker.sequence_length = min(_SEQUENCE_TOKENS, chunker.context)
        return chunker.corpus((), None, tokens).samples

    def _run(self, side: Side) -> Placement:
        """Run one of the models, in the best place that turns out to have the memory."""
        checkpoint = self._original if self._original and side == "original" else self._checkpoint
        choices = placements(checkpoint, self._context.hardware.device)
        if not self._samples:  # there is only generating to do
            choices.sort(key=lambda placement: placement.is_streamed)
        for placement in choices:
            with Attempt(last=placement is choices[-1]) as attempt, running(checkpoint):
                self._run_at(placement, side, checkpoint)
            release_memory(placement.device)
            if not attempt.ran_out:
                return placement
            self._emit(Note(message=f"The {side} model ran out of memory on {placement.device}."))
        raise MemoryError  # another program has taken it since the test began

    def _run_at(self, placement: Placement, side: Side, checkpoint: Checkpoint) -> None:
        hardware, trust_remote_code = self._context.hardware, self._context.trust_remote_code
        if placement.device != hardware.device:
            self._emit(
                Note(message=f"The {side} model does not fit {hardware.device}, so it runs on the CPU.")
            )
            hardware = choose_hardware("cpu", emit=self._emit)
        if placement.reason:
            self._emit(Note(message=f"mqtui's own loader runs the {side} model, because {placement.reason}."))
        self._emit(Stage(message=f"Smoke test: the {side} model, loaded by {placement.loader}"))
        reader = Reader(checkpoint, hardware.backend, hardware.device)
        self._is_streamed = placement.is_streamed
        if not placement.is_streamed:
            model = load_whole(reader, placement.loader, trust_remote_code)
            self._generate(model, side)
            singly = [[index] for index in range(len(self._samples))]  # logits take too much memory to batch
            self._evaluate(side, singly, partial(predict, model, checkpoint))
            if self._picture:
                self._picture.run(side, partial(predict, model, checkpoint), model)
        elif self._samples:
            with Runner(reader, trust_remote_code, to_generate=self._generates) as runner:
                self._evaluate(
                    side, batches_of(self._samples, hardware.device), partial(self._streamed, runner)
                )
                if self._picture:
                    self._picture.run(side, partial(self._streamed, runner))
        else:
            cause = f"{checkpoint.name} is too large to generate here, and there is no text to score."
            raise JobError(cause, "Close other programs.", code="out-of-memory")

    def _streamed(self, runner: Runner, batch: Sequence[Sample]) -> list[Tensor]:
        outputs = outputs_of(runner, self._task_type, batch)
        return [logits_of(runner, hidden).cpu() for hidden in outputs] if self._generates else outputs

    def _generate(self, model: PreTrainedModel, side: Side) -> None:
        """The first model's answers join the samples, unless those are the user's own text."""
        generate, answers, samples = partial(generate_greedily, model), [], []
        for index, prompt in enumerate(self._settings.prompts):
            asked, report = self._encode(prompt, index), partial(self._report_token, side, prompt)
            answers.append(answer(generate, asked, self._settings.max_new_tokens, report))
            row = asked + answers[-1]
            samples.append(Sample("answer", "", [row], range(len(asked), len(row))))
        if not (self._answers or self._expected or self._text):
            self._samples += samples
        self._answers[side] = answers

    def _evaluate(
        self, side: Side, batches: list[list[int]], outputs: Callable[[Sequence[Sample]], list[Tensor]]
    ) -> None:
        done, total = 0, len(self._samples)
        for batch in batches:
            self._take(side, batch, outputs([self._samples[index] for index in batch]))
            trim_heap()
            done += len(batch)
            if total > len(self._answers.get(side, ())):
                self._emit(Progress(label=TESTING[side], done=done, total=total, unit="texts"))

    def _take(self, side: Side, batch: list[int], outputs: list[Tensor]) -> None:
        """Keep the original's outputs. Score the checkpoint's against them, or else against themselves."""
        for index, found in zip(batch, outputs, strict=True):
            if side == "original":
                self._expected[index] = found
            elif (expected := self._expected.get(index, found)).shape == found.shape or self._is_padded:
                self._scores[index] = score_outputs(self._task_type, self._samples[index], expected, found)
            else:
                raise InputError(
                    f"The two models have different {'vocabularies' if self._generates else 'outputs'}.",
                    "Compare with the model's own original.",
                    code="vocabularies-differ",
                    options=("against",),
                )

    @cached_property
    def _is_padded(self) -> bool:
        """Whether vocabularies of two sizes have the same tokens. A GGUF file's may be padded or cut."""
        checkpoint, original, trusted = self._checkpoint, self._original, self._context.trust_remote_code
        if not (original and self._generates and (checkpoint.gguf or original.gguf)):
            return False
        require_same_tokens(original, load_tokenizer(original, trusted), checkpoint, trusted, lambda _: None)
        return True

    def _encode(self, prompt: str, seed: int) -> list[int]:
        if self._tokenizer:
            return prompt_tokens(self._tokenizer, prompt)
        vocabulary = min(text_config(self._checkpoint.config).get("vocab_size", 64), 64)
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(vocabulary, (_RANDOM_PROMPT_TOKENS,), generator=generator).tolist()

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _report_token(self, side: Side, prompt: str, so_far: list[int]) -> None:
        self._emit(Token(side=side, prompt=prompt, token_id=so_far[-1], text=self._decode(so_far)))

    def _result(self, placement: Placement) -> SmokeResult:
        scores = [self._scores[index] for index in sorted(self._scores)]
        figures = figures_of(self._task_type, scores).model_dump()
        if not self._original:
            figures = {key: figures[key] for key in ("perplexity", "sequences")}
        if not self._text:  # on a model's own answers, perplexity means little
            figures |= {"perplexity": None, "original_perplexity": None}
        answers = [
            (prompt, {side: own[at] for side, own in self._answers.items()})
            for at, prompt in enumerate(self._settings.prompts)
        ]
        answers += [(PROMPT, self._picture.answers)] if self._picture else []
        return SmokeResult(
            **figures,
            **vars(weights_of(self._checkpoint)),
            tokens=sum(sample.tokens for sample in self._samples),
            text_id=text_id(self._samples),
            generations=[self._generation(*own) for own in answers if "quantized" in own[1]],
            picture=self._picture.result() if self._picture else None,
            loader=placement.loader,
            loader_reason=placement.reason,
        )

    def _generation(self, prompt: str, answers: dict[Side, list[int]]) -> Generation:
        own, other = answers["quantized"], answers.get("original", [])
        return Generation(
            prompt=prompt,
            original=self._decode(other) if "original" in answers else None,
            quantized=self._decode(own),
            first_difference=first_difference(own, other),
            cut=tuple(side for side, tokens in answers.items() if self._is_cut(tokens)),
        )

    def _is_cut(self, tokens: list[int]) -> bool:
        ends = self._tokenizer.all_special_ids if self._tokenizer else []
        return len(tokens) == self._settings.max_new_tokens and tokens[-1] not in ends
