"""The interface that the three back ends share."""

from __future__ import annotations

import hashlib
import importlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from mqtui_kernels.codec import Codec, Encoded, Quantized
    from mqtui_kernels.sweep import Panel, Swept

_CLASSES = {
    "reference": ("reference", "ReferenceBackend"),
    "cpu": ("cpu.backend", "CpuBackend"),
    "triton": ("gpu.backend", "TritonBackend"),
}


class Backend(Protocol):
    """Tensors in, tensors out, on one device. Every method may be called from several threads."""

    name: str

    def encode(
        self,
        weight: Tensor,
        codec: Codec,
        *,
        n_candidates: int = 1,
        importance: Tensor | None = None,
        global_scale: float = 1.0,
        tensor_scale: float | None = None,
        measure: bool = True,
    ) -> Encoded:
        """Quantize a bf16, fp16 or fp32 matrix [N, K]. Raises `NonFiniteError` on NaN or infinity.

        One candidate is plain rounding (`rtn`); more search for each group's best scale (`mse`), weighing
        the columns by `importance` (fp32 [K], the mean squared input). `tensor_scale`, a value that the
        codec can store, replaces every scale, and nothing is searched.

        Without `measure`, the caller vouches for finite weights and does not read the sums, so a GPU back end
        does not wait for its kernel.
        """

    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        """The matrix [N, columns], computed in fp32 and rounded once to `dtype`."""

    def sweep(self, panel: Panel) -> Swept:
        """Round a panel of columns in turn, each after taking on the errors of those before it (GPTQ)."""

    def amax(self, weight: Tensor) -> float:
        """The largest magnitude. Raises `NonFiniteError` on NaN or infinity."""


def load_backend(name: str) -> Backend:
    """Import a back end. One that cannot run here raises ImportError or RuntimeError with the reason."""
    if name not in _CLASSES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_CLASSES)}")
    module, class_name = _CLASSES[name]
    backend: Backend = getattr(importlib.import_module(f"mqtui_kernels.{module}"), class_name)()
    return backend


@cache
def source_digest() -> str:
    """Part of every compiled kernel's cache key: the compilers miss changes to the plain Python it uses."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
