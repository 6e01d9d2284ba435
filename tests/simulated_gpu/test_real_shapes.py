"""Calibration on a card without values. `benchmarks/real_shapes.py` runs whole models so."""

import pytest
from support import twins

from mqtui.plan import workload
from mqtui.plan.cost import cost_of
from mqtui.plan.machine import Machine
from mqtui.runtimes.gpus import GIB, find_gpu

SMALL = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
DENSE = twins.LLAMA_8B | SMALL | {"intermediate_size": 512, "num_hidden_layers": 2}
EXPERTS = (
    twins.QWEN3_30B_A3B | SMALL | {"moe_intermediate_size": 128, "num_hidden_layers": 2, "num_experts": 8}
)


@pytest.fixture
def rehearse(tmp_path_factory):
    from support import dry_calibration

    def rehearse(config, preset="int4", text=(4, 64), device_bytes=16 * GIB):
        folder = tmp_path_factory.mktemp("twin")
        plan = dry_calibration.twin_plan(folder, config, *text, preset)
        card, files = dry_calibration.calibrate(plan, folder, device_bytes, 28 * GIB)
        assert files.modules == {name for name, entry in plan.entry_of.items() if entry.is_calibrated}
        return card, plan

    return rehearse


@pytest.mark.parametrize("preset", ["int4", "w4a16-gptq", "w4a16-imatrix"])
def test_syncs_grow_with_neither_columns_nor_experts(rehearse, preset):
    rehearse(EXPERTS, preset)  # a kernel's tables are sent once
    for config, larger in ((DENSE, {"intermediate_size": 4096}), (EXPERTS, {"num_experts": 32})):
        small, large = (rehearse(own, preset)[0].counts for own in (config, config | larger))
        assert large.syncs == small.syncs
        assert large.memory_bytes > 1.5 * small.memory_bytes


@pytest.mark.parametrize("preset", ["int4", "w4a16-gptq"])
@pytest.mark.parametrize("disk_bytes", [0, 10**9], ids=["inputs computed again", "inputs on disk"])
def test_memory_does_not_grow_with_depth(rehearse, preset, disk_bytes, monkeypatch):
    monkeypatch.setattr(workload, "_MOST_CHECKPOINT_DISK_BYTES", disk_bytes)
    shallow, deep = (
        rehearse(DENSE | {"num_hidden_layers": depth}, preset, (16, 1024))[0] for depth in (3, 24)
    )
    assert deep.peak <= 1.1 * shallow.peak
    assert deep.counts.peak_host_bytes <= 1.1 * shallow.counts.peak_host_bytes


def test_a_block_of_a_70b_model_takes_what_the_plan_says_and_fits_24_gb(rehearse):
    machine = Machine(28 * GIB, 32 * GIB, find_gpu("RTX 4090"))
    card, plan = rehearse(
        twins.LLAMA_70B | {"num_hidden_layers": 1}, text=(8, 1024), device_bytes=machine.device_free_bytes
    )
    assert card.peak <= cost_of(plan, machine, smoke=False).device_bytes <= 1.35 * card.peak
