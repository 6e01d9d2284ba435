"""Compile a `simd` kernel with Numba: on first use, once for each variant, and cached on disk."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic

from mqtui_kernels.backends import source_digest
from mqtui_kernels.cpu import simd

_lock = threading.Lock()
_bodies: dict[str, Callable[..., None]] = {}
_kernels: dict[tuple[Callable[..., None], Hashable], Any] = {}


def launch(body: Callable[..., None], variant: Hashable, *arguments: int | float) -> None:
    """Run `body(variant, *arguments)` without the GIL. Addresses and sizes are ints; `variant` is static."""
    with _lock:
        if (body, variant) not in _kernels:
            _kernels[body, variant] = build(body, variant, numba.typeof(arguments))
    _kernels[body, variant](arguments)


def build(body: Callable[..., None], variant: Hashable, argument_types: Any, *, cached: bool = True) -> Any:
    """The Numba function for one variant. Numba shows the assembly only of one that is not `cached`."""
    name = f"{body.__name__}_{hashlib.sha256(repr((variant, source_digest())).encode()).hexdigest()[:16]}"
    _bodies[name] = partial(body, variant)

    def kernel(arguments: Any) -> None:
        _inline_body(name, arguments)

    # Numba names cache files after the function. With one file each, processes that compile different
    # variants at the same moment cannot overwrite each other's.
    kernel.__qualname__ = name
    return numba.njit((argument_types,), nogil=True, cache=cached)(kernel)


def _type_body(typing_context: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        simd.emit(builder, _bodies[name.literal_value], cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return numba.void(name, arguments), generate


_inline_body = intrinsic(prefer_literal=True)(_type_body)
