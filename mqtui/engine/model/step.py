"""One step of running a model block by block: a single block, on all the batches.

The model's own `forward` prepares the block's arguments (masks, rotary tables and whatever else its family
needs), with the earlier blocks replaced by their stored output. So no family needs code here.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mqtui.engine.model.architecture import model_faults
from mqtui.engine.model.blocks import Batch, StopForward, hidden_in, model_inputs, replaced
from mqtui.engine.model.products import fast_products, slow_dtypes
from mqtui.engine.model.storage import Storage
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.model.trace import OutputProjection, find_output_projections

Call = tuple[tuple[Any, ...], dict[str, Any]]
Shared = dict[str, dict[Any, Any]]
"""What blocks left for later ones in the mappings among their arguments, such as keys and values."""
States = list[tuple[Any, Shared]] | None
"""What the previous block returned for each batch, on the CPU; none before the first block."""

NO_CALIBRATION = 'Use method = "mse", with activations that are dynamic or stay at 16 bits.'
_MOST_WIDENED_WEIGHTS = 2**28  # 1 GiB in fp32; in a larger block, products dwarf the conversions


@dataclass
class _CachedSublayer:
    """Replaces a sublayer, such as attention, once the inputs of its output projection are final."""

    linear: nn.Module
    extras: tuple[None, ...] | None
    inputs: dict[int, Tensor]
    """Each batch's input, until the layer has run on it."""
    outputs: dict[int, Tensor] = field(default_factory=dict)


class Step:
    """A block or the head, with its input for each batch. Nothing that it holds refers back to it."""

    def __init__(
        self,
        weights: StreamedModel,
        path: list[nn.Module],
        index: int,
        batches: list[Batch],
        before: States,
        storage: Storage,
    ) -> None:
        """`path` has the modules of all the steps, of which this is number `index`."""
        self.module, self.batches, self.device, self.storage = path[index], batches, weights.device, storage
        self._model, self._name, self._dtype = weights.model, weights.checkpoint.name, weights.model.dtype
        self._earlier, self._later, self._before = path[:index], path[index + 1 :], before
        self._cached: dict[nn.Module, _CachedSublayer] = {}
        self._widens = _runs_faster_in_fp32(self.module, self.device, self._dtype)
        self._is_wide = False
        self._checksum = torch.zeros(())

    def call(self, batch: int) -> Call | None:
        """The block's arguments, on the device. None if text skips it, as one that attends to an image."""
        calls: list[Call] = []
        # The copy is for blocks that add to their input in place.
        previous = _moved(self._before[batch][0], self.device, copy=True) if self._before else None

        def capture(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append((args, kwargs))
            raise StopForward

        with (
            self.module.register_forward_pre_hook(capture, prepend=True, with_kwargs=True),
            replaced(self._later, _stop),
            model_faults(self._name, NO_CALIBRATION),
            suppress(StopForward),
        ):
            self._forward(batch, previous)
        return calls.pop() if calls else None

    @contextmanager
    def logits(self, batch: int, positions: slice, last: Any = None) -> Iterator[Tensor]:
        """The head's logits [positions, vocabulary]. To take gradients, give the `last` block's output."""

        def select(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            # With the axis added first, torch would not see one matrix, and would copy the head's weight.
            return args[0].flatten(0, -2)[positions][None]

        if last is None and self._before:
            last = _moved(self._before[batch][0], self.device)
        with (
            self.module.register_forward_pre_hook(select, prepend=True),
            model_faults(self._name, NO_CALIBRATION),
            fast_products(self.device, self._dtype),
        ):
            yield self._forward(batch, last).logits.flatten(0, 1)

    def _forward(self, batch: int, previous: Any) -> Any:
        """Call the whole model, with every earlier block returning `previous`."""
        with replaced(self._earlier, lambda *_, **__: previous):
            return self._model(
                **model_inputs(_moved(dict(self.batches[batch]), self.device)), use_cache=False
            )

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
        """Stored tensors on the block's device and in its dtype."""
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
            stack.enter_context(model_faults(self._name, NO_CALIBRATION))
            if not self._is_wide:
                stack.enter_context(fast_products(self.device, self._dtype))
            for sublayer, cached in self._cached.items():
                stack.enter_context(replaced([sublayer], partial(self._skip, cached, batch)))
            output = self.module(*args, **kwargs)
        for name, mapping in given.items():
            if added := {key: value for key, value in kwargs[name].items() if key not in mapping}:
                inherited[name] = added
        result: tuple[Any, Shared] = output, inherited
        return _cast(result, torch.float32, self._dtype) if self._is_wide else result

    @contextmanager
    def caching_sublayer(self, linear: nn.Module) -> Iterator[None]:
        """Take the inputs that a layer now gets as final, and its weight as it is when the block next runs.

        If it is a sublayer's output projection, as `o_proj` is attention's, later runs skip that sublayer.
        This halves the forward passes of GPTQ.
        """
        if not (projection := self.output_projections.get(linear)):
            yield
            return
        inputs: list[Tensor] = []
        with linear.register_forward_pre_hook(
            lambda _, args: inputs.append(self.storage.keep(args[0], self._dtype))
        ):
            yield
        if len(inputs) == len(self.batches):
            by_batch = dict(enumerate(inputs))
            self._cached[projection.sublayer] = _CachedSublayer(linear, projection.extras, by_batch)

    def _skip(self, cached: _CachedSublayer, batch: int, /, *_: Any, **__: Any) -> Any:
        if batch in cached.outputs:
            output = self._taken(cached.outputs[batch].clone())
        else:
            output = cached.linear(self._taken(cached.inputs.pop(batch)))
            cached.outputs[batch] = self.storage.keep(output, self._dtype)
        return output if cached.extras is None else (output, *cached.extras)

    @cached_property
    def output_projections(self) -> dict[nn.Module, OutputProjection]:
        if isinstance(self.module, nn.Linear) or not (call := self.call(0)) or not call[0]:
            return {}
        left: Shared = {}

        def run() -> Tensor:
            output, shared = self._run(0, call)
            left.update(shared)
            return hidden_in(output)

        with self._widened():
            projections = find_output_projections(self.module, call[0][0].shape, run)
        return {} if left else projections  # a skipped sublayer would leave nothing for later blocks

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
        """Whether everything that `outputs` has returned was finite."""
        return bool(self._checksum.isfinite())

    def run_until_stopped(self) -> None:
        with self._widened():
            for batch in range(len(self.batches)):
                with suppress(StopForward):
                    self._run(batch)


def _runs_faster_in_fp32(module: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Without 16-bit instructions, converting around every operation takes a third of a block's time."""
    is_slow = device.type == "cpu" and dtype in slow_dtypes() and not isinstance(module, nn.Linear)
    return is_slow and sum(tensor.numel() for tensor in module.parameters()) <= _MOST_WIDENED_WEIGHTS


def _stop(*_: Any, **__: Any) -> None:
    raise StopForward


def _moved(tree: Any, device: torch.device, copy: bool = False) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), tree)


def _cast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, tree)
