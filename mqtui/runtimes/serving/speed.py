"""Schemes that load on a card, yet do not run there as fast as their names promise."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mqtui.checkpoint.checkpoint import cohorts_text
from mqtui.errors import Problem
from mqtui.formats.schemes import Scheme
from mqtui.runtimes.gpus import Gpu, gpu_name, native_capability
from mqtui.runtimes.serving.weights import Written

_FAST_GROUP_SIZES = (None, 32, 64, 128)
"""Marlin's. Only on Hopper does Humming take all the others; elsewhere some fall to Exllama or Triton."""


def check_speed(written: Sequence[Written], gpu: Gpu) -> Iterator[Problem]:
    if not (generation := gpu.generation):
        return
    by_scheme: dict[Scheme, list[Written]] = defaultdict(list)
    for own in written:
        if own.scheme and not own.module.place.mtp and own.module.kind != "embedding":
            by_scheme[own.scheme].append(own)
    for scheme, modules in by_scheme.items():
        if found := _shortfall(scheme, generation):
            code, fate, remedy = found
            cause = (
                f"On the {gpu.name}, {scheme.label} {fate}: {cohorts_text(own.modules for own in modules)}."
            )
            yield Problem("warning", cause, remedy, code=code, module=modules[0].module.name)


def _shortfall(scheme: Scheme, generation: float) -> tuple[str, str, str] | None:
    if scheme.is_integer and scheme.activations and scheme.bits < 8:
        return "runs-weight-only", "mostly runs weight-only", "W4A16 is as small and as fast there."
    if generation < (native := native_capability(scheme)):
        other = "W4A16" if scheme.bits < 8 else "FP8_DYNAMIC" if generation >= 8.9 else "W8A8"
        remedy = f"Its own speed starts with {gpu_name(native)}. For this card, use {other}."
        return "runs-weight-only", "runs weight-only, with 16-bit activations", remedy
    if scheme.is_integer and scheme.group_size not in _FAST_GROUP_SIZES and generation != 9.0:
        return "slow-kernel", "may get a slow kernel", "Use a group_size of 32, 64 or 128."
    return None
