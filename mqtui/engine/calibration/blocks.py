"""Run a model one block at a time.

The model's own `forward` prepares each block's arguments (masks, rotary tables and whatever else its family
needs), with the earlier blocks replaced by their remembered output. So no family needs code here.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.calibration.survey import Ending, survey
from mqtui.engine.model.architecture import model_faults
from mqtui.engine.model.products import fast_products, slow_dtypes
from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]
Shared = dict[str, dict[Any, Any]]
"""What blocks left for later ones in the mappings among their arguments, such as keys and values."""
States = list[tuple[Any, Shared]] | None
"""What the previous block returned for each batch, on the CPU; none before the first block."""

NO_CALIBRATION = "Use rtn or mse for it, and activations that are dynamic or stay at 16 bits."
_MOST_WIDENED_WEIGHTS = 2**28  # 1 GiB in fp32; in a larger block, products dwarf the conversions


class Stop(BaseException):
    """Raised inside a forward pass, to end it early. It is no failure, so `except Exception` lets it by."""


class Step:
    """A block or the head, with its arguments for each batch."""

    def __init__(self, streamed: StreamedModel, module: nn.Module, calls: list[Call], before: States) -> None:
        self.module, self.calls, self.device = module, calls, streamed.device
        self._streamed, self._before = streamed, before
        self._shortcuts: dict[nn.Module, Callable[..., Any]] = {}
        self._dtype = streamed.model.dtype
        self._widens = _runs_faster_in_fp32(module, self.device, self._dtype)
        self._is_wide = False

    def run(self, batch: int) -> Any:
        # A graph that outlived the fp32 weights would be of no use.
        with nullcontext() if torch.is_grad_enabled() else self._widened():
            return self._run(batch)[0]

    def backward(self, batch: int, gradient: Tensor) -> Tensor:
        """The gradient at the block's input, given that at its output. Both are on the CPU."""
        (hidden, *args), kwargs = self.calls[batch]
        hidden = hidden.detach().requires_grad_()
        self.calls[batch] = (hidden.clone(), *args), kwargs  # a block may add to its input in place
        with self._widened():
            output = hidden_in(self.run(batch))
            with fast_products(self.device, self._dtype):
                return torch.autograd.grad(output, hidden, gradient.to(self.device))[0]

    @contextmanager
    def _widened(self) -> Iterator[None]:
        """Hold the block's weights in fp32 where that is faster. What it returns keeps the model's dtype."""
        if self._is_wide or not self._widens:
            yield
            return
        tensors = chain(self.module.parameters(), self.module.buffers())
        narrow = [(tensor, tensor.data) for tensor in tensors if tensor.dtype == self._dtype]
        try:
            self._is_wide = True
            for tensor, data in narrow:
                tensor.data = data.float()
            yield
        finally:
            self._is_wide = False
            for tensor, data in narrow:
                tensor.data = data

    def _taken(self, tree: Any) -> Any:
        """Stored tensors as the block takes them."""
        tree = _moved(tree, self.device)
        return _cast(tree, self._dtype, torch.float32) if self._is_wide else tree

    def _run(self, batch: int) -> tuple[Any, Shared]:
        args, kwargs = self._taken(self.calls[batch])
        given = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
        inherited = self._taken(self._before[batch][1]) if self._before else {}
        for name, mapping in given.items():
            kwargs[name] = copy(mapping)
            kwargs[name].update(inherited.get(name, {}))
        with ExitStack() as stack:
            stack.enter_context(model_faults(self._streamed.checkpoint.name, NO_CALIBRATION))
            if not self._is_wide:
                stack.enter_context(fast_products(self.device, self._dtype))
            for part, shortcut in self._shortcuts.items():
                stack.enter_context(_replaced([part], partial(shortcut, batch)))
            output = self.module(*args, **kwargs)
        for name, mapping in given.items():
            if added := {key: value for key, value in kwargs[name].items() if key not in mapping}:
                inherited[name] = added
        result: tuple[Any, Shared] = output, inherited
        return _cast(result, torch.float32, self._dtype) if self._is_wide else result

    def shorten(self, linear: nn.Module, inputs: list[Tensor]) -> None:
        """Take a layer's inputs [tokens, K] and its weight as final. If it ends a part of the block, as
        `o_proj` ends attention, later runs skip that part; this halves the forward passes of GPTQ."""
        if linear not in self.endings:
            return
        part, extras, _ = self.endings[linear]
        waiting, dtype = dict(enumerate(inputs)), inputs[0].dtype
        finished: dict[int, Tensor] = {}

        def shortcut(batch: int, /, *_: Any, **__: Any) -> Any:
            if batch in finished:
                output = self._taken(finished[batch].clone())
            else:
                hidden = self.calls[batch][0][0]
                output = linear(self._taken(waiting.pop(batch)).unflatten(0, hidden.shape[:2]))
                finished[batch] = output.to("cpu", dtype, copy=True)
            return output if extras is None else (output, *extras)

        self._shortcuts[part] = shortcut

    @cached_property
    def endings(self) -> dict[nn.Module, Ending]:
        if isinstance(self.module, nn.Linear) or not self.calls:
            return {}
        left: Shared = {}

        def run() -> Tensor:
            output, shared = self._run(0)
            left.update(shared)
            return hidden_in(output)

        with self._widened():
            endings = survey(self.module, self.calls[0][0][0].shape, run)
        return {} if left else endings  # a part that is skipped would leave nothing for later blocks

    def outputs(self) -> States:
        """A block that text skips, such as one that attends to an image, changes nothing."""
        with self._widened():
            return [_moved(self._run(batch), "cpu") for batch in range(len(self.calls))] or self._before

    def run_until_stopped(self) -> None:
        with self._widened():
            for batch in range(len(self.calls)):
                with suppress(Stop):
                    self._run(batch)


