"""Generate with a checkpoint beside its original, and measure how far their predictions differ.

The two models are loaded one after the other, so memory need hold only one.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.engine.calibration.text_files import file_records
from mqtui.engine.evaluation.smoke_models import (
    Obstacle,
    Placement,
    load,
    placements,
    running,
    shortage,
    why_not_a_generator,
)
from mqtui.engine.hardware.devices import Hardware, choose_hardware
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.hardware.rehearsal import reads_fp8
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.products import fast_products
from mqtui.errors import InputError, JobError, Problem, errors_in
from mqtui.events import Emit, Note, Progress, Stage, Token
from mqtui.preset.model import Smoke
from mqtui.verification.checks import verify
from mqtui.verification.manifest import is_gate

Side = Literal["original", "quantized"]
WINDOW_TOKENS = 512
_BLIND_PROMPT_TOKENS = 8


class TextSample(NamedTuple):
    path: Path
    max_tokens: int = 4096


class Passage(NamedTuple):
    """Tokens whose predictions are compared, and the context that comes before them."""

    context: list[int]
    targets: list[int]


@dataclass
class Outcome:
    answers: list[list[int]]
    logits: list[Tensor]
    """One [targets, vocabulary] matrix per passage."""
    placement: Placement


def require_loadable(*checkpoints: Checkpoint | None) -> None:
    """Stop at a fault that mqtui's own loader would get past, though no runtime does."""
    for checkpoint in filter(None, checkpoints):
        if faults := errors_in(verify(checkpoint, values=False).problems):
            faulty = Problem(
                "error", f"{checkpoint.name} is faulty.", code="checkpoint-faulty", where=checkpoint.name
            )
            raise JobError.of([faulty, *faults])


