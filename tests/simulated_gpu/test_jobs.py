import json
import sys
import threading

import pytest
import torch
from support import tiny
from support.commands import digests, group
from transformers import AutoConfig, AutoModelForCausalLM

from mqtui.engine.hardware import doctor
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.formats.registry import FORMATS
from mqtui_kernels.gpu import backend as triton_backend

NO_SMOKE = ["--no-smoke"]
PLAIN = group("linear", "W4A16", group_size=32, method="rtn")


def shard(folder):
    return digests(folder)["model.safetensors"]


def test_a_stock_model_predicts_on_the_card_as_on_the_cpu(small):
    built = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(small))
    built.load_state_dict(tiny.tensors(small))
    loaded = AutoModelForCausalLM.from_pretrained(small, device_map={"": "cuda:1"}, use_kernels=False)
    assert torch.equal(loaded.model.rotary_emb.inv_freq.cpu(), built.model.rotary_emb.inv_freq)
    ids = torch.arange(16)[None]
    with torch.no_grad():
        assert tiny.relative_error(loaded(ids.to("cuda:1")).logits.cpu(), built(ids).logits) < 0.01


def test_a_calibrated_job_and_its_smoke_test_stay_on_the_named_card(run, cards, small):
    outcome = run(
        group("mlp", "W4A16", group_size=32, method="gptq", transform="awq", n_candidates=2),
        group("attention", "FP8", method="rtn"),
        model=small,
        kv_cache="fp8",
        calibration={"samples": 4, "sequence_length": 16},
    )
    assert outcome.code == 0, outcome.err
    assert outcome.json["backend"] == "triton" and outcome.json["spot_check"]["rejected"] == []
    assert 0 < outcome.json["smoke"]["kl"] < 0.01
    assert cards[1].launches and not cards[0].touched
    assert cards[1].reserved < 1000


def test_every_card_streams_through_pinned_memory_and_writes_what_the_cpu_does(
    run, cards, small, tmp_path, monkeypatch
):
    monkeypatch.setattr("mqtui.engine.tasks.TASK_BYTES", 2048)  # or one thread would take the whole model
    assert run(PLAIN, model=small, device="all", flags=NO_SMOKE).json["backend"] == "triton"
    assert run(PLAIN, model=small, device="cpu", output="cpu", flags=NO_SMOKE).json["backend"] == "cpu"
    assert shard(tmp_path / "out") == shard(tmp_path / "cpu")
    streams = [set(card.launches) - {None} for card in cards]
    assert all(streams) and sum(map(len, streams)) > len(cards)
    weights = 64 * (5 * 64 + 2 * 32)
    up, down = 2 * weights, weights // 2 + 2 * weights // 32
    assert sum(card.pinned_bytes for card in cards) >= up + down


def test_compiled_kernels_are_launched_side_by_side(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    both_inside, met = threading.Barrier(2, timeout=5), []

    class Kernel:
        def __getitem__(self, grid):
            return lambda tensor, meets, *_, **__: meets and met.append(both_inside.wait())

    monkeypatch.setattr(triton_backend, "launch_options", lambda variant: {})
    arguments = Kernel(), "variant", (1,), torch.zeros(1, device="cuda:1")
    triton_backend._launch(*arguments, False)
    threads = [threading.Thread(target=triton_backend._launch, args=(*arguments, True)) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(met) == [0, 1]


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    """Launching builds a C extension, as it does on a real GPU."""
    from triton.runtime import build, interpreter

    def launch(*_, **__):
        build._build("launcher", "launcher.c", str(tmp_path), [], [], [], [])

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)


def test_without_a_c_compiler_the_reference_takes_over_on_the_gpu(run, no_compiler, tmp_path):
    outcome = run(PLAIN, flags=NO_SMOKE)
    assert outcome.code == 0 and "install gcc" in outcome.err and "Traceback" not in outcome.err
    assert outcome.err.index("install gcc") < outcome.err.index("Quantizing")
    assert (outcome.json["backend"], outcome.json["devices"]) == ("reference", ["cuda:1"])
    manifest = json.loads((tmp_path / "out" / "mqtui-manifest.json").read_text())
    assert manifest["spot_check"]["rejected"] == [
        {"backend": "triton", "device": "cuda:1", "code": "kernel-unavailable"}
    ]
    run(PLAIN, device="cpu", output="cpu", flags=NO_SMOKE)
    assert shard(tmp_path / "out") == shard(tmp_path / "cpu")


def test_doctor_gives_each_card_its_own_failure_and_remedy(no_compiler, monkeypatch):
    monkeypatch.setattr(doctor, "written_formats", lambda _: {"nvfp4": FORMATS["nvfp4"]})
    report = doctor.examine().model_dump()
    failed = {(row["backend"], row["device"]) for row in report["kernels"] if not row["agrees"]}
    assert failed == {("triton", "cuda:0"), ("triton", "cuda:1")} and not report["ok"]
    errors = [problem for problem in report["problems"] if problem["severity"] == "error"]
    assert len(errors) == 2 and all("install gcc" in problem["remedy"] for problem in errors)


def test_a_gpu_without_triton_uses_the_reference_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "mqtui_kernels.gpu.backend", None)
    events = []
    assert choose_hardware(emit=events.append).description == "cuda:0 with reference kernels"
    assert "Install triton" in events[0].message


def test_a_damaged_triton_cache_is_set_aside(monkeypatch, tmp_path):
    import triton
    from triton.runtime import cache, interpreter

    monkeypatch.setattr(triton.knobs.cache, "dir", str(tmp_path))
    cache.get_cache_manager("ab").put("{", "__grp__kernel.json")

    def launch(*arguments, real=interpreter.GridExecutor.__call__, **options):
        cache.get_cache_manager("ab").get_group("kernel.json")
        real(*arguments, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    assert choose_hardware("cuda:1").backend.name == "triton"


def test_a_full_card_is_passed_over_unless_it_was_named(run, cards):
    cards[0].capacity = 0
    outcome = run(PLAIN, device="auto", flags=NO_SMOKE)
    assert outcome.json["devices"] == ["cpu"] and "out of memory on cuda:0" in outcome.err
    named = run(PLAIN, device="cuda:0", output="named", flags=NO_SMOKE)
    assert named.code == 1 and named.json["problems"][0]["code"] == "out-of-memory"


@pytest.mark.parametrize(
    ("backend", "device"), [("auto", "cuda:1"), ("reference", "cuda:1"), ("numba", "cpu"), ("cpu", "cpu")]
)
def test_a_rank_takes_its_own_card_only_if_its_kernels_run_there(cards, backend, device):
    assert str(choose_hardware("auto", backend, local_rank=3).device) == device
    assert not cards[0].touched
