"""The memory of the device in use, and what to do when it runs out."""

import ctypes
import gc
import re
from typing import NamedTuple, Self

import psutil
import torch

from mqtui.plan.machine import within_container

# Only CUDA's allocator has an exception of its own. Drivers, libraries and the CPU's raise RuntimeError.
_EXHAUSTED = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE)


class Memory(NamedTuple):
    free_bytes: int
    total_bytes: int


def memory_of(device: torch.device) -> Memory:
    """What torch merely keeps for later is given back first, since the driver counts it as taken."""
    if device.type != "cuda":
        host = psutil.virtual_memory()
        return Memory(*within_container(host.available, host.total))
    release_memory(device)
    return Memory(*torch.cuda.mem_get_info(device))


def trim_heap() -> None:
    """glibc keeps what is freed between live allocations, which adds up from block to block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_memory(device: torch.device) -> None:
    gc.collect()  # a model's hooks refer to it, so only the collector frees it
    trim_heap()
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))


class Attempt:
    """A `with` block that may run out of memory. Unless it is the `last` resort, that only sets `ran_out`."""

    def __init__(self, *, last: bool) -> None:
        self._last = last
        self.ran_out = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.ran_out = error is not None and not self._last and is_out_of_memory(error)
        return self.ran_out
