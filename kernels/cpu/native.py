"""Compile a `simd` kernel with llvmlite: on first use, once for each variant, and cached on disk."""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite  # type: ignore[import-untyped]
import platformdirs
from llvmlite import binding as llvm
from llvmlite import ir

from mqtui_kernels.backends import source_digest
from mqtui_kernels.cpu import simd

Body = Callable[..., None]

_SEAL_BYTES = hashlib.sha256().digest_size
_lock = threading.Lock()
_kernels: dict[tuple[Body, Hashable], Any] = {}


def launch(body: Body, variant: Hashable, *arguments: int | float) -> None:
    """Run `body(variant, *arguments)` without the GIL. Addresses and sizes are ints; `variant` is static."""
    if (body, variant) not in _kernels:
        with _lock:
            if (body, variant) not in _kernels:
                _kernels[body, variant] = load(body, variant, arguments)
    _kernels[body, variant](*arguments)


def load(body: Body, variant: Hashable, arguments: tuple[int | float, ...]) -> Any:
    """The kernel as a C function, for arguments of these types."""
    facts = body.__module__, variant, source_digest(), llvmlite.__version__, _target()
    path = _cache_folder() / f"{body.__name__}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.o"
    if not (code := _cached(path)):
        code = _machine().emit_object(optimised(body, variant, arguments))
        _keep(path, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    types = (ctypes.c_double if isinstance(argument, float) else ctypes.c_int64 for argument in arguments)
    kernel: Any = ctypes.CFUNCTYPE(None, *types)(engine.get_function_address("kernel"))
    kernel.engine = engine  # which owns the code
    return kernel


def optimised(body: Body, variant: Hashable, arguments: tuple[int | float, ...]) -> Any:
    """The kernel's LLVM module, as it goes to the code generator."""
    machine, module = _machine(), ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    types = [simd.F64 if isinstance(argument, float) else simd.I64 for argument in arguments]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), "kernel")
    simd.emit(function, lambda *values: body(variant, *values))
    parsed = llvm.parse_assembly(str(module))
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # the kernels choose their own vectors
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


@cache
def _target() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("MQTUI_KERNEL_CPU")  # the name implies its features, as for a C compiler's -march
    features = "" if name else llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = _target()
    target = llvm.Target.from_triple(triple)
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")  # what LLVM's JIT can load
    return target.create_target_machine(name, features, 3, relocation, "jitdefault", jit=True)


def _cache_folder() -> Path:
    if chosen := os.environ.get("MQTUI_KERNEL_CACHE"):
        return Path(chosen)
    here = Path(__file__).parent
    return (
        here / "__pycache__"
        if os.access(here, os.W_OK)
        else platformdirs.user_cache_path("mqtui") / "kernels"
    )


def _cached(path: Path) -> bytes | None:
    """Machine code runs as it is, so it counts only behind its checksum."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_SEAL_BYTES:]).digest() == stored[:_SEAL_BYTES]:
            return stored[_SEAL_BYTES:]
    return None


def _keep(path: Path, code: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):  # nowhere to write costs only speed
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