def smoke_test(
    checkpoint: Checkpoint,
    original: Checkpoint | None,
    settings: Smoke,
    hardware: Hardware,
    emit: Emit,
    text: TextSample | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Compare on `text` if given, otherwise on the original's answers.

    It raises above `max_kl`, and where a given `max_kl` cannot be checked.
    """
    if hardware.device.type == "mps" and any(map(reads_fp8, filter(None, (checkpoint, original)))):
        hardware = choose_hardware("mps", emit=emit, fp8=True)
    skipped = why_not_a_generator(checkpoint, trust_remote_code)
    if not skipped and not placements(checkpoint, hardware.device):
        skipped = Obstacle(shortage(checkpoint, hardware.device))
    obstacle = skipped or why_no_comparison(original, hardware.device)
    if obstacle and is_gate(settings):
        raise JobError.of([gate_unchecked(settings, obstacle)], {"skipped": obstacle.reason, "kl": None})
    if obstacle and (skipped or original):
        emit(skipping(obstacle, wholly=bool(skipped)))
    if skipped:
        return {"skipped": skipped.reason}
    trial = _Trial(checkpoint, settings, hardware, emit, text, trust_remote_code)
    with hardware.in_use("Close other programs, use shorter prompts or choose another device.", "device"):
        before = trial.run("original", original) if original and not obstacle else None
        after = trial.run("quantized", checkpoint)
    result = trial.compare(before, after)
    result.update(skipped=None, loader=after.placement.loader, loader_reason=after.placement.reason)
    if result["kl"] is not None and not result["kl"] <= settings.max_kl:
        raise JobError(
            f"The smoke test failed: KL against the original is {result['kl']:.3g}, above max_kl = "
            f"{settings.max_kl:g}. It answered {result['generations'][0]['quantized']!r}.",
            "Use more bits or a calibrated method, or raise max_kl.",
            code="kl-too-high",
            where="smoke.max_kl",
            result=result,
        )
    return result


def why_no_comparison(original: Checkpoint | None, device: torch.device) -> Obstacle | None:
    if original is None:
        return Obstacle("the original's weights are not at hand", ("against", "drop_source"))
    if not placements(original, device):
        return Obstacle(f"for the original, {shortage(original, device)}", ("device",))
    return None


def skipping(obstacle: Obstacle, wholly: bool) -> Note:
    message = f"The smoke test {'is skipped' if wholly else 'makes no comparison'}: {obstacle.reason}."
    return Note(message=message, severity="warning", options=obstacle.options)


def gate_unchecked(settings: Smoke, obstacle: Obstacle) -> Problem:
    return Problem(
        "error",
        f"max_kl = {settings.max_kl:g} cannot be checked, as the comparison is skipped: {obstacle.reason}.",
        "Remove that obstacle, or give no max_kl.",
        code="kl-not-checked",
        where="smoke.max_kl",
        options=obstacle.options,
    )


class _Trial:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Smoke,
        hardware: Hardware,
        emit: Emit,
        text: TextSample | None,
        trust_remote_code: bool,
    ) -> None:
        self._settings, self._hardware, self._emit, self._trusted = (
            settings,
            hardware,
            emit,
            trust_remote_code,
        )
        self._tokenizer: PreTrainedTokenizerBase | None = None
        try:
            self._tokenizer = load_tokenizer(checkpoint, trust_remote_code)
        except InputError:
            if text:
                raise
            emit(
                Note(
                    message="There is no tokenizer, so the prompts are random token ids.", severity="warning"
                )
            )
        config = text_config(checkpoint.config)
        with running(checkpoint):
            self._prompts = [self._encode(index, config) for index in range(len(settings.prompts))]
        self._on_text = text is not None
        self._passages = self._windows(text, config) if text else []

    def _encode(self, index: int, config: dict[str, Any]) -> list[int]:
        prompt = self._settings.prompts[index]
        if self._tokenizer is None:
            generator = torch.Generator().manual_seed(index)
            return torch.randint(
                min(config.get("vocab_size", 64), 64), (_BLIND_PROMPT_TOKENS,), generator=generator
            ).tolist()
        if not self._tokenizer.chat_template:
            return list(self._tokenizer.encode(prompt))
        chat = [{"role": "user", "content": prompt}]
        rendered = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return list(self._tokenizer.encode(str(rendered), add_special_tokens=False))

    def _windows(self, text: TextSample, config: dict[str, Any]) -> list[Passage]:
        assert self._tokenizer
        if text.path.suffix.lower() != ".txt":
            raise InputError(
                f"{text.path} is not a .txt file.",
                "Save the evaluation text as one.",
                code="data-kind",
                where=str(text.path),
                options=("text",),
            )
        # One record of the calibration reader holds more characters than `max_tokens` tokens take.
        records = file_records(text.path, text.max_tokens)
        ids = self._tokenizer.encode(records[0][1] if records else "", add_special_tokens=False)[
            : text.max_tokens
        ]
        size = min(WINDOW_TOKENS, config.get("max_position_embeddings") or WINDOW_TOKENS)
        if len(ids) < 2:
            raise InputError(
                f"{text.path} holds no text to evaluate on.",
                "Give a file with a few pages.",
                code="data-empty",
                where=str(text.path),
                options=("text",),
            )
        return [Passage(ids[at : at + 1], ids[at + 1 : at + size]) for at in range(0, len(ids) - 1, size)]

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def run(self, side: Side, checkpoint: Checkpoint) -> Outcome:
        """In the best place that turns out to have the memory."""
        choices = placements(checkpoint, self._hardware.device)
        for placement in choices:
            with Attempt(last=placement is choices[-1]):
                return self._run_at(placement, side, checkpoint)
            release_memory(placement.device)
            self._emit(Note(message=f"The {side} model ran out of memory on {placement.device}."))
        raise MemoryError  # another program has taken it since the test began

    def _run_at(self, placement: Placement, side: Side, checkpoint: Checkpoint) -> Outcome:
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
            self._passages = self._passages or list(map(Passage, self._prompts, answers))
            logits = []
            for passage in self._passages:
                logits.append(_predict(model, passage))
                if self._on_text:
                    label, total = f"Evaluating the {side} model", len(self._passages)
                    self._emit(Progress(label=label, done=len(logits), total=total, unit="windows"))
        del model
        release_memory(placement.device)
        if any(matrix.isnan().any() or matrix.isposinf().any() for matrix in logits):
            raise JobError(
                f"The smoke test failed: {checkpoint.name} predicts NaN.",
                "Verify it to find the faulty module.",
                code="predicts-nan",
                where=checkpoint.name,
            )
        return Outcome(answers, logits, placement)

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

        ids = torch.tensor([self._prompts[index]], device=model.device)
        model.generate(  # type: ignore[operator]
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=1,
            max_new_tokens=self._settings.max_new_tokens,
            streamer=Listener(),
        )
        return answer

    def compare(self, before: Outcome | None, after: Outcome) -> dict[str, Any]:
        generations = []
        for index, (prompt, answer) in enumerate(zip(self._settings.prompts, after.answers, strict=True)):
            other = before.answers[index] if before else None
            differing = (
                at for at, pair in enumerate(zip(other or [], answer, strict=False)) if pair[0] != pair[1]
            )
            generations.append(
                {
                    "prompt": prompt,
                    "original": None if other is None else self._decode(other),
                    "quantized": self._decode(answer),
                    "first_difference": next(differing, None),
                }
            )
        count = sum(len(passage.targets) for passage in self._passages)
        kl = agreement = None
        if before:
            if before.logits[0].shape != after.logits[0].shape:
                raise InputError(
                    "The two models have different vocabularies.",
                    "Compare with the model's own original.",
                    code="vocabularies-differ",
                    options=("against",),
                )
            pairs = list(zip(before.logits, after.logits, strict=True))
            kl = max(0.0, sum(_summed_kl(*pair) for pair in pairs) / count)
            agreement = sum(int((one.argmax(-1) == other.argmax(-1)).sum()) for one, other in pairs) / count
        return {
            "generations": generations,
            "tokens": count,
            "kl": kl,
            "top1_agreement": agreement,
            "perplexity": self._perplexity(after, count),
            "original_perplexity": self._perplexity(before, count),
        }

    def _perplexity(self, outcome: Outcome | None, count: int) -> float | None:
        if not (outcome and self._on_text):
            return None
        losses = (
            torch.nn.functional.cross_entropy(logits.float(), torch.tensor(passage.targets), reduction="sum")
            for logits, passage in zip(outcome.logits, self._passages, strict=True)
        )
        return math.exp(min(sum(map(float, losses)) / count, 700))


def _predict(model: PreTrainedModel, passage: Passage) -> Tensor:
    def batch(ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=model.device)

    with fast_products(model.device, model.dtype):
        if model.config.is_encoder_decoder:
            logits: Tensor = model(input_ids=batch(passage.context), labels=batch(passage.targets)).logits
        else:
            logits = model(input_ids=batch(passage.context + passage.targets[:-1])).logits
    return logits[0, -len(passage.targets) :].cpu()


def _summed_kl(original: Tensor, quantized: Tensor) -> float:
    expected, found = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    return float((expected.exp() * (expected - found).nan_to_num(nan=0.0)).sum())
