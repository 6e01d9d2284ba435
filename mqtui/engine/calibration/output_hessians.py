"""Output Hessians: summed in one backward pass before calibration, and kept in a file for each block."""

import io
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from mqtui.atomic import read_cache, sealed, write_atomically
from mqtui.engine.calibration.backward import Observer, backpropagate
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.methods.output_hessian import OutputHessian
from mqtui.engine.model.blocks import Batch, token_count
from mqtui.engine.model.runner import Runner
from mqtui.errors import JobError
from mqtui.events import Emit
from mqtui.plan.workload import guide_rows


class OutputHessians:
    def __init__(self, linears: Sequence[Mapping[str, nn.Linear]], folder: Path, ranks: Ranks) -> None:
        """`linears` are each block's layers whose method needs gradients."""
        self._linears, self._folder, self._ranks = linears, folder, ranks
        self._rows = guide_rows([layer.out_features for own in linears for layer in own.values()])

    def are_missing(self, indices: Iterable[int]) -> bool:
        return any(self._linears[index] and read_cache(self._path(index)) is None for index in indices)

    def measure(
        self,
        runner: Runner,
        batches: list[Batch],
        seed: int,
        emit: Emit,
        others: Mapping[nn.Linear, Observer],
    ) -> list[Tensor]:
        """Returns the gradients at the first block's input. The `others` observe the same pass."""
        hessians: dict[str, OutputHessian] = {}

        def add(name: str, _: Tensor, gradient: Tensor) -> None:
            if name not in hessians:
                hessians[name] = OutputHessian.empty(gradient.shape[1], self._rows, gradient.device)
            hessians[name].add(gradient)

        def save(index: int) -> None:
            if self._linears[index]:
                # A layer that the gradient does not reach for every token gets none.
                count = token_count(batches)
                self._save(
                    index, {name: own for name, own in hessians.items() if len(own.squared_norms) == count}
                )
            hessians.clear()

        observers = {layer: partial(add, name) for own in self._linears for name, layer in own.items()}
        return backpropagate(runner, batches, {**observers, **others}, seed, self._folder, emit, save)

    def of_block(self, index: int) -> dict[str, OutputHessian]:
        """On the CPU, summed over all the ranks, each of which must ask."""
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
        hessians = {
            name: OutputHessian(**own[name])
            for name in self._linears[index]
            if all(name in names for names in reached)
        }
        for hessian in hessians.values() if self._ranks.count > 1 else ():
            hessian.blocks = self._ranks.sum(hessian.blocks.float()).bfloat16()
            hessian.tokens = sum(self._ranks.gather(hessian.tokens))
        return hessians

    def _save(self, index: int, hessians: Mapping[str, OutputHessian]) -> None:
        for name, hessian in hessians.items():
            if not hessian.blocks.isfinite().all():
                raise JobError(
                    f"The gradient at {name} is not finite.",
                    'A float16 model may need bfloat16 in its config.json. Or use method = "gptq".',
                    code="activations-not-finite",
                    module=name,
                )
        stored = {
            name: vars(OutputHessian(own.squared_norms.cpu(), own.blocks.bfloat16().cpu(), own.tokens))
            for name, own in hessians.items()
        }
        torch.save(stored, content := io.BytesIO())
        write_atomically(self._path(index), sealed(content.getvalue()))

    def _path(self, index: int) -> Path:
        return self._folder / f"output-hessians-{index}"
