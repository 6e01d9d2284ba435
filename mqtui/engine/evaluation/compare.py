"""Hold candidates against their original, one model and one batch at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.comparison.figures import Scores, figures_of, pairs_of
from mqtui.comparison.options import CompareOptions
from mqtui.comparison.repair import describe_layers, repairs_of
from mqtui.comparison.result import Candidate, Comparison, Original, TaskScore
from mqtui.engine.evaluation.chats import prompt_tokens
from mqtui.engine.evaluation.contestant import Contestant
from mqtui.engine.evaluation.corpus import Cutter, Sample, text_id
from mqtui.engine.evaluation.layer_errors import layer_errors
from mqtui.engine.evaluation.overlap import calibration_data, share_seen
from mqtui.engine.evaluation.passages import worst_passages
from mqtui.engine.evaluation.purpose import purpose_of, why_not_runnable
from mqtui.engine.evaluation.scoring import batches_of, outputs_of, running, score
from mqtui.engine.evaluation.vocabulary import require_same_tokens
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.hardware.rehearsal import reads_fp8
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.errors import InputError, Problem
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.preset.model import Smoke
from mqtui.text import counted

_FEW_SEQUENCES = 8
_LESS_MEMORY = "Close other programs, or use shorter sequences or the model's own dtype."


def compare(
    original: tuple[str, Checkpoint],
    candidates: Mapping[str, Checkpoint],
    options: CompareOptions,
    emit: Emit,
) -> Comparison:
    """Every model comes with the name to call it by."""
    with ExitStack() as stack:
        contest = _Contest(original, candidates, options, emit, stack)
        with contest.hardware.in_use(_LESS_MEMORY, "sequence_length", "dtype"):
            return contest.result()


class _Contest:
    def __init__(
        self,
        original: tuple[str, Checkpoint],
        candidates: Mapping[str, Checkpoint],
        options: CompareOptions,
        emit: Emit,
        stack: ExitStack,
    ) -> None:
        """All that could be wrong with the input is found here, before any model runs."""
        self._options, self._emit = options, emit
        self._problems: list[Problem] = []
        _, source = original
        checkpoints, trusted = [source, *candidates.values()], options.trust_remote_code
        _require_alike(checkpoints, trusted)
        self._purpose = purpose = purpose_of(source)
        if options.tasks and purpose != "generator":
            cause = f"Tasks need a model that generates text, and {source.name} does not."
            raise InputError(cause, "Leave them out.", code="tasks-need-generator", options=("tasks",))
        with running(source):
            self._tokenizer = load_tokenizer(source, trusted)
            for checkpoint in candidates.values():
                require_same_tokens(source, self._tokenizer, checkpoint, trusted, self._warn)
        cutter = Cutter(source, self._tokenizer, purpose, self._warn, options.sequence_length)
        self._corpus, self._context = cutter.corpus(options.data, options.tokens), cutter.context
        if (count := len(self._corpus.samples)) < _FEW_SEQUENCES:
            effect = "there is no interval" if count < 2 else "intervals are rough"
            cause = f"With {counted(count, 'sequence')}, {effect}."
            remedy = "Give more text, or cut it into shorter sequences."
            self._warn(
                Problem("warning", cause, remedy, code="few-sequences", options=("data", "sequence_length"))
            )
        self._prompts = (
            list(options.prompts or Smoke().prompts)
            if purpose == "generator" and options.max_new_tokens
            else []
        )
        self._harness = None
        if options.tasks:
            from mqtui.engine.evaluation.harness import Harness

            self._harness = Harness(options, self._tokenizer, emit)
        self.hardware = choose_hardware(
            options.device, options.backend, emit, fp8=any(map(reads_fp8, checkpoints))
        )
        self._original, *self._candidates = (
            stack.enter_context(closing(Contestant(checkpoint, name, purpose, self.hardware, options, emit)))
            for name, checkpoint in (original, *candidates.items())
        )

    def result(self) -> Comparison:
        original, corpus = self._original, self._corpus
        seen = {candidate.name: self._seen(candidate) for candidate in self._candidates}
        for batch in self._batches(original):
            self._expected(batch)
        scores, layers = {}, {}
        for candidate in self._candidates:
            scores[candidate.name] = self._scores(candidate)
            layers[candidate.name] = layer_errors(
                original, candidate, self._purpose, corpus.samples, self._options.dtype
            )
            candidate.rest()
        original.rest()
        answers = {model: self._answers(model) for model in (original, *self._candidates)}
        tasks = self._harness.scores(original, self._candidates) if self._harness else {}
        found = [
            self._describe(
                model,
                scores[model.name],
                layers[model.name],
                answers[model],
                tasks.get(model.name, []),
                seen[model.name],
            )
            for model in self._candidates
        ]
        return Comparison(
            purpose=self._purpose,
            data=corpus.labels,
            text_id=text_id(corpus.samples),
            tokens=corpus.tokens,
            sequences=len(corpus.samples),
            dtype="fp32" if self._options.dtype == "fp32" else original.checkpoint.float_dtype.lower(),
            prompts=self._prompts,
            original=Original(
                source=original.checkpoint.name,
                name=original.name,
                size_bytes=original.checkpoint.size_bytes,
                perplexity=found[0].original_perplexity,
                answers=answers[original],
                cached=not original.has_run,
            ),
            candidates=found,
            pairs=pairs_of(scores, corpus.tokens),
            problems=[problem.json() for problem in self._problems if problem.severity == "warning"],
        )

    def _warn(self, problem: Problem) -> None:
        if problem not in self._problems:
            self._problems.append(problem)
            self._emit(Note.of(problem))

    def _seen(self, candidate: Contestant) -> float | None:
        if (data := calibration_data(candidate.checkpoint)) is None:
            return None
        share = share_seen(data, self._tokenizer, self._corpus.samples)
        if share:
            cause = f"{candidate.name} was calibrated on text that overlaps {share:.0%} of these sequences."
        elif data in self._options.data:
            cause = f"{candidate.name} was calibrated on {data} too, which may overlap this text."
        else:
            return share
        remedy = "That flatters it: score on text that calibration never saw."
        self._warn(
            Problem(
                "warning", cause, remedy, code="calibration-overlap", where=candidate.name, options=("data",)
            )
        )
        return share

    def _batches(self, model: Contestant) -> Iterator[list[int]]:
        """Reports progress from its first block on, so a model whose results are remembered shows none."""
        samples, total = self._corpus.samples, self._corpus.tokens
        label = "Running the original" if model is self._original else f"Scoring {model.name}"
        report: Callable[..., Progress] = partial(Progress, label=label, total=total, unit="tokens")
        done, has_shown = 0, False
        for batch in batches_of(samples, self.hardware.device):
            tokens = sum(samples[index].tokens for index in batch)

            def advance(share: float, done: int = done, tokens: int = tokens) -> None:
                nonlocal has_shown
                has_shown = True
                self._emit(report(done=min(done + int(share * tokens), total - 1)))

            model.on_progress = advance
            yield batch
            done += tokens
        model.on_progress = lambda _: None
        self._emit(
            report(done=total)
            if has_shown
            else Stage(message=f"{model.name}: known from an earlier comparison")
        )

    def _question(self, batch: list[int]) -> tuple[list[Sample], list[str]]:
        samples = [self._corpus.samples[index] for index in batch]
        return samples, ["outputs", self._options.dtype, text_id(samples)]

    def _expected(self, batch: list[int]) -> list[Tensor]:
        samples, question = self._question(batch)
        return self._original.remembered(
            question, lambda: outputs_of(self._original.runner, self._purpose, samples)
        )

    def _scores(self, candidate: Contestant) -> list[Scores]:
        scores: dict[int, Scores] = {}
        for batch in self._batches(candidate):
            question = [*self._question(batch)[1], self._original.identity]
            parts = iter(candidate.remembered(question, partial(self._score_batch, candidate, batch)))
            scores |= {index: Scores(*(next(parts).numpy() for _ in Scores._fields)) for index in batch}
        return [scores[index] for index in sorted(scores)]

    def _score_batch(self, candidate: Contestant, batch: list[int]) -> list[Tensor]:
        samples, _ = self._question(batch)
        expected, found = self._expected(batch), outputs_of(candidate.runner, self._purpose, samples)
        scores = score(self._purpose, self._original.runner, candidate.runner, samples, expected, found)
        return [torch.tensor(part) for sequence in scores for part in sequence]

    def _answers(self, model: Contestant) -> list[str]:
        """Generating reads every weight once a token, so a streamed model answers only if asked to."""
        if not self._prompts:
            return []
        with running(model.checkpoint):
            prompts = [prompt_tokens(self._tokenizer, prompt) for prompt in self._prompts]
        question = ["answers", prompts, self._options.max_new_tokens]
        if self._options.prompts or model.fits_in_memory():
            with Attempt(last=False):
                answers = model.remembered_json(question, partial(self._generate, model, prompts))
                return [str(self._tokenizer.decode(answer, skip_special_tokens=True)) for answer in answers]
            release_memory(self.hardware.device)
        cause = f"{model.name} gives no answers, since it does not fit in memory."
        remedy = "Give prompts of your own to have it read from disk once a token."
        self._warn(Problem("note", cause, remedy, code="no-memory-to-answer", options=("prompts",)))
        return []

    def _generate(self, model: Contestant, prompts: list[list[int]]) -> list[list[int]]:
        self._emit(Stage(message=f"Asking {model.name}"))
        runner, answers = model.as_served(), []
        try:
            for prompt in prompts:
                if len(prompt) >= self._context:
                    cause = f"A prompt of {len(prompt):,} tokens fills all {self._context:,} positions."
                    raise InputError(cause, "Shorten it.", code="sequence-too-long", options=("prompts",))
                most = min(self._options.max_new_tokens, self._context - len(prompt))
                with running(model.checkpoint):
                    (row,) = runner.generate(torch.tensor([prompt]), max_new_tokens=most)
                answers.append(row[1 if runner.model.config.is_encoder_decoder else len(prompt) :].tolist())
        finally:
            runner.release()
        return answers

    def _describe(
        self,
        model: Contestant,
        scores: list[Scores],
        errors: dict[str, float],
        answers: list[str],
        tasks: list[TaskScore],
        seen: float | None,
    ) -> Candidate:
        checkpoint, samples, purpose = model.checkpoint, self._corpus.samples, self._purpose
        kinds: dict[str, list[Scores]] = {}
        for sample, sequence in zip(samples, scores, strict=True):
            kinds.setdefault(sample.kind, []).append(sequence)
        layers = describe_layers(checkpoint, errors)
        return Candidate(
            **figures_of(purpose, scores).model_dump(),
            source=checkpoint.name,
            name=model.name,
            size_bytes=checkpoint.size_bytes,
            kinds={kind: figures_of(purpose, own) for kind, own in kinds.items()},
            passages=worst_passages(
                purpose, self._tokenizer, self._original.checkpoint.config, samples, scores
            ),
            layers=layers,
            repairs=repairs_of(checkpoint, layers),
            answers=answers,
            tasks=tasks,
            seen_in_calibration=seen,
        )


def _require_alike(checkpoints: Sequence[Checkpoint], trust_remote_code: bool) -> None:
    """The first is the original."""
    for checkpoint in checkpoints:
        if obstacle := why_not_runnable(checkpoint, trust_remote_code):
            raise InputError(
                f"{checkpoint.name} cannot be compared: {obstacle.reason}.",
                "Read that code, then choose to trust it."
                if obstacle.options
                else "Choose a text model that transformers runs.",
                code="untrusted-code" if obstacle.options else "cannot-compare",
                where=checkpoint.name,
                options=obstacle.options,
            )
        kinds = [
            (purpose_of(model), len(model.config.get("id2label") or "ab"))
            for model in (checkpoints[0], checkpoint)
        ]
        if kinds[0][0] != kinds[1][0] or (kinds[0][0] == "classifier" and kinds[0] != kinds[1]):
            raise InputError(
                f"{checkpoint.name} and {checkpoints[0].name} give different kinds of output.",
                "Compare it with the model that it was made from.",
                code="outputs-differ",
                where=checkpoint.name,
                options=("against",),
            )
