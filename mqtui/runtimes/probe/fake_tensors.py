"""Fake tensors, which take no memory, and a record of which stored tensors were copied into each.

PyTorch's meta device will not do, because loaders read small values and check devices. A fake tensor is
a CPU tensor over read-only pages of zeros. An operation on one computes only the shape of its result.
"""

import mmap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

MAX_REAL_BYTES = 1 << 19
_DTYPES = {
    "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "BOOL": "bool", "U8": "uint8",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_E8M0_ONE = 127
_FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "randn", "rand"}
_LIKE_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full"}


@dataclass
class Provenance:
    """Where the values of one storage came from, and how much of it is still unwritten."""

    is_fake: bool = False
    unwritten_bytes: int = 0
    sources: set[str] = field(default_factory=set)
    """The checkpoint's tensors that went into it."""


def provenance(tensor: torch.Tensor) -> Provenance:
    notes = vars(tensor.untyped_storage())
    if "provenance" not in notes:
        notes["provenance"] = Provenance()
    found: Provenance = notes["provenance"]
    return found


def _allocate(like: torch.Tensor) -> torch.Tensor:
    """Make a CPU tensor like this meta tensor: filled with ones if it is small, and fake otherwise."""
    size_bytes = like.untyped_storage().nbytes()
    if size_bytes <= MAX_REAL_BYTES:
        return torch.ones_like(like, device="cpu")
    pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the pages are not writable
        tensor = torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())
    provenance(tensor).is_fake = True
    return tensor.data


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class FakeTensorMode(TorchDispatchMode):
    """In this mode, large tensors are fake and every storage records its `Provenance`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[str] = set()
        """The checkpoint's tensors that an operation has read, without taking integers for floats."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it slows every operation

    def checkpoint(self, request: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a placeholder for each stored tensor. Every scale in them is one."""
        for name, (dtype, shape) in sorted(request["tensors"].items()):
            if name in request["values"]:
                tensor = torch.tensor(request["values"][name])
            else:
                value = _E8M0_ONE if dtype == "U8" else 0 if dtype[0] == "I" else 1
                tensor = torch.full(shape, value, dtype=getattr(torch, _DTYPES[dtype]), device="cpu")
            provenance(tensor).sources.add(name)
            yield name, tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        name = op._opname
        inputs = list(_tensors((*args, *kwargs.values())))
        records = [provenance(tensor) for tensor in inputs]
        is_in_place = name.endswith("_") and not name.endswith("__")
        if any(record.is_fake for record in records) or self._makes_a_large_tensor(name, args, kwargs):
            result = self._shapes_only(op, args, kwargs, is_in_place)
        else:
            result = op(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            self.read.update(*(record.sources for record in records))
        elif "empty" in name:
            provenance(result).unwritten_bytes = result.nbytes
        else:
            own = provenance(result)
            own.unwritten_bytes -= result.nbytes
            # Integer codes that are copied into floats, or the reverse, are misread.
            if name != "copy_" or args[0].is_floating_point() == inputs[-1].is_floating_point():
                for record in records:
                    if record is not own or not is_in_place:
                        self.read |= record.sources
                        own.sources |= record.sources
        return result

    @staticmethod
    def _makes_a_large_tensor(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name not in _FACTORIES and name not in _LIKE_FACTORIES:
            return False
        shape = args[0] if name in _FACTORIES else args[1]
        return bool(prod(shape) * 4 > MAX_REAL_BYTES) and str(kwargs.get("device")) != "meta"

    @staticmethod
    def _shapes_only(op: Any, args: Any, kwargs: dict[str, Any], is_in_place: bool) -> Any:
        if op._opname == "copy_":
            args[1].expand_as(args[0])  # raises where the copy would
            return args[0]
        if is_in_place:
            return args[0]
        if op._opname == "_local_scalar_dense":
            return 1
        stays_meta = str(kwargs.get("device")) == "meta"
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        try:
            shapes = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except NotImplementedError as error:
            raise RuntimeError(f"no mock for {op}, whose result's shape depends on values") from error
        return shapes if stays_meta else tree_map_only(torch.Tensor, _allocate, shapes)
