"""Quantize a module under each scheme with the real kernels, and weigh what was lost."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor

from mqtui.checkpoint.checkpoint import ModuleSet
from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.damage import naming_non_finite
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.sensitivity.fisher import Fisher
from mqtui.fit.measurement import Rounding
from mqtui.fit.options import KEEP
from mqtui.formats.schemes import BLOCK_SIZE, Scheme
from mqtui.preset.methods import METHODS, Needs
from mqtui_kernels.codec import Encoded

_PART_WEIGHTS = 1 << 21
_SAMPLED_EXPERTS = 8


def divergences(
    reader: Reader, module: Module, schemes: Collection[Scheme], rounding: Rounding, fisher: Fisher
) -> dict[Scheme, float]:
    """The KL that each scheme would cause in this module alone."""
    costs = {scheme: fisher.input_costs.get(scheme, 0.0) for scheme in schemes}
    if not fisher.columns.any():  # as in an expert that the text never chose
        return costs
    importance = (
        fisher.inputs.importance() if Needs.IMPORTANCE in rounding.needs and fisher.inputs.tokens else None
    )
    own, even = dict.fromkeys(schemes, 0.0), dict.fromkeys(schemes, 0.0)
    for scheme, quantizer, rows, weight, encoded in _trials(reader, module, schemes, rounding, importance):
        error = quantizer.decode(encoded.quantized, module.shape[1]).sub_(weight)
        own_part, even_part = fisher.weight_costs(error, rows)
        own[scheme] += own_part
        even[scheme] += even_part
    if fisher.solved_scheme and even[fisher.solved_scheme]:
        # The scale search protects the few important columns better the coarser the grid is, while error
        # feedback protects them on any grid. So costs follow each scheme's unweighted error, in the
        # proportion that the scheme of the solver's trial showed.
        own = {
            scheme: own[fisher.solved_scheme] * even[scheme] / even[fisher.solved_scheme]
            for scheme in schemes
        }
    return {scheme: costs[scheme] + fisher.remaining * own[scheme] for scheme in schemes}


def relative_errors(
    reader: Reader, module_set: ModuleSet, schemes: Collection[Scheme], rounding: Rounding
) -> dict[Scheme, float]:
    """Squared error over squared norm. A layer's experts count as one module, and a few stand for all."""
    errors, norms = dict.fromkeys(schemes, 0.0), dict.fromkeys(schemes, 0.0)
    for module in module_set[:: max(1, len(module_set) // _SAMPLED_EXPERTS)]:
        for scheme, *_, encoded in _trials(reader, module, schemes, rounding, None):
            errors[scheme] += encoded.squared_error
            norms[scheme] += encoded.squared_norm
    return {scheme: errors[scheme] / (norms[scheme] or 1.0) for scheme in schemes}


def trial_quantizer(reader: Reader, module: Module, scheme: Scheme, rounding: Rounding) -> Quantizer:
    n_candidates = KEEP.n_candidates if METHODS[rounding.method].searches_scales else 1
    plain = Quantizer.trial(scheme, module.shape, reader.checkpoint.float_dtype, n_candidates, reader.backend)
    signed = rounding.signed_scales and scheme.admits_signed_scales
    return replace(plain, codec=replace(plain.codec, signed_scales=signed))


def _trials(
    reader: Reader, module: Module, schemes: Collection[Scheme], rounding: Rounding, importance: Tensor | None
) -> Iterator[tuple[Scheme, Quantizer, range, Tensor, Encoded]]:
    height, width = module.shape
    step = max(1, _PART_WEIGHTS // width // BLOCK_SIZE) * BLOCK_SIZE
    cuts = [range(start, min(start + step, height)) for start in range(0, height, step)]
    quantizers = {scheme: trial_quantizer(reader, module, scheme, rounding) for scheme in schemes}

    def parts() -> Iterator[Tensor]:
        return (reader.weight(module, rows) for rows in cuts)

    with naming_non_finite(module):
        scales = {scheme: quantizers[scheme].matrix_scales(parts, importance) for scheme in schemes}
        for rows, weight in zip(cuts, parts(), strict=True):
            for scheme, quantizer in quantizers.items():
                yield scheme, quantizer, rows, weight, quantizer.encode(weight, importance, scales[scheme])
