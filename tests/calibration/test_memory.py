"""What calibration, fit and compare hold on to, and what they do when memory is short."""

import gc
import json

import pytest
import torch
from support.commands import INT4, digests, execute, make_plan
from support.tiny import save_narrow

import mqtui
from mqtui.engine.calibration.state import PassState
from mqtui.engine.hardware.memory import Memory
from mqtui.engine.io.output import Output
from mqtui.engine.model import storage
from mqtui.events import Note, Progress
from mqtui.plan import workload

GUIDED = {"select": "linear", "method": "guided", **INT4}
TEXT = {"samples": 8, "sequence_length": 32}
SMALL_BYTES = 4096  # rotary frequencies and the like go with the model's own modules


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_narrow("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=5)


@pytest.fixture
def garbage(monkeypatch):
    """Lists the shapes of the tensors that only the collector can free, since the test began."""

    def shapes():
        gc.collect()
        tensors = [found for found in gc.garbage if type(found) in (torch.Tensor, torch.nn.Parameter)]
        return [found.shape for found in tensors if not found.is_meta and found.nbytes > SMALL_BYTES]

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield shapes
    gc.set_debug(0)
    gc.garbage.clear()


@pytest.mark.parametrize(
    ("family", "group"),
    [
        ("llama", GUIDED | {"select": ["linear", "embedding", "lm_head"]}),
        ("llama", GUIDED | {"method": "gptq", "transform": "awq"}),
        ("qwen3_moe", GUIDED),
    ],
)
def test_calibration_leaves_no_tensor_to_the_garbage_collector(family, group, tmp_path, request):
    plan = make_plan(save_narrow(family, tmp_path / "source"), group, calibration=TEXT)
    garbage = request.getfixturevalue("garbage")
    execute(plan, tmp_path / "output")
    assert garbage() == []


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_fit_and_compare_leave_no_tensor_to_the_garbage_collector(family, cli, tmp_path, request):
    source = save_narrow(family, tmp_path / "source")
    execute(make_plan(source, GUIDED | {"method": "rtn"}), tmp_path / "output")
    garbage = request.getfixturevalue("garbage")
    flags = "--samples", 4, "--sequence-length", 32, "--schemes", "W4A16:32", "W8A16:32"
    assert cli("fit", source, "--bits", 12, "--effort", "best", *flags).code == 0
    assert cli("compare", tmp_path / "output", "--against", source, "--tokens", 512).code == 0
    assert garbage() == []


def test_activations_that_wait_on_disk_give_the_same_bytes_and_leave_no_file(llama, tmp_path, monkeypatch):
    plan, written = make_plan(llama, GUIDED, calibration=TEXT), []
    execute(plan, tmp_path / "in-memory")

    def on_disk(tensor, folder, real=storage._on_disk):
        stored = real(tensor, folder)
        written.append([path.name for path in folder.glob("activations-*")])
        return stored

    monkeypatch.setattr(storage, "_on_disk", on_disk)
    monkeypatch.setattr(storage, "memory_of", lambda _: Memory(100_000, 100_000))
    monkeypatch.setattr(workload, "_MOST_CHECKPOINT_DISK_BYTES", 0)
    events = execute(plan, tmp_path / "on-disk")
    assert any("wait on disk" in event.message for event in events if isinstance(event, Note))
    assert written and not any(written)
    assert digests(tmp_path / "on-disk") == digests(tmp_path / "in-memory")


def test_experts_in_several_waves_get_the_same_bytes(tmp_path, monkeypatch):
    plan = make_plan(save_narrow("qwen3_moe", tmp_path / "source"), GUIDED, calibration=TEXT)
    execute(plan, tmp_path / "at-once")
    monkeypatch.setattr("mqtui.engine.calibration.block_quantizer.EXPERT_HESSIAN_BYTES", 4 * (64**2 + 96**2))
    execute(plan, tmp_path / "in-waves")
    assert digests(tmp_path / "in-waves") == digests(tmp_path / "at-once")


@pytest.mark.parametrize("damaged", [False, True], ids=["guides intact", "a guide damaged"])
def test_a_large_state_is_saved_seldom_and_resuming_gives_the_same_bytes(
    damaged, llama, tmp_path, monkeypatch
):
    plan, saved = make_plan(llama, GUIDED, calibration=TEXT), []
    execute(plan, tmp_path / "unbroken")
    monkeypatch.setattr("mqtui.engine.calibration.run.saving_interval", lambda *_: 2)

    def save(state, path, real=PassState.save):
        saved.append(path.stem)
        real(state, path)

    def interrupt(output, key, real=Output.commit):
        real(output, key)
        if key == "calibration step 2":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PassState, "save", save)
        patch.setattr(Output, "commit", interrupt)
        execute(plan, tmp_path / "resumed")
    assert saved == ["before-step-0", "before-step-2"]
    if damaged:
        (tmp_path / "resumed.mqtui-partial/calibration/output-hessians-4").write_bytes(b"noise")
    progress = [event for event in execute(plan, tmp_path / "resumed") if isinstance(event, Progress)]
    assert [event.done for event in progress if event.label == "Calibrating"] == [2, 3, 4, 5]
    assert any(event.label == "Measuring sensitivity" for event in progress) == damaged
    assert digests(tmp_path / "resumed") == digests(tmp_path / "unbroken")


def test_the_saved_states_of_a_70b_model_take_no_more_writing_than_its_output():
    state_bytes, output_bytes = 131072 * 8192 * 2, 42 * 10**9
    saves = 80 // workload.saving_interval(80, state_bytes, output_bytes)
    assert output_bytes / 2 < saves * 2 * state_bytes <= output_bytes


def test_an_output_says_that_the_builtin_text_stood_in(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mqtui.engine.calibration.data.memory_of", lambda _: Memory(1000, 1000))
    plan = make_plan(llama, GUIDED | {"method": "imatrix"}, calibration=TEXT, smoke={"max_new_tokens": 2})
    mqtui.run(plan, output := tmp_path / "output", smoke=False)
    assert mqtui.run(plan, output)["status"] == "already done"  # its smoke test writes the card again
    assert mqtui.load_preset(output / "mqtui.toml").calibration.data == "builtin"
    assert "text that comes with mqtui" in (output / "README.md").read_text()
    assert json.loads((output / "mqtui-manifest.json").read_text())["builtin_text"]
