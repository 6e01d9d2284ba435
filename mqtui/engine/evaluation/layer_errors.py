"""The error that each layer adds by itself.

Every block of the candidate is given the original's input, so the errors of earlier blocks do not count.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mqtui.checkpoint.roles import text_config
from mqtui.comparison.repair import EMBEDDING, HEAD
from mqtui.engine.evaluation.cached_model import CachedModel
from mqtui.engine.evaluation.corpus import Sample, text_id
from mqtui.engine.evaluation.scoring import logits_of
from mqtui.engine.model.runner import Runner

_ROWS, _ROW_TOKENS, _FEWEST_TOKENS = 6, 80, 16
_STATE_VALUES = 1 << 25  # of all layers together, which are held in memory
_HEAD_ROWS = 32
_UNRELATED = 0.8  # of the embeddings: the candidate's hidden states are rotated, or it is another model


class _Unrelated(BaseException):
    """Not an `Exception`, which `model_faults` would report as a failure of the model's code."""


def layer_errors(original: CachedModel, model: CachedModel, samples: Sequence[Sample]) -> dict[str, float]:
    """Each layer's relative error. There are none if the two models' hidden states do not correspond."""
    probe = _probe(original, samples)
    key = ["layers", model.dtype, text_id(probe)]

    def measure() -> dict[str, float]:
        computed = cache(lambda: _states(original, probe))

        def state(index: int) -> Tensor:
            """One at a time, since storing and reading make several copies."""
            return original.cached([*key, index], lambda: [computed()[index]])[0]

        last = original.cached_json([*key, "count"], lambda: len(computed())) - 1
        try:
            return _errors(original, model, probe, map(state, range(last)), state(last))
        except _Unrelated:
            return {}

    return dict(model.cached_json([*key, original.identity], measure))


def _probe(original: CachedModel, samples: Sequence[Sample]) -> list[Sample]:
    """The ends of a few samples of every kind, cut to one length so that nothing is padding.

    Of a sample with images, only the answers are taken.
    """
    samples = [own._replace(rows=[[own.rows[0][0], *own.targets]]) if own.images else own for own in samples]
    config = text_config(original.checkpoint.config)
    token_values = (config.get("hidden_size") or 1024) * (original.checkpoint.layer_count + 1)
    longest = max(len(sample.rows[0]) for sample in samples)
    width = min(_ROW_TOKENS, longest, max(_FEWEST_TOKENS, _STATE_VALUES // token_values // _ROWS))
    probe: list[Sample] = []
    for sample in samples:
        if len(probe) < _ROWS and len(row := sample.rows[0]) >= width:
            first = width // 2 if original.checkpoint.config.get("is_encoder_decoder") else 1
            row = [row[0], *row[len(row) - width + 1 :]]
            scored = range(first, width) if sample.scored else ()
            probe.append(Sample(sample.kind, sample.where, [row], scored))
    return probe


def _states(model: CachedModel, probe: list[Sample]) -> list[Tensor]:
    """What enters the first block, what leaves each, and last a few of the rows that the head takes."""
    states = []

    def keep(_: str, hidden: Tensor) -> Tensor:
        states.append(hidden.to("cpu", copy=True))
        return hidden

    with _between_blocks(model.runner, keep):
        outputs = torch.cat(model.outputs(probe))
    return [*states, outputs[:: max(1, len(outputs) // _HEAD_ROWS)]]


def _errors(
    original: CachedModel, model: CachedModel, probe: list[Sample], remaining: Iterator[Tensor], last: Tensor
) -> dict[str, float]:
    squares: dict[str, float] = defaultdict(float)

    def replace(layer: str, hidden: Tensor) -> Tensor:
        expected = next(remaining, None)
        if expected is None or expected.shape != hidden.shape:
            raise _Unrelated
        expected = expected.to(hidden.device, copy=True)
        squares[layer] += _squared_error(expected, hidden)
        if layer == EMBEDDING and squares[layer] > _UNRELATED**2:
            raise _Unrelated
        return expected

    with _between_blocks(model.runner, replace):
        model.outputs(probe)
    if model.task_type == "generator":
        logits = [logits_of(own.runner, last) for own in (original, model)]
        width = min(own.shape[-1] for own in logits)  # one vocabulary may be padded
        squares[HEAD] = _squared_error(*(_centred(own[:, :width]) for own in logits))
    return {layer: math.sqrt(square) for layer, square in squares.items()}


def _centred(logits: Tensor) -> Tensor:
    logits = logits.float().nan_to_num(neginf=0.0)
    return logits - logits.mean(-1, keepdim=True)


def _squared_error(expected: Tensor, found: Tensor) -> float:
    """Relative to each token's own norm, since a few tokens are hundreds of times as large as the rest."""
    expected, found = expected.float(), found.float()
    return float(((found - expected).square().sum(-1) / expected.square().sum(-1).clamp(min=1e-20)).mean())


@contextmanager
def _between_blocks(runner: Runner, change: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Pass the hidden states through `change`, before the first block and after each."""
    has_begun = False

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal has_begun
        is_first, has_begun = not has_begun, True
        return (change(EMBEDDING, args[0]), *args[1:]) if is_first and args else None

    def after(layer: str, _: nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return change(layer, output)
        return (change(layer, output[0]), *output[1:])

    with ExitStack() as hooks:
        for name, block in runner.blocks.items():
            layer = re.findall(r"(?<![^.])\d+(?![^.])", name)[0]
            hooks.enter_context(block.register_forward_pre_hook(before))
            hooks.enter_context(block.register_forward_hook(partial(after, layer)))
        yield
