"""Run a model one block at a time.

The model's own `forward` prepares each block's arguments (masks, rotary tables and whatever else its family
needs), with the earlier blocks replaced by their remembered output. So no family needs code here.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.model.architecture import model_faults
from mqtui.engine.model.products import fast_products, slow_dtypes
from mqtui.engine.model.storage import IN_MEMORY, Storage
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.model.survey import Ending, survey
from mqtui.errors import InputError
from mqtui.plan.workload import logit_positions

Call = tuple[tuple[Any, ...], dict[str, Any]]
Shared = dict[str, dict[Any, Any]]
"""What blocks left for later ones in the mappings among their arguments, such as keys and values."""
States = list[tuple[Any, Shared]] | None
"""What the previous block returned for each batch, on the CPU; none before the first block."""

NO_CALIBRATION = "Use rtn or mse for it, and activations that are dynamic or stay at 16 bits."
_MOST_WIDENED_WEIGHTS = 2**28  # 1 GiB in fp32; in a larger block, products dwarf the conversions


class Stop(BaseException):
    """Raised inside a forward pass, to end it early. It is no failure, so `except Exception` lets it by."""


@dataclass
class _Shortcut:
    """Stands for a part of a block whose last layer has its final inputs."""

    linear: nn.Module
    extras: tuple[None, ...] | None
    inputs: dict[int, Tensor]
    """By batch, until the layer has run on them."""
    outputs: dict[int, Tensor] = field(default_factory=dict)


class Step:
    """A block or the head, with its input for each batch. Nothing that it holds refers back to it."""

    def __init__(self, blocks: "Blocks", index: int, batches: list[Tensor], before: States) -> None:
        self.module, self.batches, self.device = blocks.modules[index], batches, blocks.device
        self.storage, self._blocks, self._index, self._before = blocks.storage, blocks, index, before
        self._shortcuts: dict[nn.Module, _Shortcut] = {}
        self._dtype = blocks.dtype
        self._widens = _runs_faster_in_fp32(self.module, self.device, self._dtype)
        self._is_wide = False
        self._checksum = torch.zeros(())

    def call(self, batch: int) -> Call | None:
        """The block's arguments, on the device. None if text skips it, as one that attends to an image."""
        previous = self._before[batch][0] if self._before else None
        return self._blocks.arguments(self._index, self.batches[batch], previous)

    def run(self, batch: int) -> Any:
        with self._widened():
            return self._run(batch)[0]

    def backward(self, gradients: list[Tensor]) -> None:
        """Replace each batch's gradient at the block's output with that at its input."""
        with self._widened():
            for batch in range(len(self.batches)):
                if call := self.call(batch):
                    (hidden, *args), kwargs = call
                    hidden = hidden.detach().requires_grad_()
                    # The copy is for blocks that add to their input in place.
                    output = hidden_in(self._run(batch, ((hidden.clone(), *args), kwargs))[0])
                    with fast_products(self.device, self._dtype):
                        (found,) = torch.autograd.grad(output, hidden, gradients[batch].to(self.device))
                    gradients[batch] = self.storage.keep(found)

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

    def _run(self, batch: int, call: Call | None = None) -> tuple[Any, Shared]:
        if not (call := call or self.call(batch)):
            return self._before[batch] if self._before else (None, {})
        args, kwargs = self._taken(call)
        given = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
        inherited = self._taken(self._before[batch][1]) if self._before else {}
        for name, mapping in given.items():
            kwargs[name] = copy(mapping)
            kwargs[name].update(inherited.get(name, {}))
        with ExitStack() as stack:
            stack.enter_context(model_faults(self._blocks.name, NO_CALIBRATION))
            if not self._is_wide:
                stack.enter_context(fast_products(self.device, self._dtype))
            for part, shortcut in self._shortcuts.items():
                stack.enter_context(_replaced([part], partial(self._skip, shortcut, batch)))
            output = self.module(*args, **kwargs)
        for name, mapping in given.items():
            if added := {key: value for key, value in kwargs[name].items() if key not in mapping}:
                inherited[name] = added
        result: tuple[Any, Shared] = output, inherited
        return _cast(result, torch.float32, self._dtype) if self._is_wide else result

    @contextmanager
    def shortening(self, linear: nn.Module) -> Iterator[None]:
        """Take the inputs that a layer now gets as final, and its weight as it is when the block next runs.

        If it ends a part of the block, as `o_proj` ends attention, later runs skip that part. This halves
        the forward passes of GPTQ.
        """
        if not (ending := self.endings.get(linear)):
            yield
            return
        inputs: list[Tensor] = []
        with linear.register_forward_pre_hook(
            lambda _, args: inputs.append(self.storage.keep(args[0], self._dtype))
        ):
            yield
        if len(inputs) == len(self.batches):
            self._shortcuts[ending.part] = _Shortcut(linear, ending.extras, dict(enumerate(inputs)))

    def _skip(self, shortcut: _Shortcut, batch: int, /, *_: Any, **__: Any) -> Any:
        if batch in shortcut.outputs:
            output = self._taken(shortcut.outputs[batch].clone())
        else:
            output = shortcut.linear(self._taken(shortcut.inputs.pop(batch)))
            shortcut.outputs[batch] = self.storage.keep(output, self._dtype)
        return output if shortcut.extras is None else (output, *shortcut.extras)

    @cached_property
    def endings(self) -> dict[nn.Module, Ending]:
        if isinstance(self.module, nn.Linear) or not (call := self.call(0)):
            return {}
        left: Shared = {}

        def run() -> Tensor:
            output, shared = self._run(0, call)
            left.update(shared)
            return hidden_in(output)

        with self._widened():
            endings = survey(self.module, call[0][0].shape, run)
        return {} if left else endings  # a part that is skipped would leave nothing for later blocks

    def outputs(self) -> States:
        results = []
        with self._widened():
            for batch in range(len(self.batches)):
                if (result := self._run(batch))[0] is None:
                    return None  # text skips the first block
                self._checksum = hidden_in(result[0]).sum(dtype=torch.float32) * 0 + self._checksum
                results.append(self.storage.keep_all(result))
        return results

    @property
    def is_finite(self) -> bool:
        """Whether all that `outputs` has returned was."""
        return bool(self._checksum.isfinite())

    def run_until_stopped(self) -> None:
        with self._widened():
            for batch in range(len(self.batches)):
                with suppress(Stop):
                    self._run(batch)


