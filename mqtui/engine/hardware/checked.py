"""The spot check: a back end's first result of each kind is validated against the reference."""

import os
import shutil
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mqtui.engine.hardware.memory import is_out_of_memory
from mqtui.errors import JobError, Problem
from mqtui.events import Emit, Note
from mqtui.text import error_text
from mqtui_kernels.backends import Backend, load_backend
from mqtui_kernels.codec import Codec, EncodedStack, NonFiniteError, Quantized
from mqtui_kernels.ldlq import Panel, RoundedPanel
from mqtui_kernels.spot_check import decoding_fault, encoding_fault, rounding_fault

T = TypeVar("T")


class Rejection(NamedTuple):
    backend: str
    device: str
    code: str
    """Of the problem that was reported."""


class CheckedBackend(Backend):
    """Stands for the first of several back ends that has not failed. When the last one does, it raises."""

    def __init__(self, names: Sequence[str], device: str, emit: Emit) -> None:
        self._names, self._device, self._emit = list(names), device, emit
        self._load = cache(load_backend)
        self._passed: set[tuple[str, Hashable]] = set()
        self._lock = threading.Lock()
        self.name = names[0]
        self.rejections: list[Rejection] = []

    def encode_many(
        self, weights: Tensor, codec: Codec, global_scales: Sequence[float], **options: Any
    ) -> EncodedStack:
        searches = options.get("n_candidates", 1), options.get("tensor_scale") is None
        return self._call(
            (
                codec,
                weights.dtype,
                weights.device,
                searches,
                options.get("importance") is None,
                len(weights) > 1,
            ),
            lambda backend: backend.encode_many(weights, codec, global_scales, **options),
            lambda stack: encoding_fault(stack, weights, codec, **options),
            weights,
        )

    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        return self._call(
            (codec, dtype, quantized.codes.device),
            lambda backend: backend.decode(quantized, codec, columns, dtype),
            lambda decoded: decoding_fault(decoded, quantized, codec),
        )

    def round_panel(self, panel: Panel) -> RoundedPanel:
        return self._call(
            (panel.element, panel.output_factor is None, panel.weights.device),
            lambda backend: backend.round_panel(panel),
            lambda rounded: rounding_fault(rounded, panel),
        )

    def amax(self, weight: Tensor) -> float:
        return self._call(
            (weight.dtype, weight.device),
            lambda backend: backend.amax(weight),
            lambda largest: None if largest == self._load("reference").amax(weight) else "a wrong maximum",
            weight,
        )

    def forget(self) -> None:
        """Check every kind of result once more. Passing on synthetic rows does not vouch for real ones."""
        self._passed.clear()

    def _call(
        self,
        kind: Hashable,
        run: Callable[[Backend], T],
        fault_in: Callable[[T], str | None],
        weight: Tensor | None = None,
    ) -> T:
        while True:
            name = self.name
            if name == "reference" and self._device == "cpu":
                return run(self._load(name))
            try:
                result = run(self._load(name))
                if (name, kind) in self._passed or not (fault := fault_in(result)):
                    self._passed.add((name, kind))
                    return result
                problem = _mismatch(name, self._device, fault)
            except NonFiniteError:
                if weight is None or not weight.isfinite().all():
                    raise
                problem = _mismatch(name, self._device, "NaN for finite weights")
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                problem = _failure(name, self._device, error)
            self._reject(name, problem)

    def _reject(self, name: str, problem: Problem) -> None:
        with self._lock:
            if name != self.name:  # another thread was first
                return
            self.rejections.append(Rejection(name, self._device, problem.code))
            if name == self._names[-1]:
                other = "device" if name == "reference" else "backend"
                raise JobError(
                    problem.cause,
                    f"{problem.remedy} Meanwhile, choose another {other}; finished work is kept.",
                    code=problem.code,
                    where=problem.where,
                    options=(other,),
                ) from None
            self.name = self._names[self._names.index(name) + 1]
        going_on = f"The slower {self.name} kernels take over."
        self._emit(Note(message=f"{problem.cause} {going_on} {problem.remedy}", severity="warning"))


def c_compiler() -> str | None:
    """The one that Triton builds its launcher with."""
    return (
        shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    )


def _mismatch(name: str, device: str, fault: str) -> Problem:
    return Problem(
        "error",
        f"The {name} kernels failed their spot check on {device}: they gave {fault}.",
        "Please report this, with the output of `mqtui doctor`.",
        code="kernel-mismatch",
        where=device,
    )


def _failure(name: str, device: str, error: Exception) -> Problem:
    if isinstance(error, ImportError):
        remedy = f"Install {'llvmlite' if name == 'cpu' else name}, in a version that mqtui asks for."
    elif name == "triton" and not c_compiler():
        remedy = "Triton needs a C compiler: install gcc and Python's headers, or set CC."
    elif name == "triton":
        remedy = "Check that Python's headers are installed, and that the driver suits this build of torch."
    else:
        remedy = "Install mqtui and torch again in a fresh environment."
    cause = f"The {name} kernels do not compile or run on {device} ({error_text(error)})."
    return Problem("error", cause, remedy, code="kernel-unavailable", where=device)
