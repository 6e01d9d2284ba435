"""What a plan says it will take of a machine, for twins of real models."""

import math

import pytest
from support import twins

from mqtui import load_preset, open_checkpoint, resolve
from mqtui.plan import machine as machines
from mqtui.plan.cost import check_machine, cost_of
from mqtui.plan.machine import Machine, this_machine
from mqtui.preset.model import Calibration
from mqtui.runtimes.gpus import GIB, find_gpu

pytestmark = pytest.mark.auto


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    configs = {"8b": twins.LLAMA_8B, "70b": twins.LLAMA_70B, "moe": twins.QWEN3_30B_A3B}
    return {
        name: twins.write_decoder(tmp_path_factory.mktemp(name), config) for name, config in configs.items()
    }


def machine(host_gib, card=None):
    return Machine(int(0.9 * host_gib * GIB), host_gib * GIB, card and find_gpu(card))


def planned(folder, method="guided", **calibration):
    changes = {"calibration": Calibration(**calibration)}
    return resolve(open_checkpoint(folder), load_preset("int4").model_copy(update=changes)).with_method(
        method
    )


def codes(plan, on):
    return [problem.code for problem in check_machine(plan, on)]


@pytest.mark.parametrize(
    ("model", "card", "host_gib"), [("8b", "4080", 32), ("70b", "4090", 64), ("moe", "4090", 64)]
)
def test_a_model_larger_than_the_card_is_calibrated_on_the_builtin_text(folders, model, card, host_gib):
    plan, on = planned(folders[model]), machine(host_gib, card)
    assert codes(plan, on) == ["no-memory-to-sample"]
    cost = cost_of(plan, on)
    assert 0 < cost.device_bytes <= on.device_free_bytes
    assert cost.host_bytes <= on.total_bytes
    assert plan.tensor_bytes < cost.disk_bytes < 3 * plan.tensor_bytes


def test_a_model_that_fits_the_card_writes_its_own_text_whatever_the_host_has(folders):
    assert codes(planned(folders["8b"]), machine(24, "H100")) == []


def test_activations_move_from_memory_to_disk_on_a_small_host(folders):
    plan = planned(folders["70b"], data="org/text")
    roomy, small = (cost_of(plan, machine(host_gib, "4090"), smoke=False) for host_gib in (64, 16))
    assert codes(plan, machine(16, "4090")) == []
    assert roomy.host_bytes > 16 * GIB > small.host_bytes
    assert small.disk_bytes > roomy.disk_bytes + 16 * GIB


@pytest.mark.parametrize(
    ("on", "remedy", "working"),
    [
        (machine(64, "3060"), 'Use method = "imatrix". Or calibrate on the CPU', "imatrix"),
        (machine(8), 'Use method = "imatrix".', "imatrix"),
        (machine(4), 'Use method = "mse"', "mse"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_with_what_would(folders, on, remedy, working):
    (problem,) = check_machine(planned(folders["70b"]), on)
    assert (problem.severity, problem.code) == ("error", "no-memory-to-calibrate")
    assert problem.remedy.startswith(remedy)
    assert "no-memory-to-calibrate" not in codes(planned(folders["70b"], working), on)


def test_plan_and_run_both_refuse_before_anything_is_written(folders, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: type("Memory", (), {"available": GIB, "total": 2 * GIB})
    )
    for words in (["plan"], ["run", "--output", tmp_path / "out"]):
        outcome = cli(*words, "gptq", "--model", folders["8b"], "--json")
        assert outcome.code == 2
        assert "no-memory-to-calibrate" in [problem["code"] for problem in outcome.json["problems"]]
    assert not list(tmp_path.iterdir())


def test_the_command_shows_a_cost_that_follows_the_method(folders, cli):
    plain, guided = (
        cli("plan", "int4", "--model", folders["8b"], "--set", f"group.method={method}", "--json").json[
            "cost"
        ]
        for method in ("mse", "guided")
    )
    assert plain.keys() == {"elapsed_s", "host_bytes", "device_bytes", "disk_bytes"}
    assert guided["elapsed_s"] > plain["elapsed_s"] > 0 and guided["disk_bytes"] > plain["disk_bytes"]
    assert "On this machine: about" in cli("plan", "int4", "--model", folders["8b"]).out


@pytest.mark.parametrize(
    ("device", "build", "card"),
    [
        ("auto", "2.13.0", "RTX 3060"),
        ("cuda:1", "2.13.0", "H100"),
        ("cpu", "2.13.0", None),
        ("auto", "2.13.0+cpu", None),
    ],
)
def test_the_machine_has_the_card_that_the_job_would_use(device, build, card, monkeypatch):
    monkeypatch.setattr(machines, "installed_gpus", lambda: (find_gpu("3060"), find_gpu("H100")))
    monkeypatch.setattr(machines, "version", lambda _: build)
    assert this_machine(device).gpu == (card and find_gpu(card))


@pytest.mark.parametrize(
    ("files", "memory", "cores"),
    [
        (
            {"memory.max": "8000", "memory.stat": "anon 1000\nfile 6000", "cpu.max": "50000 100000"},
            (7000, 8000),
            0.5,
        ),
        ({"memory.max": "max", "cpu.max": "max 100000"}, (50_000, 64_000), math.inf),
        (
            {"memory/memory.limit_in_bytes": "8000", "memory/memory.stat": "rss 1\ntotal_rss 3000"}
            | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            (5000, 8000),
            math.inf,
        ),
    ],
)
def test_a_container_has_only_what_its_limits_allow(tmp_path, monkeypatch, files, memory, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machines, "_CGROUP", tmp_path)
    assert (machines.within_container(50_000, 64_000), machines._container_cores()) == (memory, cores)
