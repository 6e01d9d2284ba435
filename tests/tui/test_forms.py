"""The parts of the app that need no screen."""

import random

import pytest
from support import tiny, twins
from support.commands import group, messages, plan, quantize

import mqtui
from mqtui.formats.schemes import SHORTHANDS
from mqtui.plan.derive import derive_preset
from mqtui.preset.model import Group
from mqtui.tui.state import group_form
from mqtui.tui.state.draft import PresetFile
from mqtui.tui.state.outline import outline, selection, shares


def walk(branch):
    for child in branch.children:
        yield child
        yield from walk(child)


@pytest.mark.parametrize("name", SHORTHANDS)
def test_every_named_scheme_can_be_composed_and_is_written_by_its_name(name):
    values = group_form.group_values(Group(select="mlp", scheme=name))
    assert group_form.settle(values, {4096}).table["scheme"] == name


def test_the_awq_method_is_shown_as_what_it_stands_for():
    table = group_form.settle(
        group_form.group_values(Group(select="mlp", scheme="W4A16", method="awq")), {128}
    ).table
    assert (table["method"], table["transform"]) == ("imatrix", "awq")


def test_a_key_without_a_control_is_carried_through_an_edit():
    class LaterGroup(Group):
        later_key: bool = False

    later = LaterGroup(select="mlp", scheme="W4A16", group_size=32, n_candidates=4, name="a", later_key=True)
    assert group_form.unshown_values(later) == {"later_key": True}


def test_only_group_sizes_that_divide_are_offered():
    settled = group_form.settle({"format": "int4", "strategy": "group", "group_size": 128}, {576, 1536})
    assert (settled.offers["group_size"], settled.values["group_size"]) == ([None, 16, 32, 64], None)
    assert group_form.settle({}, {100}).offers["format"] == ["int8", "fp8", "bf16", "keep"]


def test_any_walk_through_the_choices_gives_a_group_that_fits(tmp_path):
    tensors = {"model.layers.0.mlp.up_proj.weight": ("BF16", [128, 96])}
    source = twins.write_twin(tmp_path, {"model_type": "llama"}, {"model.safetensors": tensors})
    chance, wanted, schemes = random.Random(0), {}, set()
    for _ in range(300):
        settled = group_form.settle(wanted, {96})
        table = {key: value for key, value in settled.table.items() if value is not None}
        chosen_size = (
            {"group_size": settled.scheme.group_size} if None in settled.offers.get("group_size", ()) else {}
        )
        assert Group(select="mlp", **chosen_size | table).target() == settled.scheme
        if settled.scheme not in schemes:
            assert "does not divide" not in messages(plan(source, group("mlp", **table)), "error")
            schemes.add(settled.scheme)
        key = chance.choice(list(settled.offers))
        wanted[key] = chance.choice(settled.offers[key])
    assert len(schemes) > 15


def test_commas_inside_a_regex_do_not_split_it():
    assert group_form.split_selectors(r"mlp, re:.*\d{1,2}[,.]x,") == ["mlp", r"re:.*\d{1,2}[,.]x"]


@pytest.mark.parametrize("stacked", [False, True])
def test_each_row_selects_its_own_weights_and_sizes_add_up(tmp_path, stacked):
    source = tiny.save("qwen3_5_moe_text", tmp_path, stacked=stacked)
    whole = plan(source, group("*.layers.0.*.experts.1.*", "W8A8"), group("attention", "W4A16"))
    root = outline(whole.checkpoint.module_sets)
    assert sum(each.size_bytes for each in shares(whole, root.module_sets)) == whole.tensor_bytes
    for branch in walk(root):
        own = {module.name for module_set in branch.module_sets for module in module_set if module.role}
        if own:
            select, layers = selection(whole.checkpoint, branch)
            preset = whole.preset.model_copy(
                update={"groups": (Group(select=select, layers=layers, scheme="W8A8"),)}
            )
            entries = mqtui.resolve(whole.checkpoint, preset).entries
            assert {name for entry in entries if entry.scheme for name in entry.names} == own, select


@pytest.mark.parametrize(
    ("text", "expected"), [('a = "#1"', False), ("a = 1 # one", True), ('\ufeffa = "#"\r\n#', True)]
)
def test_comments_are_told_from_hashes_in_strings(tmp_path, text, expected):
    assert PresetFile(tmp_path, text.encode()).has_comments == expected


def test_a_derived_preset_is_short(tmp_path):
    preset, problems = derive_preset(mqtui.open_checkpoint(twins.qwen38_nvfp4(tmp_path)))
    assert [(each.select, each.layers, each.scheme) for each in preset.groups] == [
        (("attention", "lm_head"), None, "FP8_DYNAMIC"),
        (("mlp",), "56-63", "FP8_DYNAMIC"),
        (("mlp",), "0-55", "NVFP4"),
    ]
    assert (preset.exclude, preset.kv_cache, problems) == (("mtp",), "fp8", [])


def test_a_derived_preset_gives_the_original_the_same_schemes(tmp_path):
    source = tiny.save("qwen3_moe", tmp_path / "source")
    groups = (
        group("attention", "W4A16_ASYM", group_size=64),
        group("*.o_proj", format="fp8", activation_bits=16, strategy="tensor", layers="1"),
        group("*.experts.2.*", "MXFP4A16"),
    )
    output = quantize(source, tmp_path / "out", *groups)
    derived = mqtui.resolve(mqtui.open_checkpoint(source), derive_preset(mqtui.open_checkpoint(output))[0])
    expected = plan(source, *groups).entry_of
    assert {name: entry.scheme for name, entry in derived.entry_of.items()} == {
        name: entry.scheme for name, entry in expected.items()
    }
    with pytest.raises(mqtui.InputError, match="not quantized"):
        derive_preset(mqtui.open_checkpoint(source))
