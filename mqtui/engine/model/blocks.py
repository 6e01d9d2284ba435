"""A model's stacks of blocks, what they are fed, and how a forward pass is cut short."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

Batch = Mapping[str, Any]
"""A model's keyword arguments, as tensors. A row with images is always a batch of its own."""
FEATURES = "image_features"
"""The key under which a batch may hold a vision tower's outputs, in place of pixels."""
Stack = dict[str, nn.Module]
"""Blocks that run one after another, by their names in the model."""


class StopForward(BaseException):
    """Ends a forward pass early. It is not a failure, so `except Exception` does not catch it."""


def text_batches(tokens: Tensor, rows: int) -> list[Batch]:
    """Token ids [sequences, length] in batches of so many rows."""
    return [{"input_ids": part} for part in tokens.split(rows) if len(part)]


def mixed(texts: list[Batch], images: list[Batch]) -> list[Batch]:
    """In turns, so that the first batches have their share of both."""
    places = [(at / len(own), batch) for own in (texts, images) for at, batch in enumerate(own)]
    return [batch for _, batch in sorted(places, key=lambda pair: pair[0])]


def first_rows(batches: list[Batch], count: int) -> list[Batch]:
    taken = []
    for batch in batches:
        if count > 0:
            taken.append(
                batch if len(batch["input_ids"]) <= count else {"input_ids": batch["input_ids"][:count]}
            )
        count -= len(batch["input_ids"])
    return taken


def model_inputs(batch: Batch) -> dict[str, Any]:
    inputs = dict(batch)
    if FEATURES in inputs:
        output = BaseModelOutputWithPooling()
        for key, value in inputs.pop(FEATURES).items():  # some families have more fields
            output[key] = value
        inputs["mm_encoder_outputs"] = {"image": output}
    return inputs


def token_count(batches: Iterable[Batch]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def find_stacks(module: nn.Module, prefix: str = "") -> Iterator[Stack]:
    """A stack is an outermost `ModuleList`, such as a decoder's layers or a vision tower's."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from find_stacks(child, f"{prefix}{name}.")
        elif stack := dict(_blocks(child, f"{prefix}{name}.")):
            yield stack


def _blocks(members: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A single layer is not a block, since a model may read its weight without calling it."""
    for name, member in members.named_children():
        if isinstance(member, nn.ModuleList):
            yield from _blocks(member, f"{prefix}{name}.")
        elif any(True for _ in member.children()) and not isinstance(member, nn.ModuleDict):
            yield prefix + name, member


def hidden_in(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """The hidden states among what a block returns."""
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def replaced(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Call `forward` in place of these modules' own."""
    attributes = [vars(module) for module in modules]  # a module's own __setattr__ is slow
    for own in attributes:
        own["forward"] = forward
    try:
        yield
    finally:
        for own in attributes:
            del own["forward"]
