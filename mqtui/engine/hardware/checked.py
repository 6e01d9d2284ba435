"""Kernels that earn their trust: a back end's first result of each kind is held against the reference.

Only the methods that take tensors import torch.
"""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mqtui.errors import JobError, Problem
from mqtui.events import Emit, Note
from mqtui.text import error_text
from mqtui_kernels.backends import Backend, load_backend
from mqtui_kernels.codec import Codec, Encoded, NonFiniteError, Quantized

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from mqtui_kernels.sweep import Panel, Swept

T = TypeVar("T")


class Rejection(NamedTuple):
    backend: str
    device: str
    code: str
    """Of the problem that was reported."""


class CheckedBackend:
    """Stands for the first of several back ends that has not failed. When the last one does, it raises."""

    def __init__(self, names: Sequence[str], device: str, emit: Emit) -> None:
        self._names, self._device, self._emit = list(names), device, emit
        self._loaded: dict[str, Backend] = {}
        self._passed: set[tuple[str, Hashable]] = set()
        self._lock = threading.Lock()
        self.name = names[0]
        self.rejections: list[Rejection] = []

    def encode(self, weight: Tensor, codec: Codec, **options: Any) -> Encoded:
        from mqtui_kernels.spot_check import encoding_fault

        searches = options.get("n_candidates", 1), options.get("tensor_scale") is None
        return self._call(
            (codec, weight.dtype, weight.device, searches, options.get("importance") is None),
            lambda backend: backend.encode(weight, codec, **options),
            lambda encoded: encoding_fault(encoded, weight, codec, **options),
            weight,
        )

    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        from mqtui_kernels.spot_check import decoding_fault

        return self._call(
            (codec, dtype, quantized.codes.device),
            lambda backend: backend.decode(quantized, codec, columns, dtype),
            lambda decoded: decoding_fault(decoded, quantized, codec),
        )

    def sweep(self, panel: Panel) -> Swept:
        from mqtui_kernels.sweep_check import sweeping_fault

        return self._call(
            ("sweep", panel.element, panel.row_shares is None, panel.weights.device),
            lambda backend: backend.sweep(panel),
            lambda swept: sweeping_fault(swept, panel),
        )

    def amax(self, weight: Tensor) -> float:
        return self._call(
            (weight.dtype, weight.device),
            lambda backend: backend.amax(weight),
            lambda largest: None if largest == self._load("reference").amax(weight) else "a wrong maximum",
            weight,
        )

    def rehearse(
        self, codec: Codec, dtype: torch.dtype, device: torch.device, weighted: bool = False, **options: Any
    ) -> None:
        """Compile and check a kernel on made-up rows, before there are real ones. Those are checked too."""
        from mqtui_kernels.spot_check import sample_weight

        weight = sample_weight(codec, dtype).to(device)
        self.encode(weight, codec, importance=weight[0].float().square() if weighted else None, **options)
        self.forget()

    def forget(self) -> None:
        """Every kind of result is checked once more."""
        self._passed.clear()

    def attempt(
        self,
        name: str,
        kind: Hashable,
        run: Callable[[], T],
        fault_in: Callable[[T], str | None],
        weight: Tensor | None = None,
    ) -> T | None:
        """What `run` gives with the kernels of this name; or nothing if they are, or have been, rejected."""
        if name != self.name:
            return None
        try:
            result = run()
            if (name, kind) in self._passed or not (fault := fault_in(result)):
                self._passed.add((name, kind))
                return result
            self._reject(name, _mismatch(name, self._device, fault))
        except NonFiniteError:
            if weight is None or not weight.isfinite().all():
                raise
            self._reject(name, _mismatch(name, self._device, "NaN for finite weights"))
        except Exception as error:
            from mqtui.engine.hardware.memory import is_out_of_memory

            if isinstance(error, JobError) or is_out_of_memory(error):
                raise
            self._reject(name, _failure(name, self._device, error))
        return None

    def _load(self, name: str) -> Backend:
        if name not in self._loaded:
            self._loaded[name] = load_backend(name)
        return self._loaded[name]

    def _call(
        self,
        kind: Hashable,
        run: Callable[[Backend], T],
        fault_in: Callable[[T], str | None],
        weight: Tensor | None = None,
    ) -> T:
        def run_on(name: str) -> T:
            return run(self._load(name))

        while True:
            name = self.name
            if name == "reference" and self._device == "cpu":
                return run_on(name)
            if (result := self.attempt(name, kind, partial(run_on, name), fault_in, weight)) is not None:
                return result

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
        remedy = f"Install {name}, in a version that mqtui asks for."
    elif name == "triton" and not c_compiler():
        remedy = "Triton needs a C compiler: install gcc and Python's headers, or set CC."
    elif name == "triton":
        remedy = "Check that Python's headers are installed, and that the driver suits this build of torch."
    else:
        remedy = "Install mqtui and torch again in a fresh environment."
    cause = f"The {name} kernels do not compile or run on {device} ({error_text(error)})."
    return Problem("error", cause, remedy, code="kernel-unavailable", where=device)
