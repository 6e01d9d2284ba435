"""This process's place among the ranks that torchrun started. Alone, it is rank 0 of 1."""

import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from mqtui.errors import JobError
from mqtui.text import error_text

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # ranks may wait hours for each other; torchrun notices a dead one sooner
_CONNECTING = "Check the rendezvous address, and set GLOO_SOCKET_IFNAME to the interface that joins them."
_RESUMING = "The same command resumes the job, and so does a restart by torchrun."


class Ranks:
    def __init__(self, *, alone: bool = False) -> None:
        launched = "TORCHELASTIC_RUN_ID" in os.environ and not alone
        self.rank = int(os.environ["RANK"]) if launched else 0
        self.count = int(os.environ["WORLD_SIZE"]) if launched else 1
        self.local_rank = int(os.environ["LOCAL_RANK"]) if self.count > 1 else None
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if launched else 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        with _reporting("The ranks cannot reach each other", _CONNECTING, "ranks-unreachable"):
            shared, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))  # type: ignore[attr-defined]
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
        with _reporting("Another rank stopped", _RESUMING, "rank-lost"):
            dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor, by way of the CPU. It may overwrite this one."""
        if self.count == 1:
            return tensor
        total = tensor.cpu().contiguous()
        with _reporting("Another rank stopped", _RESUMING, "rank-lost"):
            dist.all_reduce(total)
        return total.to(tensor.device)

    def share(self, rows: Tensor) -> Tensor:
        """This rank's run of the rows. It is empty where there are more ranks than rows."""
        return rows.tensor_split(self.count)[self.rank]


ALONE = Ranks(alone=True)
"""For work that one process does by itself, under torchrun too."""


def attempt_store(shared: Store, rank: int, count: int) -> Store:
    """The part of torchrun's store that no earlier attempt has written to.

    The store outlives restarts, so Gloo would dial the dead ranks' addresses and hang. Restart counts differ
    between machines, so the attempt is named after a random token from each rank, once all see the same ones.
    """
    shared.set(f"mqtui/token/{rank}", uuid.uuid4().hex)
    while True:
        tokens = shared.multi_get([f"mqtui/token/{other}" for other in range(count)])
        attempt = f"mqtui/{hashlib.sha256(b''.join(tokens)).hexdigest()}"
        shared.set(f"{attempt}/seen/{rank}", "yes")
        if shared.check([f"{attempt}/seen/{other}" for other in range(count)]):
            return PrefixStore(attempt, shared)
        time.sleep(0.1)


@contextmanager
def _reporting(cause: str, remedy: str, code: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise JobError(f"{cause} ({error_text(error)}).", remedy, code=code) from None
