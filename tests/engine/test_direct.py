"""Streaming without torch writes what streaming through torch writes, and checks its kernels as strictly."""

import ctypes
import json
import subprocess
import sys

import pytest
import torch
from support import tiny
from support.commands import digests, group, quantize, write_preset

import mqtui
from mqtui.engine import tasks
from mqtui.engine.direct.worker import DirectWorker
from mqtui.engine.io import output as output_module
from mqtui.engine.quantize.worker import TensorWorker
from mqtui_kernels.cpu import matrices
from mqtui_kernels.search import Search

GROUPS = group("mlp", "W4A16_ASYM"), group("attention", "FP8_BLOCK", method="rtn")


def manifest(folder):
    return json.loads((folder / "mqtui-manifest.json").read_text())


def errors(folder):
    return {module["name"]: module["relative_error"] or 0 for module in manifest(folder)["modules"]}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.save("qwen3_moe", tmp_path_factory.mktemp("models") / "experts", intermediate_size=128)


@pytest.mark.parametrize("task_bytes", [12_000, 1 << 20], ids=["parts", "runs"])
@pytest.mark.parametrize(
    ("groups", "dtype"),
    [
        ([group("linear", "W4A16_ASYM", group_size=32)], torch.bfloat16),
        ([group("moe", "NVFP4A16"), group("attention", "W8A8")], torch.float16),
        ([group("moe", "FP8_BLOCK"), group("attention", "NVFP4A16", method="rtn")], torch.float32),
    ],
    ids=["zero points", "two formats", "blocks"],
)
def test_it_writes_the_same_bytes_and_errors(
    tmp_path, experts, monkeypatch, through_torch, groups, dtype, task_bytes
):
    monkeypatch.setattr(tasks, "TASK_BYTES", task_bytes)
    weights = {name: tensor.to(dtype) for name, tensor in tiny.tensors(experts).items()}
    source = tiny.rewrite(experts, tmp_path / "source", weights)
    with monkeypatch.context() as patch:
        patch.setattr(TensorWorker, "execute", lambda *_: pytest.fail("it went through torch"))
        direct = quantize(source, tmp_path / "direct", *groups)
    through_torch()
    other = quantize(source, tmp_path / "other", *groups)
    assert digests(direct)["model.safetensors"] == digests(other)["model.safetensors"]
    assert errors(direct) == pytest.approx(errors(other), rel=1e-4)


def test_experts_are_taken_out_of_their_banks(tmp_path, experts, monkeypatch, through_torch):
    weights = tiny.tensors(experts)
    for parent in {name.partition(".experts.")[0] for name in weights if ".experts." in name}:
        count = sum(name.startswith(f"{parent}.experts.") for name in weights) // 3
        gate, up, down = (
            torch.stack([weights.pop(f"{parent}.experts.{at}.{leaf}_proj.weight") for at in range(count)])
            for leaf in ("gate", "up", "down")
        )
        weights[f"{parent}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights[f"{parent}.experts.down_proj"] = down
    banks = tiny.rewrite(experts, tmp_path / "banks", weights)
    monkeypatch.setattr(TensorWorker, "execute", lambda *_: pytest.fail("it went through torch"))
    stacked, apart = (
        quantize(source, tmp_path / f"from-{source.name}", group("moe", "NVFP4A16"))
        for source in (banks, experts)
    )
    assert digests(stacked)["model.safetensors"] == digests(apart)["model.safetensors"]


def test_a_run_of_experts_takes_one_call_and_three_writes(tmp_path, experts, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 1 << 30)
    monkeypatch.setattr(tasks, "BATCH_BYTES", 1 << 30)
    monkeypatch.setattr(DirectWorker, "_copy", lambda *_: None)
    written, write = [], output_module.write_spans
    monkeypatch.setattr(
        output_module, "write_spans", lambda *call: (written.append(call[1]), write(*call))[1]
    )
    folder = quantize(experts, tmp_path / "out", group("moe", "W4A16"))
    (spans,) = written
    layers = json.loads((experts / "config.json").read_text())["num_hidden_layers"]
    assert len(spans) <= 3 * layers < sum(map(bool, errors(folder).values()))


def test_a_job_without_calibration_or_smoke_test_imports_neither_torch_nor_numba(llama, tmp_path):
    words = ["run", "w8a8", "--model", str(llama), "--output", str(tmp_path / "out"), "--no-smoke"]
    script = f"""
import sys
from mqtui.cli.main import main
sys.exit(repr([main({[*words, "--device", "cpu"]}), {{"torch", "cpu"}} & sys.modules.keys()]))
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert said.splitlines()[-1] == "[0, set()]"


@pytest.mark.parametrize("scheme", ["W8A8", "NVFP4A16"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_damaged_weight_in_a_run_is_traced_to_its_expert(tmp_path, experts, monkeypatch, scheme, value):
    monkeypatch.setattr(tasks, "TASK_BYTES", 1 << 20)
    name, weights = "model.layers.1.mlp.experts.1.up_proj.weight", tiny.tensors(experts)
    weights[name][100, 3] = value
    with pytest.raises(mqtui.InputError, match=name):
        quantize(tiny.rewrite(experts, tmp_path / "source", weights), tmp_path / "out", group("moe", scheme))


def one_wrong_code(launch, codec, float_type, search, table, global_scales):
    sums = launch(codec, float_type, search, table, global_scales)
    ctypes.c_uint8.from_address(int(table[-1, 1]) + 5).value ^= 1
    return sums


def wrong_on_real_rows_alone(launch, *call):
    return one_wrong_code(launch, *call) if call[3][0, 5] <= 256 else launch(*call)


def no_search(launch, codec, float_type, search, *rest):
    return launch(codec, float_type, Search(), *rest)


def wrong_error(launch, *call):
    return launch(*call) * (0, 1)


def false_alarm(launch, *call):
    return launch(*call) * torch.nan


def no_compiler(*_):
    raise RuntimeError("LLVM ERROR: Cannot select")


@pytest.mark.parametrize(
    "fault", [one_wrong_code, wrong_on_real_rows_alone, no_search, wrong_error, false_alarm, no_compiler]
)
def test_wrong_kernels_are_replaced_and_the_bytes_are_right(tmp_path, cli, llama, monkeypatch, fault):
    launch = matrices.encode_matrices
    monkeypatch.setattr(matrices, "encode_matrices", lambda *call: fault(launch, *call))
    preset = write_preset(tmp_path / "p.toml", *GROUPS, model=str(llama), runtimes=[])

    def run(output, *flags):
        return cli(
            "run", preset, "--output", tmp_path / output, "--no-smoke", "--json", "--device=cpu", *flags
        )

    code = "kernel-unavailable" if fault is no_compiler else "kernel-mismatch"
    assert run("out").err.count("reference kernels take over") == 1
    assert manifest(tmp_path / "out")["spot_check"]["rejected"] == [
        {"backend": "cpu", "device": "cpu", "code": code}
    ]
    assert run("right", "--backend", "reference").code == 0
    assert digests(tmp_path / "out")["model.safetensors"] == digests(tmp_path / "right")["model.safetensors"]
    assert run("named", "--backend", "cpu").json["problems"][0]["code"] == code
