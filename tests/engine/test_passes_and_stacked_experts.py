import pytest
import torch
from support import outsiders, tiny
from support.commands import digests, group, messages, plan, quantize

UP = "model.layers.0.mlp.up_proj"
MLP, ATTENTION = group("mlp", "W4A16_ASYM"), group("attention", "NVFP4A16")


def test_two_disjoint_passes_equal_one(llama, tmp_path):
    once = quantize(llama, tmp_path / "once", MLP, ATTENTION)
    twice = quantize(quantize(llama, tmp_path / "first", MLP), tmp_path / "twice", ATTENTION)
    assert digests(once)["model.safetensors"] == digests(twice)["model.safetensors"]
    assert tiny.config(once) == tiny.config(twice)


def test_a_second_pass_requantizes_its_modules_and_nothing_else(llama, tmp_path):
    static = group("attention", "FP8")
    first = quantize(
        llama,
        tmp_path / "first",
        MLP,
        static,
        kv_cache="fp8",
        calibration={"samples": 2, "sequence_length": 8},
    )
    assert "errors add up" in messages(plan(first, group("mlp", "W8A8")), "warning")
    second = quantize(first, tmp_path / "second", group("mlp", "W8A8"))
    before, after = tiny.tensors(first), tiny.tensors(second)
    assert set(outsiders.parameters(after, UP)) == {"weight", "weight_scale"}
    assert tiny.relative_error(outsiders.decoded(second, UP), outsiders.decoded(first, UP)) < 0.02
    kept = [name for name in before if ".mlp." not in name]
    assert {"input_scale", "k_scale"} <= {name.rpartition(".")[2] for name in kept}
    assert all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in kept)
    config = tiny.config(second)["quantization_config"]
    assert [each["format"] for each in config["config_groups"].values()] == [
        "int-quantized",
        "float-quantized",
    ]
    tiny.load(second)
    third = quantize(second, tmp_path / "third", group("*", format="bf16"))
    assert tiny.tensors(third).keys() == tiny.tensors(llama).keys()


@pytest.mark.parametrize(
    ("family", "stacked"), [("qwen3_moe", False), ("qwen3_moe", True), ("qwen3_5_moe_text", True)]
)
def test_int4_experts_load_in_transformers_with_the_right_weights(tmp_path, family, stacked):
    source = tiny.save(family, tmp_path / "source", stacked=stacked)
    output = quantize(
        source, tmp_path / "out", group("moe.routed", "W4A16", group_size=32), runtimes=["transformers"]
    )
    ours, theirs = (tiny.load(each).model.layers[1].mlp.experts for each in (output, source))
    for stacked in ("gate_up_proj", "down_proj"):
        assert 0.01 < tiny.relative_error(getattr(ours, stacked), getattr(theirs, stacked)) < 0.1


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
def test_split_experts_compute_what_their_bank_did(tmp_path, family):
    source = tiny.save(family, tmp_path / "source", torch.float32)
    output = quantize(source, tmp_path / "out", group("moe.routed", "W8A16"))
    name, stacked = next(
        (name, each)
        for name, each in tiny.build(family, torch.float32).named_modules()
        if name.endswith(".experts")
    )
    inputs, stored = torch.randn(4, 128), tiny.tensors(output)

    def project(leaf, values):
        module = f"{name}.2.{leaf}"
        return torch.nn.functional.linear(
            values, outsiders.decoded(output, module), stored.get(f"{module}.bias")
        )

    gate, up = project("gate_proj", inputs), project("up_proj", inputs)
    found = project(
        "down_proj",
        (up + 1) * gate * (1.702 * gate).sigmoid() if family == "gpt_oss" else up * gate * gate.sigmoid(),
    )
    if family == "llama4_text":  # every expert gets its own copy of the tokens
        expected = stacked(inputs.repeat(4, 1))[8:12]
    else:
        expected = stacked(inputs, torch.full((4, 1), 2), torch.ones(4, 1))
    assert tiny.relative_error(found, expected) < 0.03
    assert all(each.ndim < 3 for each in stored.values())


def test_unselected_banks_keep_their_bytes_and_are_ignored_by_their_experts_names(tmp_path):
    source = tiny.save("granitemoe", tmp_path / "source")
    output = quantize(source, tmp_path / "out", group("attention", "W8A8"), group("moe", "W4A16", layers="1"))
    stacked = "model.layers.0.block_sparse_moe.input_linear.weight"
    assert torch.equal(tiny.tensors(output)[stacked], tiny.tensors(source)[stacked])
    ignore = tiny.config(output)["quantization_config"]["ignore"]
    assert any(
        outsiders.match_name("model.layers.0.block_sparse_moe.experts.0.gate_proj", each) for each in ignore
    )


def test_a_bank_of_an_unknown_family_is_refused(tmp_path):
    source = tiny.rewrite(
        tiny.save("gpt_oss", tmp_path / "known"), tmp_path / "source", model_type="brand_new"
    )
    assert "ambiguous layout" in messages(plan(source, group("moe", "W4A16")), "error")
    assert not messages(plan(source, group("attention", "W4A16")), "error")
