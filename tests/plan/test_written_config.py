import json
import re

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import is_match, match_targets
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny, twins
from support.commands import group, plan, quantize

import mqtui
from mqtui.preset.files import build_preset

LINEAR = torch.nn.Linear(1, 1)


def resolved(config, name):
    """The weight bits that compressed-tensors' own matcher gives a linear layer; overlap fails."""
    owners = {target: each for each in config["config_groups"].values() for target in each["targets"]}
    targets = match_targets(name, LINEAR, owners)
    ignored = is_match(name, LINEAR, config["ignore"])
    assert len(targets) + ignored == 1, (name, targets, ignored)
    return None if ignored else owners[targets[0]]["weights"]["num_bits"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    sources = [tiny.save(name, folder / name, num_hidden_layers=12) for name in ("qwen2_moe", "llava", "t5")]
    sources.append(tiny.save("granitemoe", folder / "granite"))
    sources.append(
        twins.write_twin(folder / "v4", twins.deepseek_v4_config(4), twins.deepseek_v4_shards(4, 12))
    )
    return [mqtui.open_checkpoint(source) for source in (*sources, twins.qwen38_nvfp4(folder / "qwen"))]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_compressed_tensors_resolves_any_written_config_to_the_plan(checkpoints, data):
    checkpoint = data.draw(st.sampled_from(checkpoints))
    names = st.sampled_from([name for name, each in checkpoint.selectable.items() if each.kind == "linear"])
    selectors = st.one_of(
        st.sampled_from(
            ["attention", "mlp", "moe", "moe.shared", "linear", "lm_head", "vision", "mtp", "*.1*"]
        ),
        names,
        names.map(lambda name: "*." + name.rpartition(".")[2]),
        names.map(lambda name: "re:" + re.escape(name[: len(name) // 2])),
    )
    schemes = st.sampled_from(
        [{"scheme": each} for each in ("W4A16", "W8A8", "NVFP4A16")] + [{"format": "keep"}]
    )
    layers = st.sampled_from([{}, {}, {"layers": "1"}, {"layers": "0, 2-10"}])
    groups = data.draw(st.lists(st.tuples(selectors, schemes, layers), min_size=1, max_size=4))
    tables = [
        group("attention", "W8A16"),
        *({"select": one, **scheme, **span} for one, scheme, span in groups),
    ]
    planned = mqtui.resolve(
        checkpoint, build_preset({"group": tables, "exclude": data.draw(st.lists(selectors, max_size=1))})
    )
    if config := planned.quantization_config:
        QuantizationConfig.model_validate(config)
        for name, entry in planned.entry_of.items():
            if entry.module.kind not in ("other", "embedding"):
                bits = entry.scheme.bits if entry.scheme else None
                assert resolved(config, name) == resolved(config, f"draft_model.{name}") == bits
        assert not any(
            "picks" in each.reason for verdict in planned.verdicts.values() for each in verdict.findings
        )


def test_a_narrow_regex_before_a_broad_one_loads_as_written(llama, tmp_path):
    groups = (
        group("re:.*proj$", "W4A16"),
        group("re:.*mlp.*", "W8A16"),
        group(r"re:model\.layers\.0\.mlp", "FP8_DYNAMIC"),
    )
    model = tiny.load(quantize(llama, tmp_path / "out", *groups))
    kinds = [
        model.get_submodule(f"model.layers.{name}").quantization_scheme.weights
        for name in ("0.mlp.up_proj", "1.mlp.up_proj", "0.self_attn.q_proj")
    ]
    assert [(each.type, each.num_bits) for each in kinds] == [("float", 8), ("int", 8), ("int", 4)]
    assert tiny.relative_error(tiny.logits(model), tiny.logits(tiny.load(llama))) < 0.2


def test_targets_hold_under_the_names_that_runtimes_use(checkpoints):
    preset = build_preset({"group": [group("moe", "W4A16"), group("attention", "W8A8")], "exclude": ["mtp"]})
    deepseek, qwen = (mqtui.resolve(each, preset).quantization_config for each in checkpoints[-2:])
    for config, name, bits in [
        (deepseek, "model.layers.2.mlp.experts.0.gate_proj", 4),
        (deepseek, "model.layers.2.ffn.shared_experts.down_proj", 4),
        (deepseek, "model.layers.2.ffn.shared_experts.gate_up_proj", 4),
        (deepseek, "model.layers.2.attn.fused_wqa_wkv", 8),
        (deepseek, "model.layers.2.self_attn.compressor.indexer.q_b_proj", 8),
        (deepseek, "model.layers.2.self_attn.compressor.kv_proj", None),
        (deepseek, "lm_head", None),
        (qwen, "language_model.model.layers.3.self_attn.qkv_proj", 8),
        (qwen, "model.layers.0.linear_attn.in_proj_qkvz", 8),
        (qwen, "model.layers.0.linear_attn.in_proj_ba", None),
        (qwen, "language_model.lm_head", 8),
        (qwen, "visual.blocks.3.attn.qkv", None),
        (qwen, "mtp.layers.0.mlp.gate_up_proj", None),
    ]:
        assert resolved(config, name) == bits


def test_no_parent_is_ever_ignored(checkpoints):
    planned = mqtui.resolve(checkpoints[-1], build_preset({"group": [group("attention", "W8A8")]}))
    parents = {name.rsplit(".", depth)[0] for name in planned.entry_of if "." in name for depth in (1, 2)}
    assert not [name for name in parents if is_match(name, LINEAR, planned.quantization_config["ignore"])]


def test_sorted_keys_leave_the_experts_group_first(tmp_path):
    source = tiny.save("qwen2_moe", tmp_path / "source", num_hidden_layers=11)
    shapes = [
        {"scheme": name, "group_size": size}
        for name in ("W8A16", "W4A16_ASYM", "W4A16")
        for size in (16, 32, 64, 128)
    ]
    groups = [
        {"select": ["attention", "moe.shared"], "layers": layer, **shapes[layer]} for layer in range(11)
    ]
    output = quantize(source, tmp_path / "out", *groups, group("moe.routed", "W8A16", strategy="channel"))
    before = tiny.logits(tiny.load(output))
    (output / "config.json").write_text(json.dumps(tiny.config(output), sort_keys=True))
    written = tiny.config(output)["quantization_config"]["config_groups"]
    assert (
        list(written)[:3] == ["group_0", "group_1", "group_10"]
        and r"experts\.\d+" in written["group_0"]["targets"][0]
    )
    assert torch.equal(tiny.logits(tiny.load(output)), before)


def test_only_the_keys_that_a_scheme_needs_are_written(llama):
    config = plan(
        llama, group("mlp", "W4A16_ASYM"), group("attention", "W8A8", scale_dtype="fp32")
    ).quantization_config
    assert not re.search("scale_dtype|zp_dtype|observer|actorder|modules_to_not_convert", json.dumps(config))
    assert config["format"] == "mixed-precision"
    assert [each["format"] for each in config["config_groups"].values()] == [
        "pack-quantized",
        "int-quantized",
    ]
    assert (
        plan(llama, group("mlp", "W4A16"), group("attention", "W8A16")).quantization_config["format"]
        == "pack-quantized"
    )


@pytest.mark.parametrize("scheme", ["W8A8", "FP8_DYNAMIC", "NVFP4A16"])
def test_the_format_at_the_top_is_the_integer_experts_own_and_changes_no_other_group(tmp_path, scheme):
    source = tiny.save("qwen3_moe", tmp_path / "source", num_hidden_layers=1)
    output = quantize(source, tmp_path / "out", group("moe", "W8A16"), group("attention", scheme))
    config, before = tiny.config(output), tiny.logits(tiny.load(output))
    assert config["quantization_config"]["format"] == "pack-quantized"
    config["quantization_config"]["format"] = "mixed-precision"
    (output / "config.json").write_text(json.dumps(config))
    assert torch.equal(tiny.logits(tiny.load(output)), before)
