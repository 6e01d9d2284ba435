"""The smoke test of a model that generates nothing: its outputs on some text, beside the original's."""

from typing import Any

from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.comparison.figures import Scores, figures_of
from mqtui.comparison.result import Purpose
from mqtui.engine.evaluation.corpus import Sample, text_id
from mqtui.engine.evaluation.scoring import batches_of, outputs_of, running, score_outputs
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui.events import Emit, Progress, Stage


def all_outputs(
    side: str,
    checkpoint: Checkpoint,
    purpose: Purpose,
    samples: list[Sample],
    hardware: Hardware,
    emit: Emit,
    trust_remote_code: bool,
) -> list[Tensor]:
    emit(Stage(message=f"Smoke test: the {side} model, loaded by mqtui"))
    with running(checkpoint):
        runner = Runner(
            Reader(checkpoint, hardware.backend, hardware.device), trust_remote_code, to_generate=False
        )
    outputs: dict[int, Tensor] = {}
    for batch in batches_of(samples, hardware.device):
        outputs |= zip(batch, outputs_of(runner, purpose, [samples[index] for index in batch]), strict=True)
        emit(
            Progress(
                label=f"Evaluating the {side} model", done=len(outputs), total=len(samples), unit="texts"
            )
        )
    runner.release()
    return [outputs[index] for index in range(len(samples))]


def compared(purpose: Purpose, expected: list[Tensor], found: list[Tensor]) -> list[Scores]:
    return [score_outputs(purpose, *pair) for pair in zip(expected, found, strict=True)]


def smoke_figures(purpose: Purpose, samples: list[Sample], scores: list[Scores]) -> dict[str, Any]:
    """For any kind of model. Without scores, as when there is no original, the figures are `None`."""
    figures = figures_of(purpose, scores).model_dump() if scores else {}
    keys = ("kl", "kl_low", "kl_high", "cosine", "rank_agreement", "label_agreement")
    return {key: figures.get(key) for key in keys} | {
        "top1_agreement": figures.get("top1"),
        "tokens": sum(sample.tokens for sample in samples),
        "sequences": len(samples),
        "text_id": text_id(samples),
    }
