"""Quantize a module under each candidate with the real kernels, and weigh what was lost."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Cohort
from mqtui.checkpoint.layouts import layout_specs
from mqtui.checkpoint.module import Module
from mqtui.engine.evaluation.fisher import Fisher
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.codecs import make_codec
from mqtui.engine.quantize.shared_scales import naming_non_finite
from mqtui.fit.measurement import Search
from mqtui.fit.options import KEEP
from mqtui.formats.schemes import BLOCK_SIZE, Scheme
from mqtui_kernels.codec import Codec, Encoded
from mqtui_kernels.reference import nvfp4_global_scale

_PART_WEIGHTS = 1 << 21
_SAMPLED_EXPERTS = 8


def divergences(
    reader: Reader, module: Module, schemes: Collection[Scheme], search: Search, fisher: Fisher
) -> dict[Scheme, float]:
    """The KL that each scheme would cause in this module alone."""
    costs = {scheme: fisher.input_costs.get(scheme, 0.0) for scheme in schemes}
    if not fisher.seen.tokens:  # an expert that the text never chose
        return costs
    importance = fisher.seen.importance() if search == "imatrix" else None
    for scheme, codec, rows, weight, encoded in _trials(reader, module, schemes, search, importance):
        error = reader.backend.decode(encoded.quantized, codec, module.shape[1], torch.float32).sub_(weight)
        costs[scheme] += fisher.weight_cost(error, rows)
    return costs


def relative_errors(
    reader: Reader, cohort: Cohort, schemes: Collection[Scheme], search: Search
) -> dict[Scheme, float]:
    """Squared error over squared norm. A layer's experts count as one module, and a few stand for all."""
    errors, norms = dict.fromkeys(schemes, 0.0), dict.fromkeys(schemes, 0.0)
    for module in cohort[:: max(1, len(cohort) // _SAMPLED_EXPERTS)]:
        for scheme, *_, encoded in _trials(reader, module, schemes, search, None):
            errors[scheme] += encoded.squared_error
            norms[scheme] += encoded.squared_norm
    return {scheme: errors[scheme] / (norms[scheme] or 1.0) for scheme in schemes}


def _trials(
    reader: Reader, module: Module, schemes: Collection[Scheme], search: Search, importance: Tensor | None
) -> Iterator[tuple[Scheme, Codec, range, Tensor, Encoded]]:
    height, width = module.shape
    step = max(1, _PART_WEIGHTS // width // BLOCK_SIZE) * BLOCK_SIZE
    parts = [range(start, min(start + step, height)) for start in range(0, height, step)]
    codecs = {scheme: _codec(scheme, module, reader.checkpoint.float_dtype) for scheme in schemes}
    with naming_non_finite(module):
        amax = 0.0
        if any(scheme.format == "nvfp4" or scheme.strategy == "tensor" for scheme in schemes):
            amax = max(reader.backend.amax(reader.weight(module, rows)) for rows in parts)
        for rows in parts:
            weight = reader.weight(module, rows)
            for scheme, codec in codecs.items():
                encoded = reader.backend.encode(
                    weight,
                    codec,
                    n_candidates=1 if search == "rtn" else KEEP.n_candidates,
                    importance=importance,
                    global_scale=nvfp4_global_scale(amax) if scheme.format == "nvfp4" else 1.0,
                    tensor_scale=_spanning_scale(amax, codec) if scheme.strategy == "tensor" else None,
                )
                yield scheme, codec, rows, weight, encoded


def _codec(scheme: Scheme, module: Module, float_dtype: str) -> Codec:
    scale = layout_specs(scheme, scheme.storage, module.shape, float_dtype)["weight_scale"]
    return make_codec(scheme, module.shape[1], scale.dtype, scheme.storage == "pack-quantized")


def _spanning_scale(amax: float, codec: Codec) -> float:
    scale = torch.tensor(amax / codec.grid.reach).clamp(codec.min_scale, codec.max_scale)
    return float(scale.to(codec.scale_dtype))
