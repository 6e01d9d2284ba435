"""Stacking small experts changes nothing that is written."""

import json

import pytest
import torch
from support import tiny
from support.commands import digests, group, quantize

import mqtui
from mqtui.engine import tasks
from mqtui.engine.quantize import stacks, worker

EXPERT_BYTES = 128 * 128 * 2


@pytest.fixture
def stack_sizes(monkeypatch, through_torch):
    """Call it to turn stacking on. It returns a list that will hold each stack's size."""
    sizes = []
    through_torch()
    monkeypatch.setattr(tasks, "TASK_BYTES", EXPERT_BYTES)
    monkeypatch.setitem(stacks.STACK_BYTES, "cpu", 0)

    def encode_stack(reader, stack):
        sizes.append(len(stack))
        return stacks.encode_stack(reader, stack)

    def start():
        monkeypatch.setitem(stacks.STACK_BYTES, "cpu", 3 * EXPERT_BYTES)
        monkeypatch.setattr(worker, "encode_stack", encode_stack)
        return sizes

    return start


def errors(folder):
    modules = json.loads((folder / "mqtui-manifest.json").read_text())["modules"]
    return {each["name"]: each["relative_error"] for each in modules if each["relative_error"]}


@pytest.mark.parametrize(
    ("family", "scheme", "stackable"),
    [
        ("qwen3_moe", "W4A16_ASYM", True),
        ("qwen3_moe", "MXFP4A16", True),
        ("qwen3_moe", "W8A8", True),
        ("gpt_oss", "FP8_BLOCK", True),
        ("qwen3_moe", "NVFP4A16", False),
    ],
)
def test_stacked_experts_give_the_bytes_and_errors_of_single_ones(
    tmp_path, stack_sizes, family, scheme, stackable
):
    source = tiny.save(family, tmp_path / "source", intermediate_size=128)
    single = quantize(source, tmp_path / "single", group("moe", scheme))
    sizes = stack_sizes()
    stacked = quantize(source, tmp_path / "stacked", group("moe", scheme))
    assert bool(sizes) == stackable and max(sizes, default=0) <= 3
    assert digests(stacked)["model.safetensors"] == digests(single)["model.safetensors"]
    assert errors(stacked) == pytest.approx(errors(single), rel=1e-4)


def test_a_nan_in_a_stack_is_traced_to_its_expert(tmp_path, stack_sizes):
    source, name = tiny.save("qwen3_moe", tmp_path / "sound"), "model.layers.0.mlp.experts.1.up_proj.weight"
    weights = tiny.tensors(source)
    weights[name][3, 3] = torch.nan
    sizes = stack_sizes()
    with pytest.raises(mqtui.InputError, match=name):
        quantize(tiny.rewrite(source, tmp_path / "source", weights), tmp_path / "out", group("moe", "W8A8"))
    assert sizes
