"""The interface that the three back ends share."""

import hashlib
import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from mqtui_kernels.checks import check_weight
from mqtui_kernels.codec import Codec, Encoded, EncodedStack, NonFiniteError, Quantized
from mqtui_kernels.ldlq import Panel, RoundedPanel

_CLASSES = {
    "reference": ("reference", "ReferenceBackend"),
    "cpu": ("cpu.backend", "CpuBackend"),
    "triton": ("gpu.backend", "TritonBackend"),
}
ALIASES = {"cuda": "triton", "numba": "cpu", "torch": "reference"}


class Backend(ABC):
    """Tensors in, tensors out, on one device. Every method may be called from several threads."""

    name: str

    @abstractmethod
    def encode_many(
        self,
        weights: Tensor,
        codec: Codec,
        global_scales: Sequence[float],
        *,
        n_candidates: int = 1,
        importance: Tensor | None = None,
        tensor_scale: float | None = None,
        measure: bool = True,
    ) -> EncodedStack:
        """Quantize bf16, fp16 or fp32 matrices [B, N, K]. Raises `NonFiniteError` on NaN or infinity.

        One candidate is plain rounding (`rtn`); more search for each group's best scale (`mse`), weighing
        the columns by `importance` (fp32 [K], the mean squared input). `tensor_scale`, a value that the
        codec can store, replaces every scale, and nothing is searched.

        Without `measure`, the caller vouches for finite weights and does not read the sums, so a GPU back end
        does not wait for its kernel.
        """

    @abstractmethod
    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        """The matrix [N, columns], computed in fp32 and rounded once to `dtype`."""

    @abstractmethod
    def round_panel(self, panel: Panel) -> RoundedPanel:
        """Round a panel of columns in turn, with error feedback from those before (GPTQ, or LDLQ)."""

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
        """`encode_many` for one matrix [N, K]."""
        return self.encode_many(
            weight[None],
            codec,
            [global_scale],
            n_candidates=n_candidates,
            importance=importance,
            tensor_scale=tensor_scale,
            measure=measure,
        )[0]

    def pack(self, values: Tensor, codec: Codec) -> Tensor:
        """Grid values [N, K] as stored codes. Under a scale of 1, encoding rounds nothing and only packs."""
        unscaled = replace(codec, symmetric=True, signed_scales=False, super_block=None)
        return self.encode(values, unscaled, tensor_scale=1.0, measure=False).quantized.codes

    def amax(self, weight: Tensor) -> float:
        """The largest magnitude. Raises `NonFiniteError` on NaN or infinity."""
        check_weight(weight)
        largest = self._amax(weight.detach()) if weight.numel() else 0.0
        if not math.isfinite(largest):
            raise NonFiniteError
        return largest

    def _amax(self, weight: Tensor) -> float:
        return float(torch.linalg.vector_norm(weight, math.inf))


def load_backend(name: str) -> Backend:
    """Import a back end. One that cannot run here raises ImportError or RuntimeError with the reason."""
    if (name := ALIASES.get(name, name)) not in _CLASSES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_CLASSES)}")
    module, class_name = _CLASSES[name]
    backend: Backend = getattr(importlib.import_module(f"mqtui_kernels.{module}"), class_name)()
    return backend


@cache
def source_digest() -> str:
    """Part of every compiled kernel's cache key: the compilers miss changes to the plain Python it uses."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
