"""What a container does for the plan, the engine and the verifier. `registry.py` lists the containers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.gguf.tensors import Order
from mqtui.checkpoint.headers import Listed, TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.errors import Problem
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.schemes import Activations, Scheme
from mqtui.formats.tensors import Spec, Specs, tensor_bytes

if TYPE_CHECKING:  # planning starts sooner without NumPy
    import numpy as np
    from numpy.typing import NDArray

_size_bytes = lru_cache(maxsize=1024)(tensor_bytes)


@dataclass(frozen=True, eq=False)
class WeightSet:
    """Modules that are stored alike. A plan's `ModulePlan` is one too, and describes them as written."""

    modules: ModuleSet
    scheme: Scheme | None
    """The scheme that their tensors have, whatever the config says."""

    @cached_property
    def module(self) -> Module:
        """The first module, which stands for them all."""
        return self.modules[0]

    @cached_property
    def name(self) -> str:
        return self.module.name

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple([module.name for module in self.modules])

    @cached_property
    def is_routed(self) -> bool:
        return self.module.role == "moe.routed"

    @property
    def is_split_expert(self) -> bool:
        """Whether each expert has tensors of its own, rather than a slice of one stacked tensor."""
        return self.is_routed and not self.module.is_stacked

    @property
    def is_copied(self) -> bool:
        """Whether their tensors are the source's, byte for byte."""
        return True

    @property
    def storage(self) -> str:
        return self.module.layout

    @property
    def tensors(self) -> Specs:
        """The tensors of each module. A tied head has none."""
        stored = {} if self.module.tied else self.module.tensors
        return {name: Spec(tensor.dtype, tensor.shape) for name, tensor in stored.items()}


class EncodedRows(NamedTuple):
    """The same rows of B modules of one shape, as the kernels encode them."""

    scheme: Scheme
    shape: tuple[int, ...]
    """The shape of a whole module."""
    first_row: int
    codes: NDArray[np.uint8]  # [B, rows, bytes]; each row is one little-endian bit stream
    scales: NDArray[np.uint8]  # [B, blocks of rows, bytes]
    zero_points: NDArray[np.int8] | None  # [B, rows, groups]
    global_scales: Sequence[float]


class TensorPart(NamedTuple):
    """Some bytes of one parameter of each of B modules."""

    parameter: str
    start_byte: int
    data: NDArray[Any]  # [B, ...]


class Slot(NamedTuple):
    """What a container has room for, of one module."""

    is_written: bool = True
    takes_scheme: bool = True
    """If not, it has the container's `vector_dtype`, whatever a preset says."""
    parameters: tuple[str, ...] = ()
    """Those that are written, if the container has a `vector_dtype`."""


class Rearrangement(NamedTuple):
    """How a tensor differs in the file from what the model computes with."""

    row_order: Order | None = None
    column_order: Order | None = None
    """Columns move before they are rounded, since that decides which weights share a scale."""
    change: str = ""


@dataclass(frozen=True, eq=False)
class Shard:
    file: str
    header: bytes
    """Everything before the data that a job fills in."""
    listed: list[Listed]
    """The tensors under their modules' names, in the order in which they are stored."""
    offsets: list[int]
    """Where each tensor starts within the data, followed by the length of the data."""
    rearranged: Mapping[str, Rearrangement] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        return len(self.header) + self.offsets[-1]

    @cached_property
    def tensors(self) -> list[TensorInfo]:
        return [
            TensorInfo(name, self.file, dtype, shape, len(self.header) + start, _size_bytes(dtype, shape))
            for (name, dtype, shape), start in zip(self.listed, self.offsets[:-1], strict=True)
        ]


class Container(ABC):
    """By default it holds every module, and copies those that are not quantized."""

    formats = COMPRESSED_TENSORS
    """It holds the formats that name this container."""
    vector_dtype = ""
    """If it has one, it copies nothing: matrices are written anew, and the rest get this dtype."""
    embeds_side_files = False
    """Whether the shards hold the tokenizer and the settings."""
    cache_advice = ""
    """What to do instead of setting `kv_cache`, if it holds no scales for the cache."""

    def slot(self, source: Checkpoint, module: Module) -> Slot:
        return Slot()

    def tied_pair(self, source: Checkpoint) -> tuple[Module, Module] | None:
        """The embedding and the head, if the embedding's tensor serves as both even when it is quantized."""
        return None

    def problems(self, source: Checkpoint, modules: Sequence[WeightSet]) -> Iterable[Problem]:
        """Why it cannot hold these modules, and what it leaves out."""
        return ()

    @abstractmethod
    def specs(self, scheme: Scheme, shape: tuple[int, ...], scale_dtype: str) -> Specs:
        """The tensors that a quantized [out, in] module becomes. The first must be one that `pack` fills."""

    @abstractmethod
    def pack(self, rows: EncodedRows) -> Iterable[TensorPart]:
        """Where the rows' codes and scales go in those tensors."""

    @abstractmethod
    def config(
        self, source: Checkpoint, modules: Sequence[WeightSet], kv_cache: Activations | None
    ) -> dict[str, Any]:
        """The source's config, with what the container has to say about the output's weights."""

    @abstractmethod
    def lay_out(
        self, source: Checkpoint, config: Mapping[str, Any], tensors: Mapping[str, list[Listed]]
    ) -> list[Shard]:
        """The output files, given every output tensor under the source file that it comes from."""

    def metadata_files(self, config: Mapping[str, Any], shards: Sequence[Shard]) -> dict[str, bytes]:
        """The files that must stand beside the shards."""
        return {}

    @abstractmethod
    def open(self, folder: Path) -> Checkpoint:
        """Read an output back from its files alone."""

    def is_as_planned(self, written: Checkpoint, shards: Sequence[Shard]) -> bool:
        return written.tensors == {tensor.name: tensor for shard in shards for tensor in shard.tensors}

    @abstractmethod
    def check(self, checkpoint: Checkpoint, values: bool) -> Iterable[Problem]:
        """The faults in a checkpoint's metadata and, with `values`, in its scales."""
