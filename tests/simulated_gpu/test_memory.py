"""A small card. These jobs use the reference kernels, which are quicker than Triton's interpreter."""

import pytest
import torch
from support import tiny
from support.commands import group

from mqtui import open_checkpoint
from mqtui.engine.calibration import run as calibration
from mqtui.engine.calibration import sampling
from mqtui.engine.calibration.data import load_samples
from mqtui.engine.context import RunContext
from mqtui.engine.evaluation import smoke
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.hardware.memory import Memory
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.step import Step
from mqtui.preset.model import Calibration
from mqtui_kernels.reference import ReferenceBackend

REFERENCE = ["--backend", "reference"]
NO_SMOKE = [*REFERENCE, "--no-smoke"]
IMATRIX = group("attention", "W8A16", method="imatrix", n_candidates=2)
FAULTS = [
    torch.OutOfMemoryError("CUDA out of memory."),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 200)
    return {"data": str(tmp_path / "text.txt"), "samples": 6, "sequence_length": 32}


def test_the_smoke_test_gets_the_memory_that_calibration_held(run, cards, text, monkeypatch):
    def greedy(*arguments, real=calibration.calibrate, **options):
        real(*arguments, **options)
        torch.empty(cards[1].capacity - cards[1].allocated, dtype=torch.uint8, device="cuda:1")

    cards[1].capacity = 2 << 30
    monkeypatch.setattr(calibration, "calibrate", greedy)
    outcome = run(IMATRIX, calibration=text, flags=REFERENCE)
    assert outcome.code == 0, outcome.err
    assert outcome.json["smoke"]["kl"] > 0 and "CPU" not in outcome.err


def test_an_original_too_large_for_the_card_is_compared_on_the_cpu(run, cards, tmp_path):
    # Deep, so that decoding one packed matrix takes little beside the 2.4 MB of all the original ones.
    deep = tiny.save("llama", tmp_path / "deep", num_hidden_layers=8)
    int4 = group("linear", "W4A16", method="rtn")
    assert run(int4, model=deep, device="cpu", flags=["--no-smoke"]).code == 0
    cards[1].capacity = 2_200_000
    outcome = run(int4, model=deep, flags=REFERENCE)  # only the smoke test is left to do
    assert "original model does not fit cuda:1" in outcome.err
    assert outcome.json["smoke"]["loader"] == "mqtui", outcome.err
    assert 0 < outcome.json["smoke"]["kl"] < 0.05


@pytest.mark.parametrize("fault", FAULTS[1:], ids=type)
def test_a_smoke_test_that_runs_out_of_memory_moves_to_the_cpu(run, small, monkeypatch, fault):
    def predict(model, *others, real=smoke.predict):
        if model.device.type == "cuda":
            raise fault
        return real(model, *others)

    monkeypatch.setattr(smoke, "predict", predict)
    outcome = run(group("mlp", "W8A16", group_size=32, method="rtn"), model=small, flags=REFERENCE)
    assert outcome.json["smoke"]["kl"] > 0 and "ran out of memory on cuda:1" in outcome.err


@pytest.mark.parametrize("knows_its_memory", [True, False])
def test_sampling_takes_the_batches_that_the_card_holds(llama, cards, monkeypatch, knows_its_memory):
    cards[1].capacity = 1_100_000  # the model takes two thirds, and the cache of all the rows a third
    monkeypatch.setattr("mqtui.engine.calibration.data.check_self_sampling", lambda *_: [])
    if not knows_its_memory:
        monkeypatch.setattr(sampling, "memory_of", lambda _: Memory(2**40, 2**40))
    reader, events = Reader(open_checkpoint(llama), ReferenceBackend(), "cuda:1"), []
    context = RunContext(choose_hardware("cuda:1", "reference"), events.append)
    settings = Calibration(samples=64, sequence_length=12)
    assert load_samples(reader, settings, context).tokens.shape == (64, 12)
    assert (
        any("Memory ran out" in event.message for event in events if event.kind == "note") != knows_its_memory
    )


def test_a_model_larger_than_the_card_gets_the_builtin_text(llama, cards):
    cards[1].capacity = 600_000
    reader, events = Reader(open_checkpoint(llama), ReferenceBackend(), "cuda:1"), []
    context = RunContext(choose_hardware("cuda:1", "reference"), events.append)
    settings = Calibration(samples=2, sequence_length=4)
    assert load_samples(reader, settings, context).tokens.shape == (2, 4)
    assert any("cuda:1 has 600.0 kB" in event.message for event in events if event.kind == "note")


def test_a_block_that_runs_out_of_memory_is_redone_in_smaller_batches(run, text, monkeypatch, tmp_path):
    recipe = group("*.q_proj", "W8A16", method="gptq", transform="awq", n_candidates=1)
    calm = run(recipe, calibration=text, output="calm", flags=NO_SMOKE).json

    def outputs(step, real=Step.outputs):
        if step.module.self_attn.layer_idx == 1 and len(step.batches[0]["input_ids"]) > 2:
            raise FAULTS[0]
        return real(step)

    monkeypatch.setattr(Step, "outputs", outputs)
    outcome = run(recipe, calibration=text, flags=NO_SMOKE)
    assert "batches of 3" in outcome.err and "batches of 2" in outcome.err
    errors = [result["worst_error"]["relative_error"] for result in (calm, outcome.json)]
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
    found, expected = tiny.tensors(tmp_path / "out"), tiny.tensors(tmp_path / "calm")
    folded = "model.layers.1.input_layernorm.weight"
    assert tiny.relative_error(found[folded], expected[folded]) < 0.01


def test_after_a_device_fault_the_job_resumes_on_the_cpu(run, text, monkeypatch):
    def outputs(step, real=Step.outputs):
        if step.device.type == "cuda" and step.module.self_attn.layer_idx == 1:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nCompile with")
        return real(step)

    monkeypatch.setattr(Step, "outputs", outputs)
    failed = run(IMATRIX, calibration=text, flags=NO_SMOKE)
    assert failed.code == 1 and failed.json["problems"][0]["code"] == "device-fault"
    resumed = run(IMATRIX, calibration=text, device="cpu", flags=["--no-smoke"])
    assert "Resuming" in resumed.err and resumed.json["spot_check"]["passed"] == ["cpu", "reference"]
