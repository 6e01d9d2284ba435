"""Run a model one decoder block at a time.

The model's own `forward` prepares each block's arguments (masks, rotary tables and whatever else its family
needs), with the earlier blocks replaced by their remembered output. So no family needs code here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import JobError

States = list[Any] | None
"""What the previous block returned for each batch, on the CPU; none before the first block."""


class Stop(Exception):
    """Raised inside a forward pass, to end it early."""


@dataclass(frozen=True)
class Step:
    """A decoder block or the head, with its arguments for each batch."""

    module: nn.Module
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]
    device: torch.device

    def run(self, batch: int) -> Any:
        args, kwargs = _moved(self.calls[batch], self.device)
        return self.module(*args, **kwargs)

    def outputs(self) -> list[Any]:
        return [_moved(self.run(batch), "cpu") for batch in range(len(self.calls))]

    def run_until_stopped(self) -> None:
        for batch in range(len(self.calls)):
            with suppress(Stop):
                self.run(batch)


class Blocks:
    """The steps of a model's text path: its decoder blocks, then its head."""

    def __init__(self, streamed: StreamedModel) -> None:
        self._streamed = streamed
        model = streamed.model
        decoder = model.get_decoder()
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        head = model.get_output_embeddings()
        if not lists or head is None or model.config.is_encoder_decoder:
            raise JobError(f"{type(model).__name__} is not a decoder-only model. Use rtn or mse for it.")
        layers = max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()))
        self.modules: list[nn.Module] = [*layers, head]
        paths = {module: name for name, module in model.named_modules()}
        self.prefixes = [f"{paths[module]}." for module in self.modules]
        self._stem = f"{paths[decoder]}.".lstrip(".")

    def load_stem(self) -> None:
        """The embeddings and the final norm stay loaded throughout; vision towers never are."""
        prefixes = tuple(self.prefixes)
        self._streamed.load(lambda name: name.startswith(self._stem) and not name.startswith(prefixes))

    @contextmanager
    def loaded(self, index: int) -> Iterator[None]:
        def inside(name: str) -> bool:
            return name.startswith(self.prefixes[index])

        self._streamed.load(inside)
        yield
        self._streamed.release(inside)

    def step(self, index: int, batches: list[Tensor], states: States) -> Step:
        calls = []
        device = self._streamed.device

        def capture(*args: Any, **kwargs: Any) -> None:
            calls.append(_moved((args, kwargs), "cpu"))
            raise Stop

        for batch, tokens in enumerate(batches):
            previous = _moved(states[batch], device) if states else None
            with (
                _replaced(self.modules[:index], lambda *_, previous=previous, **__: previous),
                _replaced([self.modules[index]], capture),
                suppress(Stop),
            ):
                self._streamed.model(input_ids=tokens.to(device), use_cache=False)
        return Step(self.modules[index], calls, device)


@contextmanager
def _replaced(modules: list[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    for module in modules:
        module.forward = forward
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _moved(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)
