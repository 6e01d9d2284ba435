"""What a comparison can be asked for, and what is wrong with a request before any model is opened."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mqtui.errors import Problem
from mqtui.preset.model import data_path, expand

DEFAULT_TEXT, DEFAULT_LABEL = "default", "the default text"
DEFAULT_TOKENS = 8192
MAX_TOKENS = 10_000_000
_LEAST = {"tokens": 2, "sequence_length": 2, "max_new_tokens": 0, "task_limit": 1}


class CompareOptions(BaseModel, frozen=True):
    data: tuple[str, ...] = ()
    """Files, Hub data sets or `default`, which is also what none means."""
    tokens: int | None = None
    sequence_length: int | None = None
    dtype: Literal["fp32", "model"] = "fp32"
    """The rounding of 16-bit arithmetic is as large as the whole effect of int8 weights."""
    prompts: tuple[str, ...] | None = None
    max_new_tokens: int = 32
    max_kl: float | None = None
    """A candidate above it fails the job."""
    tasks: tuple[str, ...] = ()
    """lm-evaluation-harness's names, or YAML files."""
    task_limit: int | None = None
    device: str = "auto"
    backend: str = "auto"
    trust_remote_code: bool = False

    def option_problems(self) -> Iterator[Problem]:
        for option, least in _LEAST.items():
            value = getattr(self, option)
            if value is not None and not least <= value <= MAX_TOKENS:
                cause = f"{option.replace('_', ' ').capitalize()} cannot be {value:,}."
                remedy = f"Give a number from {least} to {MAX_TOKENS:,}."
                yield Problem("error", cause, remedy, code="number-out-of-range", options=(option,))
        if self.max_kl is not None and not self.max_kl >= 0:
            cause, remedy = f"The maximum KL cannot be {self.max_kl:g}.", "Give 0 or more."
            yield Problem("error", cause, remedy, code="number-out-of-range", options=("max_kl",))
        if not all(prompt.strip() for prompt in self.prompts or ()):
            yield Problem(
                "error", "A prompt is empty.", "Give it some text.", code="prompt-empty", options=("prompts",)
            )
        for name in self.data:
            if (path := data_file(name)) and not os.path.exists(path):  # noqa: PTH110  (overlong names)
                cause = f"{path} does not exist."
                remedy = "Name a file or a folder, or a Hub data set as org/name."
                yield Problem("error", cause, remedy, code="data-missing", where=str(path), options=("data",))
        for path in filter(None, map(task_file, self.tasks)):
            if not os.path.isfile(path):  # noqa: PTH113
                cause, remedy = f"{path} does not exist.", "Name a task's YAML file."
                yield Problem(
                    "error", cause, remedy, code="task-unknown", where=str(path), options=("tasks",)
                )
        if self.tasks and not find_spec("lm_eval"):
            cause = "Tasks need lm-evaluation-harness, which is not installed."
            remedy = "Install mqtui with its extra: pip install '.[tasks]' in a clone."
            yield Problem("error", cause, remedy, code="harness-missing", options=("tasks",))


def data_file(name: str) -> Path | None:
    """None for the default text and for a Hub data set."""
    return None if name == DEFAULT_TEXT else data_path(name)


def task_file(name: str) -> Path | None:
    """None for the name of one of the harness's own tasks."""
    return expand(name) if name.lower().endswith((".yaml", ".yml")) else None
