"""A container, a method and a transform that mqtui has never seen, each registered in one place."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import tiny
from support.commands import INT4, execute, group, make_plan, messages, plan, quantize

import mqtui
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.declared import parse_declared
from mqtui.checkpoint.headers import TensorInfo, data_offsets
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.sources import LocalSource
from mqtui.containers.container import Container, Shard, TensorPart
from mqtui.containers.registry import CONTAINERS
from mqtui.engine.transforms.block import Transformed
from mqtui.errors import Problem
from mqtui.formats.tensors import Spec
from mqtui.plan.transforms import TransformPlan
from mqtui.preset.methods import METHODS, TRANSFORMS, Method, Needs, Transform

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


class OneFile(Container):
    """A line of JSON and then the data. As in GGUF, each group's scale lies right before its codes."""

    fault = None

    def specs(self, scheme, shape, scale_dtype):
        return {"groups": Spec("U8", (shape[0], shape[1] // 32, 2 + 16))}

    def pack(self, rows):
        count, height, _ = rows.codes.shape
        parts = rows.scales.reshape(count, height, -1, 2), rows.codes.reshape(count, height, -1, 16)
        groups = np.concatenate(parts, axis=3)
        return [TensorPart("groups", rows.first_row * groups[0, 0].size, groups)]

    def lay_out(self, source, config, tensors):
        listed = [tensor for own in tensors.values() for tensor in own]
        return [Shard("model.toy", json.dumps(listed).encode() + b"\n", listed, data_offsets(listed))]

    def config(self, source, modules, kv_cache):
        return {"toy": sum(len(own.names) for own in modules if own.scheme)}

    def metadata_files(self, config, shards):
        return {"toy.json": json.dumps(config).encode()}

    def open(self, folder):
        header = (folder / "model.toy").read_bytes().partition(b"\n")[0]
        listed = [(name, dtype, tuple(shape)) for name, dtype, shape in json.loads(header)]
        tensors = {
            name: TensorInfo(name, "model.toy", dtype, shape, len(header) + 1 + start, end - start)
            for (name, dtype, shape), (start, end) in zip(listed, pairwise(data_offsets(listed)), strict=True)
        }
        return Checkpoint(
            LocalSource(folder), {}, tensors, {}, [], Matching(parse_declared(None), {}, None), None, ()
        )

    def check(self, checkpoint, values):
        return [Problem("error", self.fault, code="toy")] if self.fault else []


@pytest.fixture
def one_file(monkeypatch):
    monkeypatch.setitem(CONTAINERS, "toy", container := OneFile())
    return container


@pytest.mark.parametrize("method", ["mse", "gptq"])
def test_a_new_container_gets_the_same_codes_in_its_own_file(llama, tmp_path, one_file, method, monkeypatch):
    monkeypatch.setattr("mqtui.engine.tasks.TASK_BYTES", 12_000)
    mlp = group("mlp", **INT4, method=method)
    usual, toy = (
        quantize(llama, tmp_path / name, mlp, container=name) for name in ("compressed-tensors", "toy")
    )
    assert not list(toy.glob("*.safetensors*"))
    assert json.loads((toy / "toy.json").read_text()) == {"toy": 6}
    content, expected = (toy / "model.toy").read_bytes(), tiny.tensors(usual)
    stored = {
        name: torch.frombuffer(
            bytearray(content[tensor.offset :][: tensor.size_bytes]), dtype=torch.uint8
        ).view(*tensor.shape[:-1], -1)
        for name, tensor in one_file.open(toy).tensors.items()
    }
    groups = stored[f"{DOWN}.groups"]
    assert groups[..., :2].flatten(1).equal(expected[f"{DOWN}.weight_scale"].view(torch.uint8))
    assert groups[..., 2:].flatten(1).equal(expected[f"{DOWN}.weight_packed"].view(torch.uint8))
    assert stored["model.norm.weight"].equal(expected["model.norm.weight"].view(torch.uint8))


def test_a_new_container_verifies_its_own_files(llama, tmp_path, one_file):
    one_file.fault = "The toy is broken."
    with pytest.raises(mqtui.JobError, match="The toy is broken"):
        quantize(llama, tmp_path / "output", group("mlp", **INT4), container="toy")
    assert not (tmp_path / "output").exists()


def test_a_plan_refuses_a_container_that_is_unknown_or_that_its_runtime_cannot_read(llama, one_file):
    assert "it does not read toy" in messages(plan(llama, group("mlp", **INT4), container="toy"), "error")
    unknown = plan(llama, group("mlp", **INT4), container="zip", runtimes=[])
    assert "Use compressed-tensors or gguf or toy" in messages(unknown, "error")


def prune_and_round(sets):
    """Zero the column that the Hessian says matters least."""
    return [
        layer.quantizer.codes(
            layer.weight.index_fill(1, own.hessian.diagonal().argmin(), 0), None, layer.scales
        )
        for own in sets
        for layer in own.layers
    ]


def test_a_new_method_gets_the_hessian_that_it_asks_for(llama, tmp_path, monkeypatch):
    toy = Method("prune a column", Needs.IMPORTANCE | Needs.HESSIAN, f"{__name__}:prune_and_round")
    monkeypatch.setitem(METHODS, "toy", toy)
    weights = tiny.tensors(llama)
    weights["model.layers.0.post_attention_layernorm.weight"][17] = 1e-4
    source = tiny.rewrite(llama, tmp_path / "source", weights)
    output = quantize(source, tmp_path / "output", group("mlp", "W8A8", method="toy"))
    is_zero = ~tiny.tensors(output)[f"{UP}.weight"].any(0)
    assert is_zero.nonzero().tolist() == [[17]]


def plan_negation(checkpoint, selected, quantized, decoded):
    return TransformPlan(tuple(f"{name.replace('down', 'up')}.weight" for name in sorted(selected)))


def negate(planned, block):
    """Negating both up_proj and down_proj keeps the MLP's function."""
    tensors = [f"{name}.weight" for name in block.linears if name.endswith(("up_proj", "down_proj"))]
    for tensor in tensors:
        block.streamed.parameter(tensor).neg_()
    return Transformed(tensors, [])


def test_a_new_transform_changes_what_is_rounded_and_what_is_only_copied(llama, tmp_path, monkeypatch):
    toy = Transform("negate the MLP twice", f"{__name__}:plan_negation", f"{__name__}:negate")
    monkeypatch.setitem(TRANSFORMS, "toy", toy)
    planned = make_plan(llama, group("*.down_proj", "FP8_DYNAMIC", transform="toy"))
    assert f"{UP}.weight" in planned.transformed_tensors
    execute(planned, tmp_path / "toy")
    plain = quantize(llama, tmp_path / "plain", group("*.down_proj", "FP8_DYNAMIC"))
    for name in (f"{UP}.weight", f"{DOWN}.weight"):
        assert tiny.tensors(tmp_path / "toy")[name].float().equal(-tiny.tensors(plain)[name].float())
