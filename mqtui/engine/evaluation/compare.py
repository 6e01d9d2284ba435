"""Compare candidates with their original, one model and one batch at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import dropwhile, islice

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.comparison.figures import Scores, figures_of, pairs_of
from mqtui.comparison.options import CompareOptions
from mqtui.comparison.repair import describe_layers, repairs_of
from mqtui.comparison.result import Candidate, Comparison, Original, TaskScore
from mqtui.data.chats import parts_of
from mqtui.data.images import require_taken
from mqtui.engine.context import RunContext
from mqtui.engine.evaluation.cached_model import CachedModel
from mqtui.engine.evaluation.chats import prompt_tokens
from mqtui.engine.evaluation.compatibility import require_comparable, require_same_tokens
from mqtui.engine.evaluation.corpus import Chunker, Sample, text_id
from mqtui.engine.evaluation.layer_errors import layer_errors
from mqtui.engine.evaluation.overlap import calibration_data, share_seen
from mqtui.engine.evaluation.passages import worst_passages
from mqtui.engine.evaluation.placement import fits
from mqtui.engine.evaluation.scoring import answer, batches_of, image_inputs, running, score
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.hardware.devices import choose_hardware, reads_fp8
from mqtui.engine.hardware.memory import Attempt, release_memory
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.processor import Processor
from mqtui.errors import InputError, Problem
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.preset.model import Smoke
from mqtui.text import counted
from mqtui.verification.schemes import weights_of

_FEW_SEQUENCES = 8
_CHATS_ANSWERED = 3
_LESS_MEMORY = "Close other programs, or use shorter sequences or the model's own dtype."


def compare(
    original: tuple[str, Checkpoint],
    candidates: Mapping[str, Checkpoint],
    options: CompareOptions,
    emit: Emit,
) -> Comparison:
    """Each model is given with its name in the result."""
    with ExitStack() as stack:
        comparer = _Comparer(original, candidates, options, emit, stack)
        with comparer.hardware.in_use(_LESS_MEMORY, "sequence_length", "dtype"):
            return comparer.result()


class _Comparer:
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
        for checkpoint in checkpoints:
            require_comparable(source, checkpoint, trusted)
        self._task_type = task_type = task_type_of(source)
        if options.tasks and task_type != "generator":
            cause = f"Tasks need a model that generates text, and {source.name} does not."
            raise InputError(cause, "Leave them out.", code="tasks-need-generator", options=("tasks",))
        if options.max_kl is not None and task_type not in ("generator", "classifier"):
            cause = f"The outputs of {source.name} are not probabilities, so they have no KL."
            raise InputError(cause, "Give no maximum.", code="kl-not-checked", options=("max_kl",))
        with running(source):
            self._tokenizer = load_tokenizer(source, trusted)
            for checkpoint in candidates.values():
                require_same_tokens(source, self._tokenizer, checkpoint, trusted, self._warn)
        chunker = Chunker(
            Processor(source, self._tokenizer, trusted), task_type, self._warn, options.sequence_length
        )
        self._corpus, self._positions = chunker.corpus(options.data, options.tokens), chunker.context
        if images := next((sample.images for sample in self._corpus.samples if sample.images), None):
            for checkpoint in candidates.values():
                require_taken(images.chat.images, checkpoint, decode=False)
        if (count := len(self._corpus.samples)) < _FEW_SEQUENCES:
            effect = "there is no interval" if count < 2 else "intervals are rough"
            cause = f"With {counted(count, 'sequence')}, {effect}."
            remedy = "Give more text, or cut it into shorter sequences."
            fields = "data", "sequence_length"
            self._warn(Problem("warning", cause, remedy, code="few-sequences", options=fields))
        asks = task_type == "generator" and options.max_new_tokens
        with running(source):
            self._prompts = self._chosen_prompts() if asks else {}
        self._harness = None
        if options.tasks:
            from mqtui.engine.evaluation.harness import Harness

            self._harness = Harness(options, self._tokenizer, emit)
        self.hardware = choose_hardware(
            options.device, options.backend, emit, fp8=any(map(reads_fp8, checkpoints))
        )
        context = RunContext(self.hardware, emit, trust_remote_code=trusted)
        self._original, *self._candidates = (
            stack.enter_context(closing(CachedModel(checkpoint, name, options.dtype, context)))
            for name, checkpoint in (original, *candidates.items())
        )

    def result(self) -> Comparison:
        original, corpus = self._original, self._corpus
        seen = {model: self._seen(model) for model in self._candidates}
        for batch in self._batches(original):
            self._expected([corpus.samples[index] for index in batch])
        scores, layers = {}, {}
        for model in self._candidates:
            scores[model.name] = self._scores(model)
            layers[model] = layer_errors(original, model, corpus.samples)
            model.unload()
        original.unload()
        answers = {model: self._answers(model) for model in (original, *self._candidates)}
        tasks = self._harness.scores(original, self._candidates) if self._harness else defaultdict(list)
        found = [
            self._describe(
                model, scores[model.name], layers[model], answers[model], tasks[model], seen[model]
            )
            for model in self._candidates
        ]
        return Comparison(
            purpose=self._task_type,
            data=corpus.labels,
            text_id=text_id(corpus.samples),
            tokens=corpus.tokens,
            sequences=len(corpus.samples),
            dtype="fp32" if self._options.dtype == "fp32" else original.checkpoint.float_dtype.lower(),
            prompts=list(self._prompts),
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

    def _seen(self, candidate: CachedModel) -> float | None:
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

    def _batches(self, model: CachedModel) -> Iterator[list[int]]:
        """Reports progress from its first block on, so a model whose results are cached shows none."""
        samples, total, done = self._corpus.samples, self._corpus.tokens, 0
        label = "Running the original" if model is self._original else f"Scoring {model.name}"

        def advance(share: float) -> None:
            so_far = min(done + int(share * tokens), total - 1)
            self._emit(Progress(label=label, done=so_far, total=total, unit="tokens"))

        model.on_progress = advance
        for batch in batches_of(samples, self.hardware.device):
            tokens = sum(samples[index].tokens for index in batch)
            yield batch
            done += tokens
        model.on_progress = lambda _: None
        if model.has_run:
            self._emit(Progress(label=label, done=total, total=total, unit="tokens"))
        else:
            self._emit(Stage(message=f"{model.name}: known from an earlier comparison"))

    def _key(self, samples: list[Sample]) -> list[str]:
        return ["outputs", self._options.dtype, text_id(samples)]

    def _expected(self, samples: list[Sample]) -> list[Tensor]:
        return self._original.cached(self._key(samples), partial(self._original.outputs, samples))

    def _scores(self, candidate: CachedModel) -> list[Scores]:
        scores: dict[int, Scores] = {}
        for batch in self._batches(candidate):
            samples = [self._corpus.samples[index] for index in batch]
            key = [*self._key(samples), self._original.identity]
            parts = iter(candidate.cached(key, partial(self._score_batch, candidate, samples)))
            scores |= {index: Scores(*(next(parts).numpy() for _ in Scores._fields)) for index in batch}
        return [scores[index] for index in sorted(scores)]

    def _score_batch(self, candidate: CachedModel, samples: list[Sample]) -> list[Tensor]:
        expected, found = self._expected(samples), candidate.outputs(samples)
        scores = score(self._task_type, self._original.runner, candidate.runner, samples, expected, found)
        return [torch.tensor(part) for sequence in scores for part in sequence]

    def _chosen_prompts(self) -> dict[str, Sample]:
        """By default they are the shortest openings of the user's own chats."""
        options = self._options
        own = [sample for sample in self._corpus.samples if sample.question and _opens_whole(sample)]
        if options.prompts or not own:
            return {
                text: Sample("prompt", "", [prompt_tokens(self._tokenizer, text)])
                for text in options.prompts or Smoke().prompts
            }
        own.sort(key=lambda sample: sample.scored[0])
        openings = {
            sample.question: sample._replace(rows=[sample.rows[0][: sample.scored[0]]]) for sample in own
        }
        return dict(islice(openings.items(), _CHATS_ANSWERED))

    def _answers(self, model: CachedModel) -> list[str]:
        """Generating reads every weight once a token, so a streamed model answers only if asked to."""
        if not self._prompts:
            return []
        prompts = list(self._prompts.values())
        key = ["answers", text_id(prompts), self._options.max_new_tokens]
        if self._options.prompts or fits(model.checkpoint, self.hardware.device):
            with Attempt(last=False):
                answers = model.cached_json(key, partial(self._generate, model, prompts))
                return [str(self._tokenizer.decode(ids, skip_special_tokens=True)) for ids in answers]
            release_memory(self.hardware.device)
        cause = f"{model.name} gives no answers, since it does not fit in memory."
        remedy = "Give prompts of your own to have it read from disk once a token."
        self._warn(Problem("note", cause, remedy, code="no-memory-to-answer", options=("prompts",)))
        return []

    def _generate(self, model: CachedModel, prompts: list[Sample]) -> list[list[int]]:
        self._emit(Stage(message=f"Asking {model.name}"))
        if (longest := max(len(prompt.rows[0]) for prompt in prompts)) >= self._positions:
            cause = f"A prompt of {longest:,} tokens fills all {self._positions:,} positions."
            raise InputError(cause, "Shorten it.", code="sequence-too-long", options=("prompts",))
        most = self._options.max_new_tokens
        with model.as_served() as runner, running(model.checkpoint):
            answers = []
            for prompt in prompts:
                (ids,) = prompt.rows
                generate = partial(runner.generate, **image_inputs(prompt, len(ids), runner.model))
                answers.append(answer(generate, ids, min(most, self._positions - len(ids))))
            return answers

    def _describe(
        self,
        model: CachedModel,
        scores: list[Scores],
        errors: dict[str, float],
        answers: list[str],
        tasks: list[TaskScore],
        seen: float | None,
    ) -> Candidate:
        checkpoint, samples, task_type = model.checkpoint, self._corpus.samples, self._task_type
        kinds: dict[str, list[Scores]] = {}
        for sample, sequence in zip(samples, scores, strict=True):
            kinds.setdefault(sample.kind, []).append(sequence)
        layers = describe_layers(checkpoint, errors)
        return Candidate(
            **figures_of(task_type, scores).model_dump(),
            **vars(weights_of(checkpoint)),
            source=checkpoint.name,
            name=model.name,
            size_bytes=checkpoint.size_bytes,
            kinds={kind: figures_of(task_type, own) for kind, own in kinds.items()},
            passages=worst_passages(
                task_type, self._tokenizer, self._original.checkpoint.config, samples, scores
            ),
            layers=layers,
            repairs=repairs_of(checkpoint, layers),
            answers=answers,
            tasks=tasks,
            seen_in_calibration=seen,
        )


def _opens_whole(sample: Sample) -> bool:
    """Whether all its images come before its first answer."""
    if not (images := sample.images):
        return True
    turns = images.chat.turns
    later = dropwhile(lambda turn: turn["role"] != "assistant", turns)
    return all("text" in part for turn in later for part in parts_of(turn))
