"""Jobs whose fast kernels are wrong, or will not compile."""

import json
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.commands import digests, group, write_preset

from mqtui.engine import tasks
from mqtui.engine.io.reader import Reader
from mqtui_kernels.codec import NonFiniteError
from mqtui_kernels.cpu import backend
from mqtui_kernels.cpu.backend import CpuBackend

GROUPS = group("mlp", "W4A16_ASYM"), group("attention", "FP8_BLOCK", method="rtn")


def one_wrong_code(stack, weights):
    stack.codes.view(torch.uint8)[-1, 1, 5] ^= 1
    return stack


def wrong_on_real_rows_alone(stack, weights):
    return one_wrong_code(stack, weights) if weights.shape[2] <= 256 else stack


def wrong_in_stacks_alone(stack, weights):
    return one_wrong_code(stack, weights) if len(weights) > 1 else stack


def wrong_scales(stack, weights):
    return replace(stack, scale=stack.scale.roll(1))


def wrong_error(stack, weights):
    return replace(stack, sums=[(0.0, norm) for _, norm in stack.sums])


def false_alarm(encoded, weight):
    raise NonFiniteError


def spoil(monkeypatch, fault):
    def encode(self, weight, *arguments, real=CpuBackend.encode_many, **options):
        return fault(real(self, weight, *arguments, **options), weight)

    monkeypatch.setattr(CpuBackend, "encode_many", encode)


@pytest.fixture
def run(tmp_path, cli, llama):
    def run(output, *flags, groups=GROUPS, model=llama):
        preset = write_preset(tmp_path / "p.toml", *groups, model=str(model), runtimes=[])
        return cli(
            "run", preset, "--output", tmp_path / output, "--no-smoke", "--json", "--device", "cpu", *flags
        )

    return run


def assert_fell_back(run, tmp_path, code, **recipe):
    outcome = run("out", **recipe)
    assert outcome.code == 0 and outcome.err.count("reference kernels take over") == 1
    manifest = json.loads((tmp_path / "out" / "mqtui-manifest.json").read_text())
    assert manifest["backend"] == outcome.json["backend"] == "reference"
    assert manifest["spot_check"]["rejected"] == [{"backend": "cpu", "device": "cpu", "code": code}]
    run("right", "--backend", "reference", **recipe)
    assert digests(tmp_path / "out")["model.safetensors"] == digests(tmp_path / "right")["model.safetensors"]


def test_sound_kernels_are_named_as_having_passed(run):
    outcome = run("out")
    assert "cpu with compiled kernels, which passed their spot check" in outcome.err
    assert outcome.json["spot_check"] == {"passed": ["cpu"], "rejected": []}


@pytest.mark.parametrize(
    "fault", [one_wrong_code, wrong_on_real_rows_alone, wrong_scales, wrong_error, false_alarm]
)
def test_wrong_kernels_are_replaced_and_the_bytes_are_right(run, tmp_path, monkeypatch, fault):
    spoil(monkeypatch, fault)
    assert_fell_back(run, tmp_path, "kernel-mismatch")


def test_a_kernel_that_is_wrong_only_past_a_stacks_first_matrix_is_replaced(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 1 << 20)
    spoil(monkeypatch, wrong_in_stacks_alone)
    experts = tiny.save("qwen3_moe", tmp_path / "experts")
    assert_fell_back(run, tmp_path, "kernel-mismatch", groups=[group("moe", "W8A8")], model=experts)


def test_a_search_that_finds_nothing_is_a_mismatch(run, tmp_path, monkeypatch):
    def encode(self, *arguments, real=CpuBackend.encode_many, **options):
        return real(self, *arguments, **options | {"n_candidates": 1})

    monkeypatch.setattr(CpuBackend, "encode_many", encode)
    assert_fell_back(run, tmp_path, "kernel-mismatch")


def test_wrong_decoding_of_a_quantized_source_is_caught(run, tmp_path, monkeypatch):
    run("source")
    monkeypatch.setattr(CpuBackend, "decode", lambda *args, real=CpuBackend.decode: -real(*args))
    recipe = {"groups": [group("linear", format="bf16")], "model": tmp_path / "source"}
    assert_fell_back(run, tmp_path, "kernel-mismatch", **recipe)


def refuse_to_compile(*_):
    raise RuntimeError("LLVM ERROR: Cannot select")


def test_kernels_that_do_not_compile_are_replaced(run, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "launch", refuse_to_compile)
    assert_fell_back(run, tmp_path, "kernel-unavailable")


@pytest.mark.parametrize("code", ["kernel-mismatch", "kernel-unavailable"])
def test_a_named_back_end_fails_before_any_weight_is_read(run, tmp_path, monkeypatch, code):
    spoil(monkeypatch, one_wrong_code if code == "kernel-mismatch" else refuse_to_compile)
    monkeypatch.setattr(Reader, "__init__", lambda *_: pytest.fail("weights were read"))
    outcome = run("out", "--backend", "cpu")
    assert outcome.code == 1 and outcome.json["problems"][0]["code"] == code
    assert not list(tmp_path.glob("out*"))


def test_the_host_running_out_of_memory_names_the_remedy(run, monkeypatch):
    monkeypatch.setattr(Reader, "stacks", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    outcome = run("out")
    assert outcome.code == 1 and "out of memory on the host" in outcome.err and "work is kept" in outcome.err


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4A16"])
def test_eight_bit_floats_never_reach_an_apple_gpu(run, monkeypatch, scheme):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    outcome = run("out", "--device", "mps", groups=[group("mlp", scheme)])
    assert outcome.json["devices"] == ["cpu"] and "no 8-bit floats on mps" in outcome.err
