"""A model that runs as usual, but reads each block's weights as the block starts and drops them after it.

Its two halves run apart, so that the logits, which are far wider than anything before them, can be made a
few positions at a time.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mqtui.engine.hardware.memory import trim_heap
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.experts import Expert
from mqtui.engine.model.loader import simulate_rounding
from mqtui.engine.model.streamed import StreamedModel


class _Reached(BaseException):
    """Ends a forward pass early. It is no failure, so `except Exception` lets it by."""


class _BodyOutput(tuple[Tensor]):
    """Stands for whichever class of output a family's head expects, with nothing but hidden states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class LazyModel:
    def __init__(
        self,
        reader: Reader,
        trust_remote_code: bool = False,
        *,
        dtype: torch.dtype | None = None,
        to_generate: bool = True,
        keep: bool = False,
    ) -> None:
        """With `keep`, what has been read once stays in memory."""
        self.checkpoint, self.device, self._keep = reader.checkpoint, reader.device, keep
        self._streamed = streamed = StreamedModel(
            self.checkpoint, reader, self.device, trust_remote_code, to_generate=to_generate, dtype=dtype
        )
        self.model = model = streamed.model
        self.blocks = dict(_blocks(model, ""))
        """By their names in the model."""
        simulate_rounding(streamed, reader)
        paths = {module: name for name, module in model.named_modules()}
        self._stem = set(model.state_dict())
        for block in self.blocks.values():
            self._stem -= self._read_on_call(block, paths)
        self._embedding, self._head = set[str](), set[str]()
        if to_generate:
            embedding = model.get_input_embeddings()
            self._embedding = _names(embedding, paths)
            self._head = _names(model.get_output_embeddings() or nn.Identity(), paths)
            embedding.register_forward_pre_hook(lambda *_: streamed.load_names(self._embedding))
        # transformers takes a model's device from its first parameter, and the others may be absent.
        model.anchor = nn.Parameter(torch.empty(0, dtype=model.dtype, device=self.device), False)

    def whole(self) -> Any:
        """The model, to call or to generate with."""
        self._streamed.load_names(self._stem)
        return self.model

    def hidden(self, **inputs: Tensor) -> Tensor:
        """What the body hands to the head: [rows, positions, width]."""
        self._drop(self._head)
        self._streamed.load_names(self._stem - self._head)
        entered: list[nn.Module] = []

        def leave(body: nn.Module, _: Any, output: Any) -> None:
            if body is entered[0]:
                raise _Reached(output[0])

        with ExitStack() as hooks:
            hooks.callback(self._drop, self._embedding)
            for body in self._bodies:
                hooks.enter_context(body.register_forward_pre_hook(lambda body, _: entered.append(body)))
                hooks.enter_context(body.register_forward_hook(leave))
            try:
                self.model(**inputs, use_cache=False)
            except _Reached as reached:
                hidden: Tensor = reached.args[0]
                return hidden
        raise TypeError(f"{type(self.model).__name__} has no body apart from its head")

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, vocabulary] from [positions, width], scaled or capped by the model's own code."""
        model = self.model
        self._streamed.load_names(self._stem - self._embedding)
        blank = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
        inputs, bodies = {"input_ids": blank}, self._bodies
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"], bodies = blank, bodies | {model.get_encoder()}
        with _returning(bodies, _BodyOutput([hidden[None].to(self.device)])):
            logits: Tensor = model(**inputs, use_cache=False).logits[0]
        return logits

    def release(self) -> None:
        self._streamed.release()

    @cached_property
    def _bodies(self) -> set[nn.Module]:
        """The models within the model that lead from tokens to the head. They may lie one inside another."""
        model = self.model
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        found = {model.get_decoder(), *(module for module in inner if embedding in module.modules())}
        return {module for module in found - {model} if head not in module.modules()}

    def _drop(self, names: set[str]) -> None:
        if not self._keep:
            self._streamed.release_names(names)

    def _read_on_call(self, block: nn.Module, paths: dict[nn.Module, str]) -> set[str]:
        """Returns the names of all that the block holds. An expert is read only if a token chooses it."""
        inside = _names(block, paths)
        own = set(inside)
        for expert in (module for module in block.modules() if isinstance(module, Expert)):
            for linear in expert.children():
                own -= (names := _names(linear, paths))
                self._hook(linear, names, names)
        self._hook(block, own, inside)
        if not self._keep:
            block.register_forward_hook(lambda *_: trim_heap())
        return inside

    def _hook(self, module: nn.Module, before: set[str], after: set[str]) -> None:
        module.register_forward_pre_hook(lambda *_: self._streamed.load_names(before))
        module.register_forward_hook(lambda *_: self._drop(after), always_call=True)


def _names(module: nn.Module, paths: dict[nn.Module, str]) -> set[str]:
    return {f"{paths[module]}.{name}" for name in module.state_dict()}


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists, but for single layers, whose weights may be read without a call."""
    for name, child in module.named_children():
        is_compound = any(True for _ in child.children()) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        )
        if isinstance(module, nn.ModuleList) and is_compound:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


@contextmanager
def _returning(modules: set[nn.Module], output: Any) -> Iterator[None]:
    for module in modules:
        module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        for module in modules:
            del module.forward
