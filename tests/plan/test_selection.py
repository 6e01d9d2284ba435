import pytest
import torch
from support import tiny
from support.commands import group, messages, plan

UP = "model.layers.0.mlp.up_proj"


def quantized(planned):
    return {name: entry.label for name, entry in planned.entry_of.items() if entry.action == "quantize"}


@pytest.mark.parametrize("selector", ["linear", "*", "re:.*"])
def test_broad_selectors_never_take_embeddings_or_norms(llama, selector):
    names = quantized(plan(llama, group(selector, "FP8_DYNAMIC")))
    assert len(names) == (14 if selector == "linear" else 15)
    assert not any("embed" in name or "norm" in name for name in names)


@pytest.mark.parametrize("selector", [UP, "*.0.mlp.up_proj", r"re:.*0\.mlp\.up"])
def test_names_globs_and_regexes_select(llama, selector):
    assert list(quantized(plan(llama, group(selector, "W4A16")))) == [UP]


@pytest.mark.parametrize(
    ("layers", "expected"), [("0", {0}), ("0-1", {0, 1}), ("last 1", {1}), ("1, 7-9", {1})]
)
def test_layers_filter_a_group(llama, layers, expected):
    planned = plan(llama, group("mlp", "W4A16", layers=layers))
    assert {entry.module.layer for entry in planned.entries if entry.scheme} == expected
    assert ("no layer 7-9" in messages(planned, "warning")) == ("7" in layers)


def test_the_last_match_wins_and_exclude_beats_it(llama):
    groups = group("linear", "W8A8"), group("mlp", "W4A16", name="small"), group("*.down_proj", format="keep")
    planned = plan(llama, *groups, exclude=["*.o_proj"])
    labels = {name.rpartition(".")[2]: label for name, label in quantized(planned).items()}
    assert labels == dict.fromkeys(("q_proj", "k_proj", "v_proj"), "W8A8 channel") | dict.fromkeys(
        ("gate_proj", "up_proj"), "W4A16 g128"
    )
    assert planned.why(planned.entry_of[UP]) == "group 2 (small) selects it and overrides group 1"


def test_settings_stay_in_their_group(llama):
    planned = plan(llama, group("mlp", "W8A8", scale_dtype="fp32", method="rtn"), group("attention", "W8A8"))
    mlp, attention = planned.entry_of[UP], planned.entry_of["model.layers.0.self_attn.q_proj"]
    assert (mlp.method, mlp.outputs["weight_scale"].dtype) == ("rtn", "F32")
    assert (attention.method, attention.outputs["weight_scale"].dtype) == ("mse", "BF16")


@pytest.mark.parametrize(
    ("selector", "advice"),
    [
        ("atention", "Did you mean attention"),
        ("up_prj", "*.up_proj"),
        ("model.layers.0.mlp.up_prj", UP),
        (r"re:.*mpl\.up_proj$", "up_proj"),
        ("model.layers.0.mlp", "'model.layers.0.mlp.*'"),
        ("moe", "The roles here are: attention, mlp, linear, lm_head"),
    ],
)
def test_a_selector_that_matches_nothing_is_refused_with_the_nearest_names(llama, selector, advice):
    errors = messages(plan(llama, group(["mlp", selector], "W4A16")), "error")
    assert "matches no module" in errors and advice in errors


def test_the_last_part_of_a_name_selects_its_modules(llama):
    assert quantized(plan(llama, group("down_proj", "W8A8"))).keys() == {
        f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)
    }
    assert "matches no module" in messages(plan(llama, group("proj", "W8A8")), "error")


@pytest.mark.parametrize(("version", "count"), [(2, 6), (3, 4)])
def test_a_bare_name_in_an_older_presets_exclude_still_excludes_nothing(llama, version, count):
    assert len(quantized(plan(llama, group("mlp", "W8A8"), exclude=["down_proj"], version=version))) == count


def test_an_idle_exclude_and_an_overridden_group_only_warn(llama):
    planned = plan(llama, group("mlp", "W4A16"), group("linear", "W8A8"), exclude=["vision"])
    assert not messages(planned, "error")
    assert "'vision' matches no module" in messages(planned, "warning")
    assert "Nothing is left for group 1" in messages(planned, "warning")


def test_a_preset_that_changes_nothing_is_refused(llama):
    assert "changes no module" in messages(plan(llama, group("mlp", "W4A16"), exclude=["linear"]), "error")


def test_a_group_size_that_does_not_divide_names_all_offenders_and_what_fits(tmp_path):
    source = tiny.save("llama", tmp_path, hidden_size=192, num_attention_heads=6)
    (error,) = messages(plan(source, group("linear", "W4A16", group_size=128)), "error").splitlines()
    assert "of 12 modules" in error and "Set group_size to 16 or 32 or 64" in error
    assert (
        all(f"{leaf}_proj" in error for leaf in ("q", "k", "v", "o", "gate", "up"))
        and "down_proj" not in error
    )


def test_conv1d_is_refused(tmp_path):
    planned = plan(tiny.save("gpt2", tmp_path), group("linear", "W4A16"), runtimes=[])
    assert "loaders do not take quantized Conv1D" in messages(planned, "error")


def test_gates_and_routers_stay_dense_unless_forced(tmp_path):
    source = tiny.save("qwen3_5_moe_text", tmp_path)
    narrow = ["*.in_proj_a", "*.in_proj_b", "*.gate", "*.shared_expert_gate"]
    assert (
        not quantized(plan(source, group("linear", "W8A8"))).keys()
        & quantized(plan(source, group(narrow, "W8A8"))).keys()
    )
    forced = plan(source, group(["linear", *narrow], "W8A8"), runtimes=[])
    assert "narrow gates" in messages(forced, "warning") and "routers" in messages(forced, "warning")
    assert not messages(forced, "error")


def test_odd_names_are_shown_as_text_and_escaped_in_regexes(llama, tmp_path, cli):
    odd = "model.layers.0.mlp.[red]a+(b\x1b[2J"
    source = tiny.rewrite(
        llama, tmp_path / "[bold]", tiny.tensors(llama) | {f"{odd}.weight": torch.ones(8, 128)}
    )
    assert (
        cli("quantize", "--input", source, "--output", tmp_path / "out", "--select", odd, "--no-smoke").code
        == 0
    )
    shown = cli("inspect", tmp_path / "out").out + cli("inspect", source).out
    assert "[red]a+(b\\x1b[2J" in shown and "[bold]" in shown and "\x1b" not in shown
    assert cli("verify", tmp_path / "out").code == 0
