import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from mqtui.engine.hardware import ranks
from mqtui.engine.hardware.ranks import attempt_store
from mqtui.errors import JobError


@pytest.mark.parametrize("late_rank", [0, 2])
def test_restarted_ranks_meet_each_other_and_not_the_dead(late_rank):
    shared = dist.HashStore()

    def exchange(attempt, rank):
        time.sleep(0.2 * (rank == late_rank))
        store = attempt_store(shared, rank, 3)
        store.set(f"address {rank}", attempt)
        return {store.get(f"address {other}").decode() for other in range(3)}

    with ThreadPoolExecutor(3) as pool:
        for attempt in ("first", "second"):
            assert list(pool.map(exchange, [attempt] * 3, range(3))) == [{attempt}] * 3
            shared.set("mqtui/token/1", "of an attempt that only one rank reached")


def test_ranks_that_cannot_meet_pass_on_what_gloo_said(monkeypatch):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "1",
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "2",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-port")
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(None, 0, 2)]))
    monkeypatch.setattr(ranks, "attempt_store", lambda *_: dist.HashStore())
    with pytest.raises(JobError, match=r"no-such-port.*GLOO_SOCKET_IFNAME"), ranks.Ranks().joined():
        pass
