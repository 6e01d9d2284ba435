"""Schemes that load on a card, yet do not run there as their names promise."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mqtui.containers.container import WeightSet
from mqtui.errors import Problem
from mqtui.formats.schemes import Scheme
from mqtui.runtimes.gpus import Gpu, gpu_name, native_capability
from mqtui.runtimes.serving.kernels import lacks_usual_kernel
from mqtui.text import counted

_FAST_GROUP_SIZES = (None, 32, 64, 128)
"""The Marlin kernels take these. Humming takes the rest on Hopper; elsewhere Exllama or Triton may."""


def check_speed(written: Sequence[WeightSet], gpu: Gpu) -> Iterator[Problem]:
    if not (generation := gpu.generation):
        return
    by_scheme: dict[Scheme, list[WeightSet]] = defaultdict(list)
    for own in written:
        if own.scheme and own.module.kind != "embedding":
            by_scheme[own.scheme].append(own)
    for scheme, modules in by_scheme.items():
        if found := _slowdown(scheme, generation):
            code, effect, remedy = found
            count = counted(sum(len(own.modules) for own in modules), "module")
            cause = f"On the {gpu.name}, {scheme.label} ({count}) {effect}."
            yield Problem("warning", cause, remedy, code=code, module=modules[0].module.name)
        experts = [own for own in modules if own.is_routed]
        if experts and generation == 10.0 and scheme.format == "mxfp4" and not scheme.activations:
            cause = (
                f"On the {gpu.name}, vLLM quantizes the activations of {scheme.label} experts too, "
                "so it is less accurate than measured. The serve command selects FP8 over FP4 where it can."
            )
            remedy = "For this card, use NVFP4A16 or W4A16."
            yield Problem("warning", cause, remedy, code="activations-quantized", module=experts[0].name)


def _slowdown(scheme: Scheme, generation: float) -> tuple[str, str, str] | None:
    if lacks_usual_kernel(scheme, generation):
        effect = "needs Triton's slower kernel, which the serve command selects"
        return "slow-kernel", effect, "For this card, use FP8_DYNAMIC."
    if scheme.is_integer and scheme.activations and scheme.bits < 8:
        return "runs-weight-only", "mostly runs weight-only", "W4A16 is as small and as fast there."
    if generation < (native := native_capability(scheme)):
        other = "W4A16" if scheme.bits < 8 else "FP8_DYNAMIC" if generation >= 8.9 else "W8A8"
        remedy = (
            f"Native {scheme.format.upper()} needs {gpu_name(native)} or newer. For this card, use {other}."
        )
        return "runs-weight-only", "runs weight-only, with 16-bit activations", remedy
    if scheme.is_integer and scheme.group_size not in _FAST_GROUP_SIZES and generation != 9.0:
        return "slow-kernel", "may get a slow kernel", "Use a group_size of 32, 64 or 128."
    return None
