import pytest
from support.commands import QUICK_FIT
from support.serving_cases import card_with_room

from mqtui import open_checkpoint
from mqtui.fit.choices import Choices
from mqtui.fit.options import FitOptions
from mqtui.preset.files import build_preset

QUICK = (*QUICK_FIT, "--json")


@pytest.fixture
def unquantized(cli, llama):
    return cli("inspect", llama, "--context", 64, "--sequences", 8, "--json").json["serve"]


def test_the_fit_fills_the_card_and_halves_the_cache_only_where_that_pays(cli, llama, unquantized, tmp_path):
    weights, cache = unquantized["weights_bytes"], unquantized["kv_bytes"]

    def fit(name, usable_bytes, *flags):
        return cli(
            "fit",
            llama,
            "--gpu",
            card_with_room(llama, name, usable_bytes),
            "--context",
            64,
            "--sequences",
            8,
            *QUICK,
            *flags,
        ).json

    roomy = fit("4090", 2 * weights + cache)
    assert "kv_cache" not in roomy["preset"] and "source-already-fits" in str(roomy["problems"])
    tight = weights * 0.4 + cache
    old, new = fit("3090", tight), fit("4090", tight, "--save", tmp_path / "new.toml")
    assert "kv_cache" not in old["preset"] and 0 <= old["serve"]["free_bytes"] < weights * 0.03
    assert new["preset"]["kv_cache"] == "fp8" and new["serve"]["fits"]
    assert new["predicted_kl"] < old["predicted_kl"]
    ran = cli("run", tmp_path / "new.toml", "--output", tmp_path / "out", "--no-smoke", "--json").json
    assert ran["serve"]["fits"] and ran["serve"]["kv_bytes"] == cache // 2
    capped = fit("4090", 2 * weights + cache, "--bits", 7)
    assert capped["output"]["bits_per_weight"] <= 7


def test_where_nothing_fits_it_says_what_would_before_measuring(cli, dense_twin):
    refused = cli("fit", dense_twin(), "--gpu", "4060", "--context", "96k", "--json")
    (problem,) = refused.json["problems"]
    assert (refused.code, problem["code"]) == (2, "nothing-fits") and refused.json["serve"]["fits"] is False
    assert all(way in problem["message"] for way in ("an FP8 KV cache", "a context of", "2 GPUs"))


@pytest.mark.parametrize(("gpus", "group_size"), [(1, 128), (4, 64)])
def test_the_fit_takes_only_groups_that_the_ranks_divide(dense_twin, gpus, group_size):
    checkpoint = open_checkpoint(dense_twin(2, width=11008))
    base = build_preset({"serve": {"gpu": "L4", "gpus": gpus}})
    smallest = Choices.of(checkpoint, base, FitOptions(effort="quick")).smallest
    assert smallest.entry_of["model.layers.0.mlp.down_proj"].scheme.group_size == group_size
    assert smallest.entry_of["model.layers.0.mlp.up_proj"].scheme.group_size == 128


def test_a_fit_needs_some_budget(cli, llama):
    assert "--gpu --memory --size --bits is required" in cli("fit", llama, "--context", "32k").err
