"""One model of a comparison, and what is remembered of it from earlier ones."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from mqtui.atomic import read_cache, write_cache
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.identity import cache_key, cache_path, digest_of
from mqtui.comparison.options import CompareOptions
from mqtui.comparison.result import Purpose
from mqtui.engine.evaluation.scoring import running
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.hardware.memory import memory_of, release_memory
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui.events import Emit
from mqtui.plan.memory import Footprint

_CACHE_VERSION = 1
_MEMORY_SHARE = 0.6  # of what is free, for a model's weights to stay in


class Contestant:
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        purpose: Purpose,
        hardware: Hardware,
        options: CompareOptions,
        emit: Emit,
    ) -> None:
        self.checkpoint, self.name, self._purpose, self._options = checkpoint, name, purpose, options
        self._device = hardware.device
        self._downloads = Downloads(checkpoint.source, checkpoint.shards, None, emit)
        self._reader = Reader(checkpoint, hardware.backend, hardware.device, self._downloads.path)
        self.has_run = False
        self.on_progress: Callable[[float], None] = lambda _: None
        """Hears what share of its blocks a pass of scoring has been through."""

    @cached_property
    def runner(self) -> Runner:
        """For scoring. On a CPU, reading the weights again costs little beside using them, so none stay."""
        in_fp32 = self._options.dtype == "fp32"
        keep = self._device.type == "cuda" and self.fits_in_memory(copies=2 if in_fp32 else 1)
        runner = self._model(torch.float32 if in_fp32 else None, keep)
        for done, block in enumerate(runner.blocks.values(), 1):
            share = done / len(runner.blocks)
            block.register_forward_hook(lambda *_, share=share: self.on_progress(share))
        return runner

    def as_served(self) -> Runner:
        """In its own dtype, and held whole if there is room: for the many short passes of generating."""
        return self._model(None, self.fits_in_memory())

    def fits_in_memory(self, copies: int = 1) -> bool:
        needed = copies * Footprint.of(self.checkpoint).dense_bytes
        return needed <= _MEMORY_SHARE * memory_of(self._device).free_bytes

    def remembered(self, question: object, compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """What `compute` gave for this model and this question, on the CPU."""

        def encoded() -> bytes:
            return save({str(index): tensor.cpu().contiguous() for index, tensor in enumerate(compute())})

        tensors = load(self._stored(question, encoded))
        return [tensors[str(index)].clone() for index in range(len(tensors))]

    def remembered_json(self, question: object, compute: Callable[[], Any]) -> Any:
        return json.loads(self._stored(question, lambda: json.dumps(compute()).encode()))

    def _stored(self, question: object, compute: Callable[[], bytes]) -> bytes:
        path = cache_path("compare", self.identity, question)
        if (content := read_cache(path)) is None:
            self.has_run, content = True, compute()
            write_cache(path, content)
        with suppress(OSError):
            os.utime(path)  # so that cleaning up can go by the last use
        return content

    @cached_property
    def identity(self) -> str:
        return digest_of(_CACHE_VERSION, cache_key(self.checkpoint), self._purpose, self._device.type)

    def rest(self) -> None:
        """Give back the memory that scoring took."""
        if runner := self.__dict__.get("runner"):
            runner.release()
            release_memory(self._device)

    def close(self) -> None:
        self._downloads.close(keep_files=True)

    def _model(self, dtype: torch.dtype | None, keep: bool) -> Runner:
        trusted, generates = self._options.trust_remote_code, self._purpose == "generator"
        with running(self.checkpoint):
            return Runner(self._reader, trusted, dtype=dtype, to_generate=generates, keep=keep)
