"""What a plan chooses for a preset: the method, the group size and signed scales."""

import tomllib

import pytest
from support import tiny, twins

import mqtui
from mqtui.errors import errors_in
from mqtui.plan import auto
from mqtui.plan.cost import check_machine, cost_of, method_text
from mqtui.plan.destination import output_path
from mqtui.plan.machine import Machine, Speed
from mqtui.plan.plan import resolve
from mqtui.preset.files import build_preset
from mqtui.runtimes.gpus import GIB, find_gpu

pytestmark = pytest.mark.auto

LLAMA_27B = twins.LLAMA_8B | {"hidden_size": 5120, "intermediate_size": 20480, "num_hidden_layers": 70}
LAPTOP, CARD = Machine(12 * GIB, 16 * GIB), Machine(56 * GIB, 64 * GIB, find_gpu("3090"))
LITTLE_TEXT = {"samples": 4, "sequence_length": 16}


@pytest.fixture(autouse=True)
def eight_cores_without_bfloat16(monkeypatch):
    monkeypatch.setattr("mqtui.plan.machine._cpu_speed", lambda: Speed(300e9, 300e9, 60e9, 8e-6))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    configs = {"8b": twins.LLAMA_8B, "27b": LLAMA_27B, "70b": twins.LLAMA_70B}
    return {name: twins.write_decoder(tmp_path_factory.mktemp(name), own) for name, own in configs.items()}


def planned(folder, *groups, machine=LAPTOP, **keys):
    groups = [{"select": "linear"} | group for group in groups or [{"format": "int4"}]]
    return resolve(mqtui.open_checkpoint(folder), build_preset({"group": groups, **keys}), machine)


@pytest.mark.parametrize(
    ("model", "machine", "method", "group_size"),
    [
        ("8b", LAPTOP, "guided", 64),
        ("27b", LAPTOP, "imatrix", 128),
        ("70b", LAPTOP, "mse", 128),
        ("8b", CARD, "guided", 64),
        ("27b", CARD, "guided", 128),
        ("70b", CARD, "guided", 128),
    ],
)
def test_the_default_for_a_large_model_is_affordable(large, model, machine, method, group_size):
    plan = planned(large[model], machine=machine)
    assert (plan.methods, plan.groups[0].group_size) == ([method], group_size)
    assert {problem.severity for problem in (*plan.problems, *check_machine(plan))} <= {"note"}
    cost, quickest = cost_of(plan), cost_of(plan.with_method("mse"))
    assert cost.elapsed_s - quickest.elapsed_s <= auto.MOST_CALIBRATION_S
    assert cost.host_bytes <= machine.total_bytes and cost.device_bytes <= machine.device_free_bytes
    assert bool(plan.auto.reason) == (method != "guided")
    assert method_text(plan).startswith(f"Method: {method}, about ")
    assert ("Quicker but less accurate: mse, " in method_text(plan)) == (method != "mse")


def test_other_programs_do_not_sway_the_choice(large):
    busy = LAPTOP._replace(free_bytes=GIB // 4)
    assert planned(large["8b"], machine=busy).pinned == planned(large["8b"]).pinned


def test_a_method_that_does_not_fit_in_memory_gives_way(large):
    plan = planned(large["70b"], machine=CARD._replace(gpu=find_gpu("3060")))
    assert plan.methods == ["imatrix"] and "of memory on the RTX 3060" in plan.auto.reason
    assert plan.on(CARD).methods == ["guided"]


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "guided"), ("llava", "guided"), ("bert", "gptq"), ("t5", "mse")]
)
def test_the_method_suits_the_kind_of_model(tmp_path, family, method):
    plan = planned(tiny.save(family, tmp_path), runtimes=[])
    assert plan.methods == [method] and not errors_in(plan.problems)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "novel"}, "transformers does not know"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "not trusted"),
    ],
)
def test_a_model_that_cannot_be_run_is_rounded_plainly(llama, tmp_path, changes, reason):
    plan = planned(tiny.rewrite(llama, tmp_path / "source", **changes))
    assert plan.methods == ["mse"] and reason in plan.auto.reason
    assert plan.on(LAPTOP._replace(trusts_code=True)).needs_calibration == ("auto_map" in changes)


def test_eight_bits_are_not_calibrated(llama):
    plan = planned(llama, {"scheme": "FP8_DYNAMIC"}, {"select": "mlp", "format": "int4"})
    assert [group.method for group in plan.groups] == ["mse", "guided"]
    assert not planned(llama, {"format": "int8"}).needs_calibration


def test_codes_that_are_already_there_are_kept(llama, tmp_path):
    first = planned(llama, {"format": "int4", "group_size": 128, "method": "rtn"})
    mqtui.run(first, tmp_path / "out", smoke=False)
    again = planned(tmp_path / "out")
    assert all(entry.transcoded for entry in again.entries if entry.scheme) and not again.needs_calibration


@pytest.mark.parametrize(
    ("keys", "group_size"), [({"format": "int4"}, 32), ({"format": "int6"}, 64), ({"scheme": "W4A16"}, 64)]
)
def test_the_group_size_divides(tmp_path, keys, group_size):
    plan = planned(tiny.save("llama", tmp_path, hidden_size=192, num_attention_heads=6), keys)
    assert plan.groups[0].target().group_size == group_size and not errors_in(plan.problems)


@pytest.mark.parametrize(
    ("runtimes", "keys", "signed"),
    [
        (["vllm", "transformers"], {"format": "int4"}, True),
        (["vllm", "tensorrt-llm"], {"format": "int4"}, False),
        (["vllm"], {"format": "int4", "signed_scales": False}, False),
        (["vllm"], {"scheme": "W8A8"}, False),
    ],
)
def test_scales_are_signed_where_the_runtimes_compute_that(llama, runtimes, keys, signed):
    assert bool(planned(llama, keys, runtimes=runtimes).groups[0].signed_scales) == signed


def test_the_output_pins_the_choices_for_any_machine(llama, tmp_path, monkeypatch):
    mqtui.run(planned(llama, calibration=LITTLE_TEXT), tmp_path / "out", smoke=False)
    (group,) = tomllib.loads((tmp_path / "out/mqtui.toml").read_text())["group"]
    assert {"method": "guided", "group_size": 32, "signed_scales": True}.items() <= group.items()
    assert any(
        (tensor < 0).any() for name, tensor in tiny.tensors(tmp_path / "out").items() if "scale" in name
    )
    monkeypatch.setattr(auto, "MOST_CALIBRATION_S", 0)
    again = mqtui.resolve(mqtui.open_checkpoint(llama), mqtui.load_preset(tmp_path / "out/mqtui.toml"))
    assert mqtui.run(again, tmp_path / "out", smoke=False)["status"] == "already done"


def test_unnamed_recipes_get_different_outputs(llama):
    int4 = {"format": "int4"}
    plans = [
        planned(llama),
        planned(llama, int4 | {"method": "mse"}),
        planned(llama, int4 | {"select": "mlp"}),
        planned(llama, int4 | {"select": "attention"}),
        planned(llama, int4 | {"signed_scales": False}),
        planned(llama, int4, {"select": "mlp", "scheme": "W8A8"}),
        planned(llama, exclude="down_proj"),
    ]
    names = [output_path(plan).name for plan in plans]
    assert len(set(names)) == len(names) and names[:2] == ["llama-w4a16-g32-guided", "llama-w4a16-g32-mse"]
