"""One model of a comparison, with its results cached from one comparison to the next."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from mqtui.atomic import read_cache, write_cache
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.identity import cache_key, cache_path, digest_of
from mqtui.engine.context import RunContext
from mqtui.engine.evaluation.corpus import Sample
from mqtui.engine.evaluation.placement import fits
from mqtui.engine.evaluation.scoring import outputs_of, running
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.hardware.memory import release_memory
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner

_CACHE_VERSION = 1


class CachedModel:
    def __init__(self, checkpoint: Checkpoint, name: str, dtype: str, context: RunContext) -> None:
        """`dtype` is what scoring computes in: `fp32` or `model`."""
        self.checkpoint, self.name, self.dtype = checkpoint, name, dtype
        self.task_type = task_type_of(checkpoint)
        self._context, self._device = context, context.hardware.device
        self._downloads = Downloads(checkpoint.source, checkpoint.shards, None, context.emit)
        self._reader = Reader(checkpoint, context.hardware.backend, self._device, self._downloads.path)
        self.has_run = False
        self.on_progress: Callable[[float], None] = lambda _: None
        """Is called with the share of the blocks that a scoring pass has finished."""

    @cached_property
    def runner(self) -> Runner:
        """The runner for scoring. On a CPU no weights stay loaded, since reading them again costs little."""
        in_fp32 = self.dtype == "fp32"
        copies = 3 if in_fp32 else 2  # the room of one is left for activations and the other model
        keep = self._device.type == "cuda" and fits(self.checkpoint, self._device, copies=copies)
        runner = self._runner(torch.float32 if in_fp32 else None, keep)
        for done, block in enumerate(runner.blocks.values(), 1):
            share = done / len(runner.blocks)
            block.register_forward_hook(lambda *_, share=share: self.on_progress(share))
        return runner

    def outputs(self, samples: Sequence[Sample]) -> list[Tensor]:
        return outputs_of(self.runner, self.task_type, samples)

    def as_served(self) -> Runner:
        """A runner for generating: in the model's own dtype, and keeping its weights if there is room."""
        return self._runner(None, fits(self.checkpoint, self._device))

    def cached(self, key: object, compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """The result of `compute` on the CPU, which is cached under this model's identity and the key."""

        def encoded() -> bytes:
            return save({str(index): tensor.cpu().contiguous() for index, tensor in enumerate(compute())})

        tensors = load(self._stored(key, encoded))
        return [tensors[str(index)].clone() for index in range(len(tensors))]

    def cached_json(self, key: object, compute: Callable[[], Any]) -> Any:
        return json.loads(self._stored(key, lambda: json.dumps(compute()).encode()))

    def _stored(self, key: object, compute: Callable[[], bytes]) -> bytes:
        path = cache_path("compare", self.identity, key)
        if (content := read_cache(path)) is None:
            self.has_run, content = True, compute()
            write_cache(path, content)
        return content

    @cached_property
    def identity(self) -> str:
        return digest_of(_CACHE_VERSION, cache_key(self.checkpoint), self.task_type, self._device.type)

    def unload(self) -> None:
        """Give back the memory that scoring took."""
        if runner := self.__dict__.get("runner"):
            runner.release()
            release_memory(self._device)

    def close(self) -> None:
        self._downloads.close(keep_files=True)

    def _runner(self, dtype: torch.dtype | None, keep: bool) -> Runner:
        trusted, generates = self._context.trust_remote_code, self.task_type == "generator"
        with running(self.checkpoint):
            return Runner(self._reader, trusted, dtype=dtype, to_generate=generates, keep=keep)
