"""Run a model on a batch of samples, and score its outputs against the original's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from types import SimpleNamespace

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cosine_similarity
from transformers import PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.comparison.figures import Scores
from mqtui.comparison.result import TaskType
from mqtui.engine.evaluation.corpus import Sample
from mqtui.engine.evaluation.task_type import pooling_of
from mqtui.engine.model.architecture import model_faults
from mqtui.engine.model.blocks import Batch
from mqtui.engine.model.products import fast_products
from mqtui.engine.model.runner import Runner
from mqtui.errors import JobError

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # the weights are read once a batch
# Over 32 MiB in fp32, from where glibc gives each block back when it is freed instead of fragmenting.
_LOGITS_AT_ONCE = 9_000_000


@contextmanager
def running(checkpoint: Checkpoint) -> Iterator[None]:
    """Report any failure of the model's code as the job's, and silence the libraries' own bars and logs."""
    transformers.logging.set_verbosity_error()
    with model_faults(checkpoint.name), redirect_stderr(StringIO()), torch.no_grad():
        yield


@contextmanager
def computing(runner: Runner) -> Iterator[None]:
    with running(runner.checkpoint), fast_products(runner.device, runner.model.dtype):
        yield


def batches_of(samples: Sequence[Sample], device: torch.device) -> list[list[int]]:
    """Indices of samples of like length, so that little is padding. One with images is alone."""
    widths = [max(map(len, sample.rows)) for sample in samples]
    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(samples)), key=lambda index: -widths[index]):
        if room < len(samples[index].rows) or samples[index].images:
            batches.append([])
            room = _BATCH_TOKENS.get(device.type, _BATCH_TOKENS["cpu"]) // widths[index]
        batches[-1].append(index)
        room = 0 if samples[index].images else room - len(samples[index].rows)
    return batches


def outputs_of(runner: Runner, task_type: TaskType, batch: Sequence[Sample]) -> list[Tensor]:
    """A matrix for each sample, on the CPU, with a row for each thing that is scored.

    A generator's rows are its head's inputs, which are a hundredth of the size of its logits.
    """
    with computing(runner):
        if task_type == "generator":
            outputs = _scored_rows(runner.model, batch, runner.hidden)
        else:
            outputs = _final(runner, task_type, batch)
    return [_checked(runner.checkpoint, output).cpu().clone() for output in outputs]


def predict(model: PreTrainedModel, checkpoint: Checkpoint, batch: Sequence[Sample]) -> list[Tensor]:
    """Each sample's logits [scored positions, vocabulary] on the CPU, from a fully loaded generator."""
    with fast_products(model.device, model.dtype):
        outputs = _scored_rows(model, batch, lambda inputs: model(**inputs, use_cache=False).logits.cpu())
    return [_checked(checkpoint, logits) for logits in outputs]


def answer(
    generate: Callable[..., Tensor],
    prompt: list[int],
    max_new_tokens: int,
    on_token: Callable[[list[int]], None] = lambda _: None,
) -> list[int]:
    """The tokens that follow the prompt. `on_token` is given the answer so far."""
    steps: list[Tensor] = []
    tokens: list[int] = []

    def put(step: Tensor) -> None:
        if steps:  # the first is the prompt, or a decoder's start token
            tokens.append(int(step.item()))
            on_token(tokens)
        steps.append(step)

    streamer = SimpleNamespace(put=put, end=lambda: None)
    generate(torch.tensor([prompt]), max_new_tokens=max_new_tokens, streamer=streamer)
    return tokens


