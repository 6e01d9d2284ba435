"""Pass the gradient of a model's own predictions back through it, with one block in memory at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.blocks import Blocks, States, hidden_in
from mqtui.engine.hardware.memory import memory_of
from mqtui.errors import JobError
from mqtui.events import Emit, Progress

Observer = Callable[[Tensor, Tensor], None]
"""Takes a layer's input [tokens, in] and the gradient at its output [tokens, out], batch after batch."""

_HOST_SHARE = 0.3  # of the free memory, for the blocks' inputs, which wait there for the way back
_SOFTMAX_ROWS = 32  # keeps the fp32 distributions in the CPU's cache


@torch.no_grad()
def backpropagate(
    blocks: Blocks,
    batches: list[Tensor],
    observers: Mapping[nn.Linear, Observer],
    seed: int,
    emit: Emit,
    after_block: Callable[[], None] = lambda: None,
) -> list[Tensor]:
    """The loss is −log p of a token that the model draws itself, so squared gradients measure KL.

    Text whose activations would not fit the host's memory takes several trips through the model. On each
    way back, `after_block` is called when the head or a block has seen its batches and is still loaded.
    Returns each batch's gradient at the first block's input, on the CPU.
    """
    generator, depth = torch.Generator().manual_seed(seed), len(blocks.modules) - 1
    batch_bytes = batches[0].numel() * depth * blocks.token_bytes
    per_trip = max(1, int(_HOST_SHARE * memory_of(torch.device("cpu")).free_bytes // batch_bytes))
    trips = [batches[first : first + per_trip] for first in range(0, len(batches), per_trip)]
    done, total = count(1), len(trips) * (2 * depth + 1)

    def advance() -> None:
        emit(Progress(label="Taking gradients", done=next(done), total=total, unit="blocks"))

    return [
        gradient
        for trip in trips
        for gradient in _there_and_back(blocks, trip, observers, generator, advance, after_block)
    ]


def _there_and_back(
    blocks: Blocks,
    batches: list[Tensor],
    observers: Mapping[nn.Linear, Observer],
    generator: torch.Generator,
    advance: Callable[[], None],
    after_block: Callable[[], None],
) -> list[Tensor]:
    depth = len(blocks.modules) - 1
    inputs: list[States] = [None]
    for index in range(depth):
        with blocks.loaded(index):
            inputs.append(blocks.step(index, batches, inputs[-1]).outputs())
            _require_finite(blocks, index, inputs[-1])
        advance()
    gradients: list[Tensor] = []
    with blocks.loaded(depth):
        with _observing(observers):
            for tokens, (last, _) in zip(batches, inputs.pop() or (), strict=True):
                hidden = hidden_in(last).requires_grad_()
                with blocks.predicting(tokens, last) as logits:
                    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
                    gradients += torch.autograd.grad(logits, hidden, _score(logits.detach(), draws))
        after_block()
    advance()
    for index in reversed(range(depth)):
        with blocks.loaded(index):
            step = blocks.step(index, batches, inputs.pop())
            with _observing(observers):
                for batch in range(len(step.calls)):
                    gradients[batch] = step.backward(batch, gradients[batch])
            after_block()
        advance()
    return gradients


def _require_finite(blocks: Blocks, index: int, states: States) -> None:
    if all(hidden_in(output).isfinite().all() for output, _ in states or ()):
        return
    weights = blocks.modules[index].named_parameters(blocks.prefixes[index].removesuffix("."))
    damaged = next((name for name, weight in weights if not weight.isfinite().all()), None)
    raise JobError(
        f"{damaged or f'The output of block {index}'} is not finite.",
        "Use an intact copy of the model."
        if damaged
        else "A float16 model may need bfloat16 in its config.json.",
        code="weights-not-finite" if damaged else "activations-not-finite",
        module=damaged and damaged.rpartition(".")[0],
    )


@contextmanager
def _observing(observers: Mapping[nn.Linear, Observer]) -> Iterator[None]:
    def watch(observer: Observer, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x = args[0].detach().flatten(0, -2)
        if len(x) and output.requires_grad:
            output.register_hook(lambda gradient: observer(x, gradient.flatten(0, -2)))

    with ExitStack() as hooks, torch.enable_grad():
        for layer, observer in observers.items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, observer)))
        yield


def _score(logits: Tensor, draws: Tensor) -> Tensor:
    """The gradient of −log p(token) at the logits [positions, vocabulary], for one drawn token a position."""
    gradient = torch.empty_like(logits)
    for start in range(0, len(logits), _SOFTMAX_ROWS):
        part = slice(start, start + _SOFTMAX_ROWS)
        p = logits[part].float().softmax(-1)
        cumulative = p.cumsum(-1)
        drawn = torch.searchsorted(cumulative, draws[part] * cumulative[:, -1:]).clamp(max=p.shape[1] - 1)
        gradient[part] = p.scatter_(1, drawn, p.gather(1, drawn) - 1)
    return gradient
