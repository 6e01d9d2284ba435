"""Compile a Python function with Numba, cached on disk."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache

from mqtui_kernels.backends import source_digest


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
