"""Compile a `simd` kernel with Numba: on first use, once for each variant, and cached on disk."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core import cgutils
from numba.core.caching import NullCache
from numba.extending import intrinsic

from mqtui_kernels.backends import source_digest
from mqtui_kernels.cpu import simd

_lock = threading.Lock()
_bodies: dict[str, Callable[..., None]] = {}
_kernels: dict[tuple[Callable[..., None], Hashable], Any] = {}


def launch(body: Callable[..., None], variant: Hashable, *arguments: int | float) -> None:
    """Run `body(variant, *arguments)` without the GIL. Addresses and sizes are ints; `variant` is static."""
    if (body, variant) not in _kernels:
        with _lock:
            if (body, variant) not in _kernels:
                _kernels[body, variant] = build(body, variant, numba.typeof(arguments))
    _kernels[body, variant](arguments)


def build(body: Callable[..., None], variant: Hashable, argument_types: Any, *, cached: bool = True) -> Any:
    """The Numba function for one variant. Numba shows the assembly only of one that is not `cached`."""
    name = f"{body.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    _bodies[name] = partial(body, variant)

    def kernel(arguments: Any) -> None:
        _inline_body(name, arguments)

    return compile_function(kernel, name, (argument_types,), cached=cached)


def compile_function(function: Any, name: str, argument_types: Any, *, cached: bool = True) -> Any:
    # Numba names cache files after the function. With one file each, processes that compile different
    # variants at the same moment cannot overwrite each other's.
    function.__qualname__ = name = f"{name}_{source_digest()}"
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with _intact_cache(compiled, name) if cached else nullcontext():
        compiled.compile(argument_types)
    compiled.disable_compile()
    return compiled


@contextmanager
def _intact_cache(dispatcher: Any, name: str) -> Iterator[None]:
    """Numba runs whatever machine code its files hold, so they count only beside their checksum."""
    try:
        dispatcher.enable_caching()
        folder = Path(dispatcher.stats.cache_path)
        seal = folder / f"{name}.sha256"

        def files() -> list[Path]:
            return sorted(folder.glob(f"*{name}*.nb[ic]"))

        def digest() -> bytes:
            return hashlib.sha256(b"".join(path.read_bytes() for path in files())).digest()

        if not seal.exists() or seal.read_bytes() != digest():
            for path in files():
                path.unlink(missing_ok=True)
    except (OSError, RuntimeError):  # nowhere to write costs only speed
        dispatcher._cache = NullCache()
        yield
        return
    yield
    with suppress(OSError):
        if dispatcher.stats.cache_misses:
            seal.write_bytes(digest())


def _type_body(typing_context: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        simd.emit(builder, _bodies[name.literal_value], cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return numba.void(name, arguments), generate


_inline_body = intrinsic(prefer_literal=True)(_type_body)
