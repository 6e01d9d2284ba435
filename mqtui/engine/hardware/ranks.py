"""This process's place among the ranks that torchrun started. Alone, it is rank 0 of 1."""

import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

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
            shared, _, _ = next(rendezvous("env://", timeout=_PATIENCE))
            store = attempt_store(shared, self.rank, self.count)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.count, timeout=_PATIENCE
            )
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


def attempt_store(shared: Store, rank: int, count: int) -> Store:
    """The part of torchrun's store that no earlier attempt has written to.

    The store outlives restarts, so Gloo would dial the dead ranks' addresses and hang. Restart counts differ
    between machines, so the attempt is named after a random token from each rank, once all see the same ones.
    """
    shared.set(f"mqtui/token/{rank}", uuid.uuid4().hex)
    while True:
        tokens = shared.multi_get([f"mqtui/token/{each}" for each in range(count)])
        attempt = f"mqtui/{hashlib.sha256(b''.join(tokens)).hexdigest()}"
        shared.set(f"{attempt}/seen/{rank}", "yes")
        if shared.check([f"{attempt}/seen/{each}" for each in range(count)]):
            return PrefixStore(attempt, shared)
        time.sleep(0.1)


@contextmanager
def _lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise JobError(
            "Another rank stopped. torchrun --max-restarts, or the same command again, resumes the job."
        ) from None