class Blocks:
    """The steps of a model's text path: its blocks, then a text generator's head."""

    def __init__(self, streamed: StreamedModel, storage: Storage = IN_MEMORY) -> None:
        self._streamed, self.storage = streamed, storage
        model = streamed.model
        self.name, self.device, self.dtype = streamed.checkpoint.name, streamed.device, model.dtype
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

    def logit_chunks(self, tokens: Tensor) -> list[slice]:
        """Runs of a batch's positions, few enough to hold their logits."""
        vocabulary = self.modules[-1].get_parameter("weight").shape[0]
        step = logit_positions(vocabulary, self.device.type == "cpu")
        return [slice(start, start + step) for start in range(0, tokens.numel(), step)]

    @contextmanager
    def predicting(self, tokens: Tensor, last: Any, positions: slice) -> Iterator[Tensor]:
        """The logits [positions, vocabulary] that the loaded head makes of the last block's output."""

        def select(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            # With the axis added first, torch would not see one matrix, and would copy the head's weight.
            return args[0].flatten(0, -2)[positions][None]

        with (
            _replaced(self.modules[:-1], lambda *_, **__: _moved(last, self.device)),
            self.modules[-1].register_forward_pre_hook(select, prepend=True),
            model_faults(self.name, NO_CALIBRATION),
            fast_products(self.device, self.dtype),
        ):
            yield self._streamed.model(input_ids=tokens.to(self.device), use_cache=False).logits.flatten(0, 1)

    def step(self, index: int, batches: list[Tensor], states: States) -> Step:
        return Step(self, index, batches, states)

    def arguments(self, index: int, tokens: Tensor, previous: Any) -> Call | None:
        """What the model would call a block with, after the one before it has returned `previous`."""
        calls: list[Call] = []
        previous = _moved(previous, self.device, copy=True)  # a block may add to its input in place

        def capture(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append((args, kwargs))
            raise Stop

        with (
            _replaced(self.modules[:index], lambda *_, **__: previous),
            self.modules[index].register_forward_pre_hook(capture, prepend=True, with_kwargs=True),
            _replaced(self.modules[index + 1 :], _stop),
            model_faults(self.name, NO_CALIBRATION),
            suppress(Stop),
        ):
            self._streamed.model(input_ids=tokens.to(self.device), use_cache=False)
        return calls.pop() if calls else None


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
        vars(module)["forward"] = forward  # a module's own __setattr__ is slow
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


def _moved(tree: Any, device: torch.device, copy: bool = False) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), tree)


def _cast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, tree)
