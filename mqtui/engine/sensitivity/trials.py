"""Quantize a sample of a module's rows under each scheme with the real kernels, and weigh what was lost."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import ModuleSet
from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.quantize.damage import naming_non_finite
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.sensitivity.fisher import Fisher, Fishers
from mqtui.fit.effort import UNWEIGHTED_ROWS, tried_modules, tried_rows
from mqtui.fit.measurement import Rounding
from mqtui.fit.options import KEEP
from mqtui.formats.schemes import Scheme
from mqtui.preset.methods import METHODS


def divergences(
    reader: Reader, module_set: ModuleSet, schemes: Collection[Scheme], rounding: Rounding, fishers: Fishers
) -> dict[Scheme, float]:
    """The KL that each scheme would cause in this module set alone."""
    rows = tried_rows(module_set)
    parts = [_divergences(reader, own, schemes, rounding, fishers[own.name], rows) for own in module_set]
    return {scheme: sum(part[scheme] for part in parts) for scheme in schemes}


def _divergences(
    reader: Reader, module: Module, schemes: Collection[Scheme], rounding: Rounding, fisher: Fisher, rows: int
) -> dict[Scheme, float]:
    costs = {scheme: fisher.input_costs.get(scheme, 0.0) for scheme in schemes}
    if not fisher.columns.any():  # as in an expert that the text never chose
        return costs
    importance = fisher.inputs.importance() if fisher.inputs.tokens else None
    weight, row_weights = _sampled_rows(reader.weight(module), fisher.rows, rows)
    own, even = {}, {}
    for scheme in schemes:
        quantizer = trial_quantizer(reader, module, scheme, rounding)
        with naming_non_finite(module):
            rounded = quantizer.round_trip(
                weight, importance if rounding.calibrates(module, scheme) else None
            )
        own[scheme], even[scheme] = fisher.weight_costs(rounded.sub_(weight), row_weights)
    if (solved := fisher.solved_scheme) and even[solved]:
        # The scale search protects the few important columns better the coarser the grid is, while error
        # feedback protects them on any grid. So costs follow each scheme's unweighted error, in the
        # proportion that the scheme of the solver's trial showed.
        proportion = fisher.remaining * own[solved] / even[solved]
        own |= {
            scheme: proportion * even[scheme] for scheme in schemes if rounding.calibrates(module, scheme)
        }
    return {scheme: costs[scheme] + own[scheme] for scheme in schemes}


def _sampled_rows(weight: Tensor, row_weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` rows, with weights under which their errors add up to an estimate for all the rows.

    This is systematic sampling, in proportion to each row's Fisher information times its squared norm.
    """
    if len(weight) <= count:
        return weight, row_weights
    shares = row_weights * torch.linalg.vector_norm(weight, dim=1).float().square()
    ends = shares.cpu().double().cumsum(0)
    if not 0 < (step := float(ends[-1]) / count) < math.inf:  # trying all the rows will name the fault
        return weight, row_weights
    drawn = torch.searchsorted(ends, (torch.arange(count) + 0.5).double() * step).unique(return_counts=True)
    rows, times = (part.to(weight.device) for part in drawn)
    return weight[rows], row_weights[rows] * times * step / shares[rows]


def relative_errors(
    reader: Reader, module_set: ModuleSet, schemes: Collection[Scheme], rounding: Rounding
) -> dict[Scheme, float]:
    """Squared error over squared norm. A layer's experts count as one module, and a few stand for all."""
    errors, norms = dict.fromkeys(schemes, 0.0), dict.fromkeys(schemes, 0.0)
    for module in tried_modules(module_set):
        start = max(0, module.shape[0] - UNWEIGHTED_ROWS) // 2  # an embedding starts with special tokens
        weight = reader.weight(module, range(module.shape[0])[start : start + UNWEIGHTED_ROWS])
        for scheme in schemes:
            with naming_non_finite(module):
                encoded = trial_quantizer(reader, module, scheme, rounding).encode(weight)
            errors[scheme] += encoded.squared_error
            norms[scheme] += encoded.squared_norm
    return {scheme: errors[scheme] / (norms[scheme] or 1.0) for scheme in schemes}


def trial_quantizer(reader: Reader, module: Module, scheme: Scheme, rounding: Rounding) -> Quantizer:
    n_candidates = KEEP.n_candidates if METHODS[rounding.method].searches_scales else 1
    plain = Quantizer.trial(scheme, module.shape, reader.checkpoint.float_dtype, n_candidates, reader.backend)
    return replace(plain, codec=replace(plain.codec, signed_scales=scheme.admits_signed_scales))