def score(
    task_type: TaskType,
    original: Runner,
    runner: Runner,
    batch: Sequence[Sample],
    expected: Sequence[Tensor],
    found: Sequence[Tensor],
) -> list[Scores]:
    """`expected` and `found` are what `outputs_of` gave for the original and for the other model."""
    if task_type != "generator":
        return [score_outputs(task_type, *own) for own in zip(batch, expected, found, strict=True)]
    targets = torch.tensor([token for sample in batch for token in sample.targets])
    step = max(16, _LOGITS_AT_ONCE // runner.model.config.get_text_config().vocab_size)
    chunks = (rows.split(step) for rows in (torch.cat([*expected]), torch.cat([*found]), targets))
    parts = [
        score_logits(logits_of(original, before), logits_of(runner, after), wanted)
        for before, after, wanted in zip(*chunks, strict=True)
    ]
    return Scores.joined(parts).split([len(sample.scored) for sample in batch])


def logits_of(runner: Runner, hidden: Tensor) -> Tensor:
    with computing(runner):
        return _checked(runner.checkpoint, runner.logits(hidden))


def score_logits(expected: Tensor, found: Tensor, targets: Tensor | None = None) -> Scores:
    """KL(expected ‖ found) at each position. Both are logits [positions, vocabulary].

    One may be padded with tokens that no tokenizer gives.
    """
    width = min(expected.shape[-1], found.shape[-1])
    before, after = (logits[:, :width].log_softmax(-1, dtype=torch.float32) for logits in (expected, found))
    choices = after.argmax(-1), before.argmax(-1)
    if targets is None:
        losses = [torch.zeros(len(before))] * 2
    else:
        losses = [-side.gather(1, targets[:, None].to(side.device))[:, 0] for side in (after, before)]
    is_broken = after[:, 0].isnan()  # one NaN among the logits spreads over their whole row
    gaps = after.neg_().add_(before).nan_to_num_(nan=0.0, posinf=1e4, neginf=0.0)  # a logit may be −inf
    kl = gaps.mul_(before.exp_()).sum(-1).clamp(min=0).masked_fill_(is_broken, torch.nan)
    return _scores(kl, *choices, *losses)


def score_outputs(task_type: TaskType, sample: Sample, expected: Tensor, found: Tensor) -> Scores:
    """Score one sample from two models' final outputs."""
    if task_type == "generator":
        return score_logits(expected, found, torch.tensor(sample.targets))
    if task_type == "classifier":
        return score_logits(expected, found)
    zero = torch.zeros(1)
    if task_type == "embedder":
        distance = (1 - cosine_similarity(expected.double(), found.double())).clamp(min=0)
        return _scores(zero if expected.equal(found) else distance, zero, zero, zero, zero)
    before, after = expected[0], found[0]
    swapped = (before[:, None] - before).sign() != (after[:, None] - after).sign()
    share = swapped.sum() / (len(before) * (len(before) - 1))
    return _scores(share[None], after.argmax()[None], before.argmax()[None], zero, zero)


def _checked(checkpoint: Checkpoint, output: Tensor) -> Tensor:
    if not output.max() < torch.inf:
        raise JobError(
            f"{checkpoint.name} predicts NaN.",
            "Verify it to find the faulty module.",
            code="predicts-nan",
            where=checkpoint.name,
        )
    return output


def _scores(*parts: Tensor) -> Scores:
    return Scores(*(part.cpu().numpy() for part in parts))


def _padded(rows: Sequence[Sequence[int]], filler: int, device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=device)


def _mask(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return _padded([[1] * len(row) for row in rows], 0, device)


def image_inputs(sample: Sample, tokens: int, model: PreTrainedModel) -> dict[str, Tensor]:
    """What the model takes beside the first so many of the sample's tokens."""
    inputs = sample.images.inputs(tokens) if sample.images else {}
    return {
        key: own.to(model.device, model.dtype if own.is_floating_point() else None)
        for key, own in inputs.items()
    }


def _scored_rows(
    model: PreTrainedModel, batch: Sequence[Sample], forward: Callable[[Batch], Tensor]
) -> list[Tensor]:
    """A generator's outputs at the scored positions. A decoder needs no mask, as the padding comes last."""
    device, rows = model.device, [sample.rows[0] for sample in batch]
    if not model.config.is_encoder_decoder:
        images = image_inputs(batch[0], len(rows[0]) - 1, model)
        outputs = forward({"input_ids": _padded([row[:-1] for row in rows], 0, device)} | images)
        starts = [1] * len(batch)
    else:
        starts = [sample.scored[0] for sample in batch]
        asked = [row[:start] for row, start in zip(rows, starts, strict=True)]
        opening = model.generation_config.decoder_start_token_id or getattr(
            model.config, "decoder_start_token_id", 0
        )
        answered = [[opening or 0, *row[start:-1]] for row, start in zip(rows, starts, strict=True)]
        inputs = {"input_ids": _padded(asked, 0, device), "attention_mask": _mask(asked, device)}
        outputs = forward(inputs | {"decoder_input_ids": _padded(answered, 0, device)})
    return [
        states[[position - start for position in sample.scored]]
        for states, sample, start in zip(outputs, batch, starts, strict=True)
    ]


def _final(runner: Runner, task_type: TaskType, batch: Sequence[Sample]) -> list[Tensor]:
    model, device = runner.model, runner.device
    rows = [row for sample in batch for row in sample.rows]
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) is None:  # a decoder finds the end of its text by it
        config.pad_token_id = 0
    inputs = {"input_ids": _padded(rows, config.pad_token_id, device), "attention_mask": _mask(rows, device)}
    if batch[0].segments:
        inputs["token_type_ids"] = _padded(
            [row for sample in batch for row in sample.segments or ()], 0, device
        )
    with runner.whole():
        outputs = (
            model.base_model(**inputs)[0] if task_type == "embedder" else model(**inputs).logits
        ).float()
    if task_type == "embedder":
        pooling = pooling_of(runner.checkpoint)
        return [_pooled(states[: len(row)], pooling)[None] for states, row in zip(outputs, rows, strict=True)]
    if task_type == "reranker":
        return [part.T for part in outputs.split([len(sample.rows) for sample in batch])]
    return [
        part[: len(row)] if part.ndim > 1 else part[None] for part, row in zip(outputs, rows, strict=True)
    ]


def _pooled(states: Tensor, pooling: str | None) -> Tensor:
    if pooling in ("cls", "last"):
        return states[0 if pooling == "cls" else -1]
    return states.amax(0) if pooling == "max" else states.mean(0)
