"""The module quantizer: how streaming, calibration and `fit` all turn a matrix into codes and scales."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from mqtui.formats.format import PACKED
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import SCALE_DTYPES, stored_scale_dtype
from mqtui.plan.entries import ModulePlan
from mqtui.preset.methods import METHODS
from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Codec, Element, Encoded, Quantized, ScaleType, nvfp4_global_scale
from mqtui_kernels.ggml import GGML_CODECS

_SCALE_TYPES = {dtype: name for name, dtype in SCALE_DTYPES.items()} | {"F8_E8M0": "e8m0"}

Parts = Callable[[], Iterable[Tensor]]
"""Yields a matrix, some rows at a time. It is called once for each pass."""


class MatrixScales(NamedTuple):
    """The scales that span a whole matrix, so that they must be known before any row is encoded."""

    global_scale: float = 1.0
    tensor_scale: float | None = None


@dataclass(frozen=True)
class Quantizer:
    backend: Backend
    codec: Codec
    n_candidates: int
    per_tensor: bool

    @classmethod
    def planned(cls, entry: ModulePlan, backend: Backend) -> Self:
        scheme, group = entry.scheme, entry.group
        assert scheme and group and entry.rounding
        codec = make_codec(
            scheme,
            entry.module.shape[1],
            entry.scale_dtype,
            entry.storage == PACKED,
            bool(group.signed_scales),
        )
        n_candidates = group.n_candidates if METHODS[entry.rounding].searches_scales else 1
        return cls(backend, codec, n_candidates, scheme.strategy == "tensor")

    @classmethod
    def trial(
        cls, scheme: Scheme, shape: tuple[int, ...], float_dtype: str, n_candidates: int, backend: Backend
    ) -> Self:
        """As a plan would quantize a module of this shape, if it gave it this scheme."""
        codec = make_codec(
            scheme, shape[1], stored_scale_dtype(scheme, float_dtype), scheme.storage == PACKED
        )
        return cls(backend, codec, n_candidates, scheme.strategy == "tensor")

    def matrix_scales(
        self, parts: Parts, importance: Tensor | None = None, amax: float | None = None
    ) -> MatrixScales:
        """Nothing is read where every scale lies within a few rows. `amax` saves a pass if it is known."""
        if not (self.per_tensor or self.codec.has_global_scale):
            return MatrixScales()
        amax = max(map(self.backend.amax, parts())) if amax is None else amax
        if self.codec.has_global_scale:
            return MatrixScales(global_scale=nvfp4_global_scale(amax))
        return MatrixScales(tensor_scale=self._search_tensor_scale(parts, amax, importance))

    def encode(
        self, weight: Tensor, importance: Tensor | None = None, scales: MatrixScales | None = None
    ) -> Encoded:
        """Without `scales`, the weight is a whole matrix that shares no scale with another."""
        scales = scales or self.matrix_scales(lambda: [weight], importance)
        return self.backend.encode(
            weight, self.codec, n_candidates=self.n_candidates, importance=importance, **scales._asdict()
        )

    def codes(self, weight: Tensor, importance: Tensor | None, scales: MatrixScales) -> Quantized:
        """As `encode`, for weights that are known to be finite. It does not wait for a GPU."""
        options = {"n_candidates": self.n_candidates, "importance": importance, **scales._asdict()}
        return self.backend.encode(weight, self.codec, measure=False, **options).quantized

    def decode(self, quantized: Quantized, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.backend.decode(quantized, self.codec, columns, dtype)

    def round_trip(
        self, weight: Tensor, importance: Tensor | None = None, scales: MatrixScales | None = None
    ) -> Tensor:
        """The weight as it would be stored, in fp32."""
        return self.decode(self.encode(weight, importance, scales).quantized, weight.shape[1])

    def _search_tensor_scale(self, parts: Parts, amax: float, importance: Tensor | None) -> float:
        codec = self.codec
        # Integers gain from clipping their outliers; floats, from shifting their grid within an octave.
        factors = torch.logspace(0, -1.5 if codec.grid.is_integer else 0.9, self.n_candidates, base=2)
        scales = (factors * amax / codec.grid.half_range).clamp(codec.min_scale, codec.max_scale)
        errors = dict.fromkeys(scales.to(codec.scale_dtype).tolist(), 0.0)
        for weight in parts() if len(errors) > 1 else ():
            for scale in errors:
                errors[scale] += self._error(weight, MatrixScales(tensor_scale=scale), importance)
        return float(min(errors, key=errors.__getitem__))

    def _error(self, weight: Tensor, scales: MatrixScales, importance: Tensor | None) -> float:
        if importance is None:
            return self.encode(weight, scales=scales).squared_error
        return float(self.round_trip(weight, scales=scales).sub_(weight).square_().sum(0) @ importance)


def make_codec(scheme: Scheme, columns: int, scale_dtype: str, packed: bool, signed: bool = False) -> Codec:
    """A scale per tensor is handled as the same scale on every row, so that rows can be streamed."""
    if codec := GGML_CODECS.get(scheme.definition.element):
        return codec
    block_rows, group_size = scheme.tile(1, columns)
    element, scale_type = (
        cast(Element, scheme.definition.element),
        cast(ScaleType, _SCALE_TYPES[scale_dtype]),
    )
    return Codec(
        element, scale_type, group_size, block_rows, scheme.symmetric, packed or not scheme.is_integer, signed
    )
