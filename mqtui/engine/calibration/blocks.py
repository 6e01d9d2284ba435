"""Run a model one decoder block at a time.

The model's own `forward` prepares each block's arguments (masks, rotary tables and whatever else its family
needs), with the earlier blocks replaced by their remembered output. So no family needs code here.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mqtui.engine.model.products import fast_products
from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import JobError

Call = tuple[tuple[Any, ...], dict[str, Any]]
States = list[Any] | None
"""What the previous block returned for each batch, on the CPU; none before the first block."""


class Stop(Exception):
    """Raised inside a forward pass, to end it early."""


class Step:
    """A decoder block or the head, with its arguments for each batch."""

    def __init__(
        self, module: nn.Module, calls: list[Call], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.module, self.calls, self.device, self._dtype = module, calls, device, dtype
        self._shortcuts: dict[nn.Module, Callable[..., Any]] = {}

    def run(self, batch: int) -> Any:
        args, kwargs = _moved(self.calls[batch], self.device)
        with fast_products(self.device, self._dtype), ExitStack() as stack:
            for part, shortcut in self._shortcuts.items():
                stack.enter_context(_replaced([part], partial(shortcut, batch)))
            return self.module(*args, **kwargs)

    def shorten(self, linear: nn.Module, inputs: list[Tensor]) -> None:
        """Take a layer's inputs [tokens, K] as final. If it ends a part of the block, as `o_proj` ends
        attention, later runs skip the rest of that part; this halves the forward passes of GPTQ."""
        if linear not in self._endings:
            return
        part, extras = self._endings[linear]

        def shortcut(batch: int, /, *_: Any, **__: Any) -> Any:
            hidden = self.calls[batch][0][0]
            output = linear(inputs[batch].to(self.device).unflatten(0, hidden.shape[:2]))
            return output if extras is None else (output, *extras)

        self._shortcuts[part] = shortcut

    @cached_property
    def _endings(self) -> dict[nn.Module, tuple[nn.Module, tuple[None, ...] | None]]:
        """The layers whose output their part returns untouched, each with that part and its other results."""
        if isinstance(self.module, nn.Linear):
            return {}
        parts = {linear: part for part in self.module.children() for linear in part.children()}
        results: dict[nn.Module, Any] = {}
        with ExitStack() as hooks:
            for module in {*parts, *parts.values()}:
                hook = module.register_forward_hook(lambda each, _, result: results.update({each: result}))
                hooks.enter_context(hook)
            self.run(0)
        endings = {}
        for linear, part in parts.items():
            output, result = results.get(linear), results.get(part)
            first, extras = (result[0], result[1:]) if isinstance(result, tuple) else (result, None)
            is_whole = isinstance(output, Tensor) and output.shape[:-1] == self.calls[0][0][0].shape[:2]
            if output is first and is_whole and all(extra is None for extra in extras or ()):
                endings[linear] = part, extras
        return endings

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

        try:
            self._streamed.load(inside)
            yield
        finally:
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
        return Step(self.modules[index], calls, device, self._streamed.model.dtype)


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
