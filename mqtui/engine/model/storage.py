"""Where activations wait between the steps of calibration: in the host's memory, or on disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import memory_of
from mqtui.events import Note
from mqtui.locations import cache_folder
from mqtui.plan.memory import Footprint
from mqtui.plan.workload import spills


@dataclass(frozen=True)
class Storage:
    folder: Path | None = None
    """Without one, tensors stay in memory."""

    def keep(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the CPU."""
        if self.folder is None or not tensor.numel():
            return tensor.detach().to("cpu", dtype, copy=True)
        return _on_disk(tensor.detach().to("cpu", dtype), self.folder)

    def keep_all(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self.keep, tree)


IN_MEMORY = Storage()


def choose_storage(checkpoint: Checkpoint, tokens: int, folder: Path, context: RunContext) -> Storage:
    free_bytes = memory_of(torch.device("cpu")).free_bytes // context.ranks.local_count
    if not spills(Footprint.of(checkpoint), tokens, free_bytes):
        return IN_MEMORY
    context.emit(Note(message="The activations would not fit the host's memory, so they wait on disk."))
    return Storage(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for work that has no output. The user's cache comes first, since /tmp is often memory."""
    parent = cache_folder()
    with suppress(OSError):
        parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(
        prefix="activations-", dir=parent if os.access(parent, os.W_OK) else None
    ) as folder:
        yield Path(folder)


def _on_disk(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that is mapped from an unnamed file, which goes with the tensor even if the job is killed.

    The system caches what it has room for. The file is written before it is mapped, since a full disk would
    kill a process that wrote through the mapping.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, prefix="activations-") as file:
        file.write(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
