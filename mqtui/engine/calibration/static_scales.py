"""Activation and KV-cache scales, from the largest values that the calibration text produced."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mqtui.checkpoint.roles import fused_siblings, without_expert
from mqtui.engine.calibration.observe import LayerInput
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.model.activations import tap_cache
from mqtui.errors import JobError
from mqtui.formats.compressed_tensors import CACHE_SCALES
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import GRIDS, nvfp4_global_scale


def input_scales(
    plan: Plan, reader: Reader, names: Iterable[str], seen: Mapping[str, LayerInput]
) -> Iterator[tuple[str, Tensor]]:
    """Servers keep one scale for a fused set, and for a projection of all a layer's experts; so do we."""
    amax: dict[str, float] = defaultdict(float)
    for name, observed in seen.items():
        amax[_sharers(name)] = max(amax[_sharers(name)], observed.amax)
    for name in names:
        entry = plan.entry_of[name]
        assert entry.scheme and entry.scheme.activations
        tensor = f"{name}.{entry.measured_scale}"
        if _sharers(name) not in amax:
            raise unmeasured(name)
        if entry.measured_scale == "input_scale":
            grid = GRIDS["int8" if entry.scheme.activations.type == "int" else "e4m3"]
            yield tensor, _covering(plan, tensor, amax[_sharers(name)] / grid.half_range)
        elif (kept := _kept_global_scale(plan, name)) is not None:
            yield tensor, reader.tensor(kept)
        else:
            yield tensor, torch.tensor([nvfp4_global_scale(amax[_sharers(name)])])


@contextmanager
def observing_caches(
    attention: Mapping[str, nn.Module], config: PreTrainedConfig
) -> Iterator[dict[str, float]]:
    """Fill a dict with the largest key or value behind each scale, by the scale's tensor name."""
    amax: dict[str, float] = {}

    def record(name: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for scale, x in zip(CACHE_SCALES, (keys, values), strict=True):
            largest = float(x.abs().max().nan_to_num(math.inf, math.inf))
            amax[f"{name}.{scale}"] = max(amax.get(f"{name}.{scale}", 0.0), largest)
        return keys, values

    with ExitStack() as hooks:
        for name, module in attention.items():
            hooks.enter_context(tap_cache(module, config, partial(record, name)))
        yield amax


def cache_scales(plan: Plan, names: Iterable[str], amax: Mapping[str, float]) -> Iterator[tuple[str, Tensor]]:
    for name in names:
        for tensor in (f"{name}.{scale}" for scale in CACHE_SCALES):
            if not math.isfinite(amax.get(tensor, math.nan)):
                raise JobError(
                    f"{name} put nothing finite in the KV cache, so it has no scale.",
                    "Remove kv_cache.",
                    code="scale-not-measurable",
                    module=name,
                )
            yield tensor, _covering(plan, tensor, amax[tensor] / GRIDS["e4m3"].half_range)


def unmeasured(name: str) -> JobError:
    return JobError(
        f"Calibration text never reaches {name}, so its activation scale cannot be measured.",
        "Exclude it or give it a dynamic scheme.",
        code="scale-not-measurable",
        module=name,
    )


def _sharers(name: str) -> str:
    return fused_siblings(without_expert(name))[0]


def _kept_global_scale(plan: Plan, name: str) -> str | None:
    """The stored scale of a fused sibling that stays as it is."""
    for sibling in plan.checkpoint.fused_set(plan.checkpoint.selectable[name]):
        if "input_global_scale" in plan.entry_of[sibling.name].carried:
            return sibling.tensors["input_global_scale"].name
    return None


def _covering(plan: Plan, tensor: str, scale: float) -> Tensor:
    """`scale` rounded up to the tensor's dtype, so that nothing seen clips. Any scale suits all zeros."""
    dtype = DTYPES[plan.tensors[tensor].dtype]
    stored = torch.tensor([max(scale, torch.finfo(dtype).tiny) if scale else 1.0]).to(dtype)
    return stored if float(stored) >= scale else stored.nextafter(stored * 2)
