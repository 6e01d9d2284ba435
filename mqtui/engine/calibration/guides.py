"""The gradients that guide rounding: taken before calibration, and kept on disk in a file for each block."""

import io
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from mqtui.atomic import read_cache, sealed, write_atomically
from mqtui.engine.calibration.backward import backpropagate
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.model.blocks import Batch, token_count
from mqtui.engine.model.runner import Runner
from mqtui.engine.quantize.guided import Guide
from mqtui.errors import JobError
from mqtui.events import Emit
from mqtui.plan.workload import guide_rows


class Guides:
    def __init__(self, linears: Sequence[Mapping[str, nn.Linear]], folder: Path, ranks: Ranks) -> None:
        """`linears` are each block's guided layers."""
        self._linears, self._folder, self._ranks = linears, folder, ranks
        self._rows = guide_rows([layer.out_features for own in linears for layer in own.values()])

    def are_missing(self, indices: Iterable[int]) -> bool:
        return any(self._linears[index] and read_cache(self._path(index)) is None for index in indices)

    def take(self, runner: Runner, batches: list[Batch], seed: int, emit: Emit) -> list[Tensor]:
        """Returns the gradients at the first block's input."""
        guides: dict[str, Guide] = {}

        def add(name: str, _: Tensor, gradient: Tensor) -> None:
            if name not in guides:
                guides[name] = Guide.empty(gradient.shape[1], self._rows, gradient.device)
            guides[name].add(gradient)

        def save(index: int) -> None:
            if self._linears[index]:
                # A layer that the gradient does not reach for every token gets no guide.
                count = token_count(batches)
                self._save(
                    index, {name: own for name, own in guides.items() if len(own.token_energy) == count}
                )
            guides.clear()

        observers = {layer: partial(add, name) for own in self._linears for name, layer in own.items()}
        return backpropagate(runner, batches, observers, seed, self._folder, emit, save)

    def of_block(self, index: int) -> dict[str, Guide]:
        """On the CPU, with the products of all the ranks, each of which must ask."""
        if not self._linears[index]:
            return {}
        if (content := read_cache(path := self._path(index))) is None:
            cause, remedy = (
                f"{path} has been damaged or deleted.",
                "The same job makes it again and carries on.",
            )
            raise JobError(cause, remedy, code="disk-fault", where=str(path))
        own = torch.load(io.BytesIO(content), weights_only=True)
        reached = self._ranks.gather(set(own))
        guides = {
            name: Guide(**own[name])
            for name in self._linears[index]
            if all(name in names for names in reached)
        }
        for guide in guides.values() if self._ranks.count > 1 else ():
            guide.products = self._ranks.sum(guide.products.float()).bfloat16()
        return guides

    def _save(self, index: int, guides: Mapping[str, Guide]) -> None:
        for name, guide in guides.items():
            if not guide.products.isfinite().all():
                raise JobError(
                    f"The gradient at {name} is not finite.",
                    'A float16 model may need bfloat16 in its config.json. Or use method = "gptq".',
                    code="activations-not-finite",
                    module=name,
                )
        stored = {
            name: vars(Guide(own.token_energy.cpu(), own.products.bfloat16().cpu()))
            for name, own in guides.items()
        }
        torch.save(stored, content := io.BytesIO())
        write_atomically(self._path(index), sealed(content.getvalue()))

    def _path(self, index: int) -> Path:
        return self._folder / f"guides-{index}"
