"""lm-evaluation-harness's tasks, run on models that mqtui loads. Only this file imports it."""

import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from io import StringIO
from typing import Any, NamedTuple

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from transformers import PreTrainedTokenizerBase

from mqtui.comparison.options import CompareOptions, task_file
from mqtui.comparison.result import TaskScore
from mqtui.comparison.statistics import ratio_error
from mqtui.engine.evaluation.cached_model import CachedModel
from mqtui.engine.evaluation.scoring import running
from mqtui.engine.hardware.memory import is_out_of_memory
from mqtui.errors import InputError, MqtuiError
from mqtui.events import Emit, Progress, Stage
from mqtui.text import did_you_mean, error_text

_REQUESTS_AT_ONCE = 64  # between two reports of progress, and two entries of the cache


class _Metric(NamedTuple):
    score: float
    stderr: float | None
    higher_is_better: bool
    by_question: list[float] | None
    """Where the score is their mean."""
    questions: int | None


class Harness:
    def __init__(self, options: CompareOptions, tokenizer: PreTrainedTokenizerBase, emit: Emit) -> None:
        """Loads the tasks once, so that a wrong name is found before any model runs."""
        self._limit, self._tokenizer, self._emit = options.task_limit, tokenizer, emit
        emit(Stage(message="Loading the tasks"))
        with _task_faults(options.tasks):
            self._specs, self._manager = _find(options.tasks)
            loaded = self._manager.load(self._specs)
        self._groups = loaded["groups"]
        self._leaves = {name: [name] for name in loaded["tasks"]}
        self._leaves |= {
            name: [task.task_name for task in group.get_all_tasks()] for name, group in self._groups.items()
        }

    def scores(
        self, original: CachedModel, candidates: Sequence[CachedModel]
    ) -> dict[CachedModel, list[TaskScore]]:
        before = self._evaluate(original)
        return {
            candidate: [
                _task_score(*key, before[key], metric)
                for key, metric in self._evaluate(candidate).items()
                if key in before
            ]
            for candidate in candidates
        }

    def _evaluate(self, model: CachedModel) -> dict[tuple[str, str], _Metric]:
        """By task and metric. A group that has a score stands for its members."""
        with model.as_served() as runner, running(model.checkpoint), runner.whole() as whole:
            backend = "seq2seq" if whole.config.is_encoder_decoder else "causal"
            answerer = HFLM(whole, backend=backend, tokenizer=deepcopy(self._tokenizer))
            for kind in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
                # Without `fast_products`, whose other order of sums would tip close choices the other way.
                answer = running(model.checkpoint)(getattr(answerer, kind))
                setattr(answerer, kind, partial(self._answer, model, kind, answer))
            with _task_faults(self._specs):
                report = simple_evaluate(
                    answerer, tasks=self._specs, task_manager=self._manager, limit=self._limit
                )
        metrics = {
            (task, key): _metric(report, task, key, leaves)
            for task, leaves in self._leaves.items()
            for key, value in report["results"].get(task, {}).items()
            if "," in key and "_stderr," not in key and isinstance(value, int | float)
        }
        members = {
            child for task, _ in metrics if task in self._groups for child in self._groups[task].child_names
        }
        return {
            (task, key.removesuffix(",none")): metric
            for (task, key), metric in metrics.items()
            if task not in members
        }

    def _answer(
        self, model: CachedModel, kind: str, answer: Callable[..., list[Any]], requests: list[Any]
    ) -> list[Any]:
        answers: list[Any] = []
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            part = requests[start : start + _REQUESTS_AT_ONCE]
            key = [version("lm_eval"), kind, [request.args for request in part]]
            answers += model.cached_json(key, partial(answer, part))
            self._emit(
                Progress(
                    label=f"Tasks of {model.name}", done=len(answers), total=len(requests), unit="requests"
                )
            )
        return [tuple(given) if isinstance(given, list) else given for given in answers]


def _find(tasks: Sequence[str]) -> tuple[list[str], Any]:
    """The harness takes a task by its path, but a group only by name, from a folder that it lists."""
    named = [name for name in tasks if not task_file(name)]
    files = {path: load_yaml(path, resolve_func=False) for name in tasks if (path := task_file(name))}
    groups = {path: settings for path, settings in files.items() if "group" in settings}
    members = [member for settings in groups.values() for member in settings["task"]]
    folders = [path.parent for path in groups]
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not all(name in manager.all_tasks for name in (*named, *members)):
        manager = TaskManager(include_path=folders)  # which reads thousands of files
    for name in named:
        if name not in manager.all_tasks:
            raise InputError(
                f"The harness has no task {name!r}.{did_you_mean(name, manager.all_tasks)}",
                "`lm-eval ls tasks` lists them; a task of your own is given as its YAML file.",
                code="task-unknown",
                where=name,
                options=("tasks",),
            )
    return [*named, *(str(settings.get("group", path)) for path, settings in files.items())], manager


@contextmanager
def _task_faults(specs: Sequence[str]) -> Iterator[None]:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    try:
        with redirect_stderr(StringIO()):
            yield
    except Exception as error:  # a task is a program, which can fail in any way
        if isinstance(error, MqtuiError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"lm-evaluation-harness cannot run {', '.join(specs)} ({error_text(error)}).",
            "Check the task, and that its data set can be reached.",
            code="task-unusable",
            options=("tasks",),
        ) from error


def _metric(report: dict[str, Any], task: str, key: str, leaves: list[str]) -> _Metric:
    name, _, filter_name = key.partition(",")
    results = report["results"][task]
    samples = [
        sample
        for leaf in leaves
        for sample in report["samples"].get(leaf, ())
        if sample["filter"] == filter_name
    ]
    values = [sample.get(name) for sample in samples]
    are_numbers = len(values) > 1 and all(isinstance(value, int | float) for value in values)
    is_mean = are_numbers and math.isclose(statistics.fmean(values), results[key], rel_tol=1e-6)
    stderr = results.get(f"{name}_stderr,{filter_name}")
    return _Metric(
        float(results[key]),
        float(stderr) if isinstance(stderr, int | float) else None,
        report["higher_is_better"].get(task, {}).get(name) is not False,
        values if is_mean else None,
        len(samples) or None,
    )


def _task_score(task: str, name: str, original: _Metric, own: _Metric) -> TaskScore:
    """Both answered the same questions, so the ratio's error is the paired one where there are pairs."""
    above, below = (own, original) if own.higher_is_better else (original, own)
    recovery = above.score / below.score if below.score else None
    error = None
    if recovery is not None and above.by_question and below.by_question:
        error = ratio_error(above.by_question, below.by_question)
    elif recovery is not None and above.stderr is not None and below.stderr is not None:
        error = math.hypot(above.stderr, recovery * below.stderr) / abs(below.score)
    return TaskScore(
        task=task,
        metric=name,
        questions=own.questions,
        score=own.score,
        stderr=own.stderr,
        original=original.score,
        original_stderr=original.stderr,
        recovery=recovery,
        recovery_stderr=error,
    )
