"""The one way to run a checkpoint: whole, or one block at a time, with as few weights in memory as wanted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.hardware.memory import trim_heap
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.activations import quantize_activations
from mqtui.engine.model.blocks import FEATURES, Batch, StopForward, find_stacks, replaced
from mqtui.engine.model.experts import Expert
from mqtui.engine.model.packed import keep_packed
from mqtui.engine.model.products import fast_products
from mqtui.engine.model.step import NO_CALIBRATION, States, Step
from mqtui.engine.model.storage import IN_MEMORY, Storage
from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import InputError
from mqtui.plan.workload import logit_positions


class _BodyOutput(tuple[Tensor]):
    """Stands for whichever class of output a family's head expects, with nothing but hidden states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class Runner:
    """It starts with no weights. They are resident in one of three ways.

    By default a block is read when it starts and dropped when it ends. With `keep`, what has been read once
    stays. `load_all` reads everything at once, and can leave quantized weights packed.
    """

    def __init__(
        self,
        reader: Reader,
        trust_remote_code: bool = False,
        *,
        dtype: torch.dtype | None = None,
        to_generate: bool = True,
        keep: bool = False,
        weights_only: bool = False,
    ) -> None:
        """Activations and the KV cache are quantized as the checkpoint declares, unless `weights_only`."""
        self.checkpoint, self.device, self._keep = reader.checkpoint, reader.device, keep
        self.weights = StreamedModel(reader, trust_remote_code, to_generate=to_generate, dtype=dtype)
        self.model = model = self.weights.model
        self.stacks = list(find_stacks(model))
        self.blocks = {name: block for stack in self.stacks for name, block in stack.items()}
        self.storage: Storage = IN_MEMORY
        """Where the activations wait between steps."""
        self._is_all_loaded = False
        if not weights_only:
            quantize_activations(self.weights)
        # transformers takes a model's device from its first parameter, and the others may be absent.
        for own in (model, *self._inner_models):
            own.anchor = nn.Parameter(torch.empty(0, dtype=own.dtype, device=self.device), False)

    def load_all(self, packed: bool | None = None) -> PreTrainedModel:
        """With `packed`, the default off the CPU, quantized weights are decoded anew for each use."""
        is_packed = self.device.type != "cpu" if packed is None else packed
        self.weights.load(self.weights.names - (keep_packed(self.weights) if is_packed else set()))
        self._is_all_loaded = True
        return self.model

    def release(self) -> None:
        self.weights.release(self.weights.names)
        self._is_all_loaded = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    # Running the whole model

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The model, to call as any other."""
        with self._paging(self._outside_blocks):
            yield self.model

    def generate(self, prompts: Tensor, **options: Any) -> Tensor:
        with self.whole() as model, fast_products(self.device, model.dtype):
            return generate_greedily(model, prompts, **options)

    def hidden(self, batch: Batch) -> Tensor:
        """What the body hands to the head: [rows, positions, width].

        The head runs apart, so that the logits, which are far wider, can be made a few positions at a time.
        """
        entered: list[nn.Module] = []

        def leave(body: nn.Module, _: Any, output: Any) -> None:
            if body is entered[0]:
                raise StopForward(output[0])

        self._drop(self._head_names)
        with self._paging(self._outside_blocks - self._head_names), ExitStack() as hooks:
            hooks.callback(self._drop, self._embedding_names)
            for body in self._bodies:
                hooks.enter_context(body.register_forward_pre_hook(lambda body, _: entered.append(body)))
                hooks.enter_context(body.register_forward_hook(leave))
            try:
                self.model(**batch, use_cache=False)
            except StopForward as stop:
                hidden: Tensor = stop.args[0]
                return hidden
        raise TypeError(f"{type(self.model).__name__} has no body apart from its head")

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, vocabulary] from [positions, width], scaled or capped by the model's own code."""
        model, output = self.model, _BodyOutput([hidden[None].to(self.device)])
        self.weights.load(self._outside_blocks - self._embedding_names)
        blank = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
        batch, bodies = {"input_ids": blank}, self._bodies
        if model.config.is_encoder_decoder:
            batch["decoder_input_ids"], bodies = blank, bodies | {model.get_encoder()}
        embedding = model.get_input_embeddings()  # some multimodal models call it outside their body
        with (
            replaced(bodies, lambda *_, **__: output),
            embedding.register_forward_pre_hook(lambda *_: self.weights.load(self._embedding_names)),
        ):
            logits: Tensor = model(**batch, use_cache=False).logits[0]
        return logits

    @contextmanager
    def _paging(self, resident: set[str]) -> Iterator[None]:
        """Load the `resident` weights, and each block or expert when it is called."""
        with ExitStack() as hooks:

            def page(module: nn.Module, read: set[str], dropped: set[str]) -> None:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: self.weights.load(read)))
                hooks.enter_context(
                    module.register_forward_hook(lambda *_: self._drop(dropped), always_call=True)
                )

            if not self._is_all_loaded:
                self.weights.load(resident)
                for block in self.blocks.values():
                    experts = [module for module in block.modules() if isinstance(module, Expert)]
                    for linear in (linear for expert in experts for linear in expert.children()):
                        page(linear, names := self.weights.names_in(linear), names)
                    names = self.weights.names_in(block)
                    page(block, names - self.weights.names_in(*experts), names)
                    if not self._keep:
                        hooks.enter_context(block.register_forward_hook(lambda *_: trim_heap()))
            yield

    def _drop(self, names: set[str]) -> None:
        if not (self._keep or self._is_all_loaded):
            self.weights.release(names)

    @cached_property
    def _outside_blocks(self) -> set[str]:
        return self.weights.names - self.weights.names_in(*self.blocks.values())

    @cached_property
    def _embedding_names(self) -> set[str]:
        return self.weights.names_in(self.model.get_input_embeddings())

    @cached_property
    def _head_names(self) -> set[str]:
        return self.weights.names_in(*filter(None, [self.head]))

    @cached_property
    def _inner_models(self) -> list[PreTrainedModel]:
        return [own for own in self.model.modules() if isinstance(own, PreTrainedModel)][1:]

    @cached_property
    def _bodies(self) -> set[nn.Module]:
        """The models within the model that lead from tokens to the head. They may lie one inside another."""
        model, embedding = self.model, self.model.get_input_embeddings()
        found = {model.get_decoder(), *(own for own in self._inner_models if embedding in own.modules())}
        return {module for module in found - {model} if self.head not in module.modules()}

    # Running one block at a time, on all the batches

    @classmethod
    def for_steps(cls, reader: Reader, trust_remote_code: bool = False, *, to_generate: bool = True) -> Self:
        """Raises if the model cannot be run on text one block at a time."""
        runner = cls(reader, trust_remote_code, to_generate=to_generate, weights_only=True)
        model = runner.model
        if model.main_input_name != "input_ids":
            raise cannot_calibrate(reader.checkpoint, f"is a {type(model).__name__}, whose input is not text")
        if model.config.is_encoder_decoder:
            raise cannot_calibrate(reader.checkpoint, "has both an encoder and a decoder")
        if not runner._text_stack:
            raise cannot_calibrate(reader.checkpoint, "has no stack of blocks to run one at a time")
        return runner

    @cached_property
    def head(self) -> nn.Module | None:
        return self.model.get_output_embeddings() if self.model.can_generate() else None

    @cached_property
    def _text_stack(self) -> list[nn.Module]:
        """The decoder's largest stack."""
        inside = set(self.model.get_decoder().modules())
        stacks = [nn.ModuleList(stack.values()) for stack in self.stacks if inside.issuperset(stack.values())]
        return list(max(stacks, key=lambda stack: sum(map(torch.numel, stack.parameters())), default=()))

    @cached_property
    def text_path(self) -> list[nn.Module]:
        """A module for each step: the blocks that text passes through, and then a generator's head."""
        return [*self._text_stack, *filter(None, [self.head])]

    def load_stem(self) -> None:
        """The embeddings and all between the last block and the head stay loaded; vision towers never are."""
        names_in = self.weights.names_in
        before_head = self._outside_blocks - names_in(*self._inner_models) if self.head else set()
        self.weights.load((names_in(self.model.get_decoder()) | before_head) - names_in(*self.text_path))

    @contextmanager
    def loaded(self, index: int) -> Iterator[None]:
        """Hold the weights of one step."""
        names = self.weights.names_in(self.text_path[index])
        try:
            self.weights.load(names)
            yield
        finally:
            self._drop(names)

    def step(self, index: int, batches: list[Batch], before: States) -> Step:
        return Step(self.weights, self.text_path, index, batches, before, self.storage)

    @property
    def token_bytes(self) -> int:
        """The size of one token's hidden state."""
        return int(self.model.config.get_text_config().hidden_size * self.model.dtype.itemsize)

    def image_positions(self, batch: Batch) -> Tensor:
        """[tokens] on the CPU, where an image's features stand. What is predicted there is never used."""
        image = getattr(self.model.config, "image_token_id", -1) if FEATURES in batch else -1
        found: Tensor = batch["input_ids"].flatten() == image
        return found

    def text_count(self, batches: list[Batch]) -> int:
        return sum(int((~self.image_positions(batch)).sum()) for batch in batches)

    def logit_chunks(self, batch: Batch) -> list[slice]:
        """Ranges of a batch's positions, each short enough to hold its logits."""
        vocabulary = self.text_path[-1].get_parameter("weight").shape[0]
        step = logit_positions(vocabulary, self.device.type == "cpu")
        return [slice(start, start + step) for start in range(0, batch["input_ids"].numel(), step)]


def generate_greedily(model: Any, prompts: Tensor, **options: Any) -> Tensor:
    """Continue prompts [rows, length] that have no padding. The options are those of `model.generate`."""
    prompts = prompts.to(model.device)
    rows: Tensor = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), do_sample=False, num_beams=1, **options
    )
    return rows


def cannot_calibrate(checkpoint: Checkpoint, reason: str, remedy: str = NO_CALIBRATION) -> InputError:
    cause = f"{checkpoint.name} {reason}, so it cannot be calibrated."
    return InputError(cause, remedy, code="cannot-calibrate", where=checkpoint.name)
