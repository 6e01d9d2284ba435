"""This process's place among the ranks that torchrun started. Alone, it is rank 0 of 1."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from mqtui.errors import JobError

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # ranks wait for rank 0's calibration; torchrun notices a dead one sooner


class Ranks:
    def __init__(self) -> None:
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        self.rank = int(os.environ["RANK"]) if launched else 0
        self.count = int(os.environ["WORLD_SIZE"]) if launched else 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def own_device(self, device: str) -> str:
        """Unless one is named, each rank of a machine takes its own GPU."""
        if self.count > 1 and device in ("auto", "all", "cuda") and torch.cuda.is_available():
            return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        return device

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        with _lost_rank():
            dist.init_process_group("gloo", timeout=_PATIENCE)
        yield
        dist.destroy_process_group()

    def by_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work; the others wait for its result."""
        return cast(T, self.gather(work() if self.leads else None)[0])

    def gather(self, value: T) -> list[T]:
        """Every rank's value, once all have arrived here."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _lost_rank():
            dist.all_gather_object(values, value)
        return values


@contextmanager
def _lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise JobError(
            "Another rank stopped. torchrun --max-restarts, or the same command again, resumes the job."
        ) from None
