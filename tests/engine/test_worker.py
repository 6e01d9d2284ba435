"""However the worker cuts and stacks modules, it writes the same."""

import json
import os

import pytest
import torch
from support import tiny
from support.commands import digests, group, quantize

import mqtui
from mqtui.engine import tasks
from mqtui.engine.io.files import read_pieces
from mqtui_kernels.cpu.backend import CpuBackend


def errors(folder):
    modules = json.loads((folder / "mqtui-manifest.json").read_text())["modules"]
    return {module["name"]: module["relative_error"] or 0 for module in modules}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.save("qwen3_moe", tmp_path_factory.mktemp("models") / "experts", intermediate_size=128)


@pytest.mark.parametrize(
    ("family", "groups", "dtype"),
    [
        ("qwen3_moe", [group("linear", "W4A16_ASYM", group_size=32)], torch.bfloat16),
        ("qwen3_moe", [group("moe", "NVFP4A16"), group("attention", "W8A8")], torch.float16),
        (
            "qwen3_moe",
            [group("moe", "FP8_BLOCK"), group("attention", "NVFP4A16", method="rtn")],
            torch.float32,
        ),
        ("qwen3_moe", [group("moe", "MXFP4A16")], torch.bfloat16),
        ("gpt_oss", [group("moe", "FP8_BLOCK")], torch.bfloat16),
    ],
    ids=["zero points", "global scales", "blocks", "mx", "interleaved stacked tensor"],
)
def test_stacks_of_experts_give_the_bytes_and_errors_of_parts_of_single_ones(
    tmp_path, monkeypatch, family, groups, dtype
):
    made = tiny.save(family, tmp_path / "made", intermediate_size=128)
    weights = {name: tensor.to(dtype) for name, tensor in tiny.tensors(made).items()}
    source, sizes = tiny.rewrite(made, tmp_path / "source", weights), []

    def encode_many(self, weights, *arguments, real=CpuBackend.encode_many, **options):
        sizes.append(len(weights))
        return real(self, weights, *arguments, **options)

    monkeypatch.setattr(CpuBackend, "encode_many", encode_many)
    parts = quantize(source, tmp_path / "parts", *groups)
    assert max(sizes) == 1
    monkeypatch.setattr(tasks, "TASK_BYTES", 1 << 20)
    stacks = quantize(source, tmp_path / "stacks", *groups)
    assert max(sizes) > 1
    assert digests(stacks)["model.safetensors"] == digests(parts)["model.safetensors"]
    assert errors(stacks) == pytest.approx(errors(parts), rel=1e-4)


def test_experts_are_taken_out_of_their_banks(tmp_path, experts):
    weights = tiny.tensors(experts)
    for parent in {name.partition(".experts.")[0] for name in weights if ".experts." in name}:
        count = sum(name.startswith(f"{parent}.experts.") for name in weights) // 3
        gate, up, down = (
            torch.stack([weights.pop(f"{parent}.experts.{at}.{leaf}_proj.weight") for at in range(count)])
            for leaf in ("gate", "up", "down")
        )
        weights[f"{parent}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights[f"{parent}.experts.down_proj"] = down
    stacks = tiny.rewrite(experts, tmp_path / "banks", weights)
    stacked, apart = (
        quantize(source, tmp_path / f"from-{source.name}", group("moe", "NVFP4A16"))
        for source in (stacks, experts)
    )
    assert digests(stacked)["model.safetensors"] == digests(apart)["model.safetensors"]


@pytest.mark.parametrize("scheme", ["W8A8", "NVFP4A16"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_damaged_weight_in_a_run_is_traced_to_its_expert(tmp_path, experts, monkeypatch, scheme, value):
    monkeypatch.setattr(tasks, "TASK_BYTES", 1 << 20)
    name, weights = "model.layers.1.mlp.experts.1.up_proj.weight", tiny.tensors(experts)
    weights[name][100, 3] = value
    with pytest.raises(mqtui.InputError, match=name):
        quantize(tiny.rewrite(experts, tmp_path / "source", weights), tmp_path / "out", group("moe", scheme))


def test_pieces_arrive_whole_however_little_each_call_reads(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(content := bytes(range(100)))
    monkeypatch.setattr("os.preadv", lambda file, into, at, real=os.preadv: min(real(file, into, at), 7))
    pieces = [
        (at, memoryview(bytearray(size))) for at, size in ((30, 5), (0, 20), (20, 10), (60, 0), (70, 30))
    ]
    read_pieces(path, pieces)
    assert [bytes(data) for _, data in pieces] == [content[at : at + len(data)] for at, data in pieces]
