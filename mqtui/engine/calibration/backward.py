"""Pass the gradient of a model's own predictions back through it, with one block in memory at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mqtui.engine.calibration.sampling import draw
from mqtui.engine.model.blocks import FEATURES, Batch, hidden_in, token_count
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.step import States
from mqtui.engine.model.storage import Storage
from mqtui.engine.steps import GRADIENTS
from mqtui.errors import JobError
from mqtui.events import Emit, Progress
from mqtui.plan.workload import backward_schedule, checkpoints_go_to_disk

Observer = Callable[[Tensor, Tensor], None]
"""Takes a layer's input [tokens, in] and the gradient at its output [tokens, out], batch after batch."""

_PASSES_BACK = 4  # a step back, with its statistics, takes about as long as so many steps forward
_CPU_SOFTMAX_ROWS = 32  # keeps the fp32 distributions in the cache


@torch.no_grad()
def backpropagate(
    runner: Runner,
    batches: list[Batch],
    observers: Mapping[nn.Linear, Observer],
    seed: int,
    folder: Path,
    emit: Emit,
    after_block: Callable[[int], None] = lambda _: None,
) -> list[Tensor]:
    """The loss is −log p of a token that the model draws itself, so squared gradients measure KL.

    Memory does not grow with depth: the blocks' inputs wait in `folder`, or most of them are computed again.
    `after_block` is called when the head or a block has seen all the batches and is still loaded.
    Returns each batch's gradient at the first block's input, on the CPU.
    """
    depth, input_bytes = len(runner.text_path) - 1, token_count(batches) * runner.token_bytes
    to_disk = checkpoints_go_to_disk(depth, input_bytes)
    schedule = backward_schedule(depth, input_bytes)
    done, total = 0, sum(len(run) or _PASSES_BACK for run in schedule)

    def advance(passes: int) -> None:
        nonlocal done
        done += passes
        emit(Progress(label=GRADIENTS, done=done, total=total, unit="passes"))

    checkpoints: dict[int, States] = {0: None}
    latest: dict[int, States] = {}  # the last forward step's own copy, so that the one on disk stays unread
    gradients: list[Tensor] = []
    for run in schedule:
        for index in run:
            latest = {index + 1: _forward(runner, index, batches, (checkpoints | latest)[index])}
            advance(1)
        if run:
            checkpoints[run.stop] = (
                Storage(folder).keep_all(latest[run.stop]) if to_disk else latest[run.stop]
            )
            continue
        index, latest = run.start, {}
        with runner.loaded(index):
            with observing_gradients(observers, runner.text_path[index]):
                if index == depth:
                    gradients = _from_the_head(runner, batches, checkpoints.pop(index), seed)
                else:
                    runner.step(index, batches, checkpoints.pop(index)).backward(gradients)
            after_block(index)
        advance(_PASSES_BACK)
    return gradients


def _forward(runner: Runner, index: int, batches: list[Batch], states: States) -> States:
    with runner.loaded(index):
        step = runner.step(index, batches, states)
        outputs = step.outputs()
        if step.is_finite:
            return outputs
        prefix = next(name for name, block in runner.blocks.items() if block is step.module)
        weights = step.module.named_parameters(prefix)
        damaged = next((name for name, weight in weights if not weight.isfinite().all()), None)
    raise JobError(
        f"{damaged or f'The output of block {index}'} is not finite.",
        "Use an intact copy of the model."
        if damaged
        else "A float16 model may need bfloat16 in its config.json.",
        code="weights-not-finite" if damaged else "activations-not-finite",
        module=damaged and damaged.rpartition(".")[0],
    )


def _from_the_head(runner: Runner, batches: list[Batch], states: States, seed: int) -> list[Tensor]:
    generator, gradients = torch.Generator().manual_seed(seed), []
    head = runner.step(len(runner.text_path) - 1, batches, states)
    for at, (batch, (stored, _)) in enumerate(zip(batches, states or (), strict=True)):
        last = tree_map_only(Tensor, lambda tensor: tensor.to(runner.device, copy=True), stored)
        hidden, total = hidden_in(last).requires_grad_(), torch.zeros_like(hidden_in(last))
        draws = torch.rand(token_count([batch]), 1, generator=generator).to(runner.device)
        for positions in runner.logit_chunks(batch):
            with head.logits(at, positions, last) as logits:
                score = _score(logits.detach(), draws[positions])
                if FEATURES in batch:
                    score[runner.image_positions(batch)[positions].to(score.device)] = 0
                total += torch.autograd.grad(logits, hidden, score)[0]
        gradients.append(runner.storage.keep(total))
    return gradients


@contextmanager
def observing_gradients(observers: Mapping[nn.Linear, Observer], block: nn.Module) -> Iterator[None]:
    def watch(observer: Observer, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x = args[0].detach().flatten(0, -2)
        if len(x) and output.requires_grad:
            output.register_hook(lambda gradient: observer(x, gradient.flatten(0, -2)))

    with ExitStack() as hooks, torch.enable_grad():
        for layer in block.modules():
            if isinstance(layer, nn.Linear) and layer in observers:
                hooks.enter_context(layer.register_forward_hook(partial(watch, observers[layer])))
        yield


def _score(logits: Tensor, draws: Tensor) -> Tensor:
    """The gradient of −log p(token) at the logits [positions, vocabulary], for one drawn token a position."""
    gradient, step = torch.empty_like(logits), _CPU_SOFTMAX_ROWS if logits.is_cpu else len(logits)
    for start in range(0, len(logits), step):
        part = slice(start, start + step)
        p = logits[part].softmax(-1, dtype=torch.float32)
        drawn = draw(p, draws[part])
        gradient[part] = p.scatter_(1, drawn, p.gather(1, drawn) - 1)
    return gradient
