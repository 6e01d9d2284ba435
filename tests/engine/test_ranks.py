import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from mqtui.engine.hardware.ranks import attempt_store


@pytest.mark.parametrize("late_rank", [0, 2])
def test_restarted_ranks_meet_each_other_and_not_the_dead(late_rank):
    shared = dist.HashStore()

    def exchange(attempt, rank):
        time.sleep(0.2 * (rank == late_rank))
        store = attempt_store(shared, rank, 3)
        store.set(f"address {rank}", attempt)
        return {store.get(f"address {each}").decode() for each in range(3)}

    with ThreadPoolExecutor(3) as pool:
        for attempt in ("first", "second"):
            assert list(pool.map(exchange, [attempt] * 3, range(3))) == [{attempt}] * 3
            shared.set("mqtui/token/1", "of an attempt that only one rank reached")