class Blocks:
    """The steps of a model's text path: its blocks, then a text generator's head."""

    def __init__(self, streamed: StreamedModel) -> None:
        self._streamed = streamed
        model = streamed.model
        _require_text_path(streamed.checkpoint, model)
        decoder = model.get_decoder()
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList) and len(module)]
        if not lists:
            raise cannot_calibrate(streamed.checkpoint, "has no stack of blocks to run one at a time")
        layers = max(lists, key=lambda layers: sum(tensor.numel() for tensor in layers.parameters()))
        self.head: nn.Module | None = model.get_output_embeddings() if model.can_generate() else None
        self.modules: list[nn.Module] = [*layers, *filter(None, [self.head])]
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

    @property
    def token_bytes(self) -> int:
        """Of one token, between two blocks."""
        model = self._streamed.model
        return int(model.config.get_text_config().hidden_size * model.dtype.itemsize)

    @contextmanager
    def predicting(self, tokens: Tensor, last: Any) -> Iterator[Tensor]:
        """The logits [positions, vocabulary] that the loaded head makes of the last block's output."""
        model, device = self._streamed.model, self._streamed.device
        with (
            _replaced(self.modules[:-1], lambda *_, **__: _moved(last, device)),
            model_faults(self._streamed.checkpoint.name, NO_CALIBRATION),
            fast_products(device, model.dtype),
        ):
            yield model(input_ids=tokens.to(device), use_cache=False).logits.flatten(0, 1)

    def step(self, index: int, batches: list[Tensor], states: States) -> Step:
        calls = []
        device = self._streamed.device

        def capture(*args: Any, **kwargs: Any) -> None:
            calls.append(_moved((args, kwargs), "cpu"))
            raise Stop

        for batch, tokens in enumerate(batches):
            previous = _moved(states[batch][0], device) if states else None
            with (
                _replaced(self.modules[:index], lambda *_, previous=previous, **__: previous),
                _replaced([self.modules[index]], capture),
                _replaced(self.modules[index + 1 :], _stop),
                model_faults(self._streamed.checkpoint.name, NO_CALIBRATION),
                suppress(Stop),
            ):
                self._streamed.model(input_ids=tokens.to(device), use_cache=False)
        return Step(self._streamed, self.modules[index], calls, states)


def hidden_in(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """The hidden states among what a block returns."""
    return output if isinstance(output, Tensor) else output[0]


def cannot_calibrate(checkpoint: Checkpoint, reason: str, remedy: str = NO_CALIBRATION) -> InputError:
    cause = f"{checkpoint.name} {reason}, so it cannot be calibrated."
    return InputError(cause, remedy, code="cannot-calibrate", where=checkpoint.name)


def _require_text_path(checkpoint: Checkpoint, model: PreTrainedModel) -> None:
    """Calibration feeds tokens to one stack of blocks."""
    if model.main_input_name != "input_ids":
        raise cannot_calibrate(checkpoint, f"is a {type(model).__name__}, whose input is not text")
    if model.config.is_encoder_decoder:
        raise cannot_calibrate(checkpoint, "has both an encoder and a decoder")


def _runs_faster_in_fp32(module: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Without 16-bit instructions, converting around every operation takes a third of a block's time."""
    is_slow = device.type == "cpu" and dtype in slow_dtypes() and not isinstance(module, nn.Linear)
    return is_slow and sum(tensor.numel() for tensor in module.parameters()) <= _MOST_WIDENED_WEIGHTS


def _stop(*_: Any, **__: Any) -> None:
    raise Stop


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


def _cast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, tree)
