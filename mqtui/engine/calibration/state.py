"""What passes from one block of the calibration to the next, in batches that the device can hold."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from zipfile import ZipFile

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mqtui.engine.hardware.memory import is_out_of_memory, memory_of
from mqtui.engine.io.files import make_durable
from mqtui.engine.model.blocks import Batch, mixed, text_batches
from mqtui.engine.model.step import States
from mqtui.errors import JobError
from mqtui.plan.memory import Footprint
from mqtui.plan.workload import batch_rows


@dataclass
class PassState:
    """All that a resumed run needs."""

    batches: list[Batch]
    original: States = None
    quantized: States = None
    """The same activations in the model as quantized so far, for GPTQ; none while the two are equal."""
    idle: tuple[str, ...] = ()
    """The modules that no token has reached."""
    untransformed: tuple[tuple[str, str], ...] = ()
    """Each transform with a module that it has skipped."""

    @classmethod
    def start(cls, tokens: Tensor, images: list[Batch], footprint: Footprint, device: torch.device) -> Self:
        rows = batch_rows(footprint, tokens.shape[1], memory_of(device).free_bytes, device.type == "cpu")
        return cls(mixed(text_batches(tokens.clone(), rows), images))

    @property
    def batch_rows(self) -> int:
        return max(len(batch["input_ids"]) for batch in self.batches)

    def halved(self) -> Self:
        """The same state in batches of half the size."""
        step = (self.batch_rows + 1) // 2
        tokens = [batch["input_ids"] for batch in self.batches]
        cuts = [
            (index, range(start, min(start + step, len(ids))))
            for index, ids in enumerate(tokens)
            for start in range(0, len(ids), step)
        ]

        def split(states: States) -> States:
            return states and [
                (_rows_of(states[index][0], tokens[index], rows), _first_axis(states[index][1], rows))
                for index, rows in cuts
            ]

        batches = [
            _first_axis(self.batches[index], rows) if len(tokens[index]) > 1 else self.batches[index]
            for index, rows in cuts
        ]
        return replace(self, batches=batches, original=split(self.original), quantized=split(self.quantized))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged. torch writes checksums, but does not read them."""
        try:
            with ZipFile(path) as archive:
                if archive.testzip():
                    return None
            return cls(**torch.load(path, weights_only=True, mmap=True))
        except Exception as error:  # a damaged archive fails in many ways
            if is_out_of_memory(error):
                raise
            return None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            try:
                torch.save(vars(self), stream)
            except RuntimeError as error:  # torch wraps a full disk's OSError
                remedy = "Free some space; the same job then carries on."
                raise JobError(
                    f"Writing {path} failed.", remedy, code="disk-fault", where=str(path)
                ) from error
        for written in (path, path.parent, path.parent.parent):
            make_durable(written)


def _rows_of(tree: Any, tokens: Tensor, rows: range) -> Any:
    """Some rows of what a block returned for a batch. A few families put other axes before the batch's."""

    def cut(tensor: Tensor) -> Tensor:
        axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis : axis + 2] == tokens.shape]
        if not axes and tensor.shape[:1] != tokens.shape[:1]:
            return tensor
        return tensor.narrow(axes[0] if axes else 0, rows.start, len(rows))

    return tree_map_only(Tensor, cut, tree)


def _first_axis(tree: Any, rows: range) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows.start : rows.stop], tree)
