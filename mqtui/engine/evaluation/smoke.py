"""A short run of a checkpoint beside its original, to see that it works and about how well."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.comparison.options import DEFAULT_TEXT
from mqtui.comparison.result import Purpose
from mqtui.engine.calibration.text_files import file_records
from mqtui.engine.evaluation.corpus import RERANKER_FACTOR, WINDOW_TOKENS, Cutter, Sample
from mqtui.engine.evaluation.documents import Documents
from mqtui.engine.evaluation.purpose import Obstacle, purpose_of, why_not_runnable
from mqtui.engine.evaluation.scoring import running
from mqtui.engine.evaluation.smoke_models import OWN, placements, shortage
from mqtui.engine.evaluation.smoke_outputs import all_outputs, compared, smoke_figures
from mqtui.engine.evaluation.smoke_trial import Trial
from mqtui.engine.hardware.devices import Hardware, choose_hardware
from mqtui.engine.hardware.rehearsal import reads_fp8
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.errors import InputError, JobError, MqtuiError, Problem, errors_in
from mqtui.events import Emit, Note
from mqtui.plan.memory import Footprint
from mqtui.preset.model import Smoke
from mqtui.verification.checks import verify
from mqtui.verification.manifest import is_gate, require_within_max_kl

_TOKENS, _SEQUENCE_TOKENS = 2048, 192  # of the default text
_LARGE_BYTES = 4e9  # on a CPU, a larger model gets half as many tokens
_LEAST_AGREEMENT = 0.9  # of cosines or ranks, below which there is a warning


class TextSample(NamedTuple):
    path: Path
    max_tokens: int = 4096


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
    answers_only: bool = False,
) -> dict[str, Any]:
    """Compare on `text` if given, otherwise on the original's answers and the beginning of the default text.

    It raises above `max_kl`, and where a given `max_kl` cannot be checked.
    """
    if hardware.device.type == "mps" and any(map(reads_fp8, filter(None, (checkpoint, original)))):
        hardware = choose_hardware("mps", emit=emit, fp8=True)
    skipped = why_not_runnable(checkpoint, trust_remote_code) or _why_no_room(checkpoint, hardware.device)
    obstacle = skipped or why_no_comparison(original, hardware.device)
    if is_gate(settings) and (unchecked := obstacle or why_no_kl(checkpoint)):
        raise JobError.of([gate_unchecked(settings, unchecked)], {"skipped": unchecked.reason, "kl": None})
    if obstacle and (skipped or original):
        emit(skipping(obstacle, wholly=bool(skipped)))
    if skipped:
        return {"skipped": skipped.reason}
    test = _Test(
        checkpoint, None if obstacle else original, settings, hardware, emit, text, trust_remote_code
    )
    with hardware.in_use("Close other programs, use shorter prompts or choose another device.", "device"):
        result = test.of_generator(answers_only) if test.purpose == "generator" else test.of_outputs()
    require_within_max_kl(settings, result)
    return result


def why_no_comparison(original: Checkpoint | None, device: torch.device) -> Obstacle | None:
    if original is None:
        return Obstacle("the original's weights are not at hand", ("against", "drop_source"))
    if obstacle := _why_no_room(original, device):
        return Obstacle(f"for the original, {obstacle.reason}", ("device",))
    return None


def why_no_kl(checkpoint: Checkpoint) -> Obstacle | None:
    if purpose_of(checkpoint) in ("generator", "classifier"):
        return None
    return Obstacle("the model's outputs are not probabilities, so they have no KL")


def skipping(obstacle: Obstacle, wholly: bool) -> Note:
    message = f"The smoke test {'is skipped' if wholly else 'makes no comparison'}: {obstacle.reason}."
    return Note(message=message, severity="warning", options=obstacle.options)


def gate_unchecked(settings: Smoke, obstacle: Obstacle) -> Problem:
    return Problem(
        "error",
        f"max_kl = {settings.max_kl:g} cannot be checked, as {obstacle.reason}.",
        "Remove that obstacle, or give no max_kl.",
        code="kl-not-checked",
        where="smoke.max_kl",
        options=obstacle.options,
    )


def _why_no_room(checkpoint: Checkpoint, device: torch.device) -> Obstacle | None:
    """Only generating needs the whole model at once."""
    if purpose_of(checkpoint) == "generator" and not placements(checkpoint, device):
        return Obstacle(shortage(checkpoint, device))
    return None


class _Test:
    def __init__(
        self,
        checkpoint: Checkpoint,
        original: Checkpoint | None,
        settings: Smoke,
        hardware: Hardware,
        emit: Emit,
        text: TextSample | None,
        trust_remote_code: bool,
    ) -> None:
        self._checkpoint, self._original, self._settings, self._text = checkpoint, original, settings, text
        self._hardware, self._emit, self._trusted = hardware, emit, trust_remote_code
        self.purpose: Purpose = purpose_of(checkpoint)

    def of_generator(self, answers_only: bool) -> dict[str, Any]:
        tokenizer, samples = None, []
        try:
            tokenizer = load_tokenizer(self._checkpoint, self._trusted)
        except InputError:
            if self._text:
                raise
            self._warn("There is no tokenizer, so the prompts are random token ids.")
        if tokenizer and (self._text or (self._original and not answers_only)):
            samples = self._samples(tokenizer)
        trial = Trial(self._checkpoint, tokenizer, self._settings, self._hardware, self._emit, self._trusted)
        return trial.result(self._original, samples, own_text=bool(self._text)) | {"skipped": None}

    def of_outputs(self) -> dict[str, Any]:
        """Some such models take more than text. An original that does not run is no fault of the output."""
        machine = self._hardware, self._emit, self._trusted
        try:
            samples = self._samples(load_tokenizer(self._checkpoint, self._trusted))
            if self._original:
                expected = all_outputs("original", self._original, self.purpose, samples, *machine)
            else:
                all_outputs("quantized", self._checkpoint, self.purpose, samples, *machine)
        except MqtuiError as error:
            if self._text or is_gate(self._settings) or error.code == "predicts-nan":
                raise
            obstacle = Obstacle(error.problems[0].cause.removesuffix("."))
            self._emit(skipping(obstacle, wholly=True))
            return {"skipped": obstacle.reason}
        scores = []
        if self._original:
            found = all_outputs("quantized", self._checkpoint, self.purpose, samples, *machine)
            scores = compared(self.purpose, expected, found)
        result = smoke_figures(self.purpose, samples, scores)
        for key, name in (("cosine", "cosine"), ("rank_agreement", "rank agreement")):
            if result[key] is not None and result[key] < _LEAST_AGREEMENT:
                self._warn(f"The outputs are far from the original's: the mean {name} is {result[key]:.3f}.")
        nothing = dict.fromkeys(("skipped", "perplexity", "original_perplexity", "loader_reason"))
        return result | nothing | {"generations": [], "loader": OWN}

    def _warn(self, message: str) -> None:
        self._emit(Note(message=message, severity="warning"))

    def _samples(self, tokenizer: PreTrainedTokenizerBase) -> list[Sample]:
        with running(self._checkpoint):
            cutter = Cutter(self._checkpoint, tokenizer, self.purpose, lambda _: None)
        if self._text and self.purpose == "generator":
            return _windows(self._text, tokenizer, min(WINDOW_TOKENS, cutter.context))
        if self._text:
            return cutter.corpus([str(self._text.path)], self._text.max_tokens).samples
        tokens = _TOKENS * (RERANKER_FACTOR if self.purpose == "reranker" else 1)
        if self._hardware.device.type != "cuda" and Footprint.of(self._checkpoint).dense_bytes > _LARGE_BYTES:
            tokens //= 2
        cutter.sequence_length = min(_SEQUENCE_TOKENS, cutter.context)
        try:
            return cutter.samples(Documents(DEFAULT_TEXT, tokens, False, lambda _: None), tokens)
        except InputError as error:  # the user did not ask for this text, so it must not fail the job
            if self.purpose != "generator":
                raise
            self._warn(f"Only the answers are scored. Of the default text, {error.problems[0].cause}")
            return []


def _windows(text: TextSample, tokenizer: PreTrainedTokenizerBase, size: int) -> list[Sample]:
    """From the beginning of the file."""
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
    ids = tokenizer.encode(records[0][1] if records else "", add_special_tokens=False)[: text.max_tokens]
    if len(ids) < 2:
        raise InputError(
            f"{text.path} holds no text to evaluate on.",
            "Give a file with a few pages.",
            code="data-empty",
            where=str(text.path),
            options=("text",),
        )
    rows = [ids[at : at + size] for at in range(0, len(ids) - 1, size)]
    return [Sample("text", text.path.name, [row], range(1, len(row))) for row in rows]
