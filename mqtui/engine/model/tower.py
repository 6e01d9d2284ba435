"""Run a vision tower one block at a time, as the text's blocks are run."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import model_faults
from mqtui.engine.model.blocks import FEATURES, Batch, replaced
from mqtui.engine.model.products import fast_products
from mqtui.engine.model.runner import Runner, cannot_calibrate
from mqtui.engine.model.step import Call, States, Step
from mqtui.engine.model.trace import OutputProjection

_NO_IMAGES = "Calibrate it on data without images, and leave its vision tower unselected."
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")  # among what a tower returns


class TowerRunner(Runner):
    """Its steps are the tower's blocks, and then each projector. Its batches are rows with pixels."""

    head = None
    _calls: dict[nn.Module, list[Call | None]] | None = None

    @classmethod
    def for_steps(cls, reader: Reader, trust_remote_code: bool = False, *, to_generate: bool = True) -> Self:
        runner = super().for_steps(reader, trust_remote_code, to_generate=to_generate)
        model = runner.model
        takes_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
        if not (takes_features and hasattr(model.base_model, "get_image_features")):
            reason = "has a vision tower that cannot be run apart from its text"
            raise cannot_calibrate(reader.checkpoint, reason, _NO_IMAGES)
        return runner

    @cached_property
    def _layers(self) -> set[nn.Module]:
        modules, linears = self.checkpoint.selectable, self.weights.linears()
        return {linears[name] for name in linears if name in modules and modules[name].role == "vision"}

    @cached_property
    def _blocks(self) -> list[nn.Module]:
        """The deepest of the stacks that have such layers."""
        stacks = [nn.ModuleList(stack.values()) for stack in self.stacks]
        return list(max((own for own in stacks if self._layers & {*own.modules()}), key=len, default=()))

    def _projectors(self, module: nn.Module) -> Iterator[nn.Module]:
        """The outermost modules that have the remaining layers, and none of the blocks."""
        for child in module.children():
            inside = set(child.modules())
            if child in self._blocks or not inside & self._layers:
                continue
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict) or child is self.model.base_model
            yield from self._projectors(child) if is_container or inside & {*self._blocks} else [child]

    @cached_property
    def text_path(self) -> list[nn.Module]:
        return [*self._blocks, *self._projectors(self.model)]

    @cached_property
    def _names(self) -> set[str]:
        """All but the language model."""
        language = self.model.get_decoder(), self.model.get_output_embeddings()
        return self.weights.names - self.weights.names_in(*filter(None, language))

    def load_stem(self) -> None:
        """The projectors too, since some read a block in the middle."""
        self.weights.load(self._names - self.weights.names_in(*self._blocks))

    def step(self, index: int, batches: list[Batch], before: States) -> Step:
        """A projector gets what the original tower gives, since it may read any of the blocks."""
        if index < len(self._blocks):
            return _BlockStep(self.weights, self._blocks, index, batches, before, self.storage)
        self._calls = self._calls or self._projector_calls(batches)
        step = _ProjectorStep(self.weights, self.text_path, index, batches, None, self.storage)
        step.calls = self._calls[step.module]
        return step

    def _projector_calls(self, batches: list[Batch]) -> dict[nn.Module, list[Call | None]]:
        projectors = self.text_path[len(self._blocks) :]
        calls: dict[nn.Module, list[Call | None]] = {own: [None] * len(batches) for own in projectors}

        def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls[module][at] = self.storage.keep_all((args, kwargs))

        self.weights.load(self._names)
        with self._running(), ExitStack() as hooks:
            hooks.callback(self.weights.release, self.weights.names_in(*self._blocks))
            for projector in projectors:
                hooks.enter_context(projector.register_forward_pre_hook(keep, with_kwargs=True))
            for at in range(len(batches)):
                _features(self.model, batches[at], self.device)
        return calls

    @contextmanager
    def _running(self) -> Iterator[None]:
        with model_faults(self.checkpoint.name, _NO_IMAGES), fast_products(self.device, self.model.dtype):
            yield

    def encoded(self, batches: list[Batch]) -> Iterator[Batch]:
        """With what the tower makes of the images in place of their pixels, for the text's blocks."""
        self.weights.load(self._names)
        for batch in batches:
            with self._running(), torch.no_grad():
                features = self.storage.keep_all(_features(self.model, batch, self.device))
            yield _with_features(batch, features)

    def backward(self, text: Runner, batch: Batch, gradient: Tensor) -> None:
        """Pass the gradient at the first text block's input on through the tower, a block at a time."""
        self.weights.load(self._names)
        with self._running(), ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(replaced([block], partial(_recomputed, block.forward)))
            pixels = batch["pixel_values"].clone().requires_grad_()
            features = _features(self.model, {**batch, "pixel_values": pixels}, self.device)
            # Qwen3-VL adds these to the image's tokens a few blocks on, where the gradient is much the same.
            for added in features.get("deepstack_features", ()):
                pairs = zip(features["pooler_output"], added, strict=True)
                features["pooler_output"] = [own + (more - more.detach()) for own, more in pairs]
            call = text.step(0, [_with_features(batch, features)], None).call(0)
            assert call
            call[0][0].backward(gradient.to(self.device))


class _BlockStep(Step):
    def _forward(self, batch: int, previous: Any) -> Any:
        with replaced(self._earlier, lambda *_, **__: previous), fast_products(self.device, self._dtype):
            return _features(self._model, self.batches[batch], self.device)


class _ProjectorStep(Step):
    calls: list[Call | None]

    def call(self, batch: int) -> Call | None:
        return self.calls[batch]

    @cached_property
    def output_projections(self) -> dict[nn.Module, OutputProjection]:
        return {}


def _features(model: Any, batch: Batch, device: torch.device) -> dict[str, Any]:
    encode = model.base_model.get_image_features
    inputs = {
        key: batch[key].to(device) for key in batch.keys() & inspect.signature(encode).parameters.keys()
    }
    output = encode(**inputs, return_dict=True)
    return {key: value for key, value in vars(output).items() if key not in _UNUSED and value is not None}


def _with_features(batch: Batch, features: dict[str, Any]) -> Batch:
    return {key: value for key, value in batch.items() if not key.startswith("pixel_")} | {FEATURES: features}


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Its activations are not kept, but made again for the backward pass."""
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=True) if args else forward(**kwargs)
