"""Allocation on invented measurements, so that the right answer is known and no model has to run."""

import random
import tomllib
from functools import cache

import pytest
from support import tiny, twins
from support.commands import group, messages, plan

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.errors import InputError
from mqtui.fit.budget import Budget
from mqtui.fit.fitter import Fitter
from mqtui.fit.measurement import Measurement, fingerprint, fittable_module_sets
from mqtui.fit.options import FitOptions, divides
from mqtui.fit.prediction import predict, sensitivities, typical_error
from mqtui.plan.plan import resolve
from mqtui.preset.files import build_preset, parse_preset, preset_text


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def open_model(family, **settings):
        return open_checkpoint(tiny.save(family, tmp_path_factory.mktemp(family), **settings))

    return open_model


FEW_SCHEMES = FitOptions(effort="quick").scheme_names


def invented(checkpoint, schemes=FEW_SCHEMES, fragile=()):
    rng, costs = random.Random(0), {}
    for first, *_ in fittable_module_sets(checkpoint, embeddings=True):
        weight = rng.lognormvariate(0, 1) * (1e6 if first.name in fragile else 1)
        costs[first.name] = {
            scheme.label: weight * typical_error(scheme, first.shape[1])
            for scheme in FitOptions(schemes=schemes).choices()
            if divides(scheme, first)
        }
    return Measurement(schemes=schemes, method="imatrix", text_shape=(2, 16), costs=costs)


def fitter_for(checkpoint, *groups, schemes=FEW_SCHEMES, fragile=(), **keys):
    base = build_preset({"group": list(groups), **keys})
    options = FitOptions(schemes=schemes, effort="quick")
    return Fitter(checkpoint, invented(checkpoint, schemes, fragile), base, options)


def plans(fitter, count=7):
    return [fitter.within_size(point.size_bytes + 2000) for point in fitter.frontier(count)]


def labels(fitted, part):
    return {entry.label for name, entry in fitted.entry_of.items() if part in name}


@pytest.mark.parametrize("runtimes", [["vllm"], ["transformers", "sglang"]])
@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_next", "deepseek_v3", "granitemoe", "llava"])
def test_the_written_preset_resolves_within_any_budget_as_allocated(model, family, runtimes):
    checkpoint = model(family)
    fitter, measurement = fitter_for(checkpoint, runtimes=runtimes), invented(checkpoint)
    for point in fitter.frontier(6):
        budget = point.size_bytes + 1
        reread = resolve(checkpoint, parse_preset(preset_text(fitter.within_size(budget).preset)))
        assert reread.size_bytes <= budget
        assert not messages(reread, "error")
        assert "Nothing is left" not in messages(reread, "warning")
        assert all(
            entry.action == "keep" for entry in reread.entries if entry.module.role in (None, "vision")
        )
    costs = [predict(each, measurement).cost for each in plans(fitter)]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] < costs[0] / 100


def test_a_higher_effort_spends_a_budget_on_more_widths_and_loses_less(model):
    checkpoint, base = model("llama"), build_preset({"exclude": ["embedding"]})
    measurement = invented(checkpoint, FitOptions(effort="best").scheme_names)
    quick, best = (
        Fitter(checkpoint, measurement, base, FitOptions(effort=effort)).within_bits(7)
        for effort in ("quick", "best")
    )
    assert predict(best, measurement).cost < 0.6 * predict(quick, measurement).cost
    groups = [group for group in best.groups if group.target()]
    assert {group.target().bits for group in groups} >= {5, 6}
    assert all(
        group.method == "guided" and group.signed_scales == group.target().symmetric for group in groups
    )


def test_a_higher_effort_takes_no_width_that_a_named_runtime_is_not_known_to_load(model):
    checkpoint, options = model("llama"), FitOptions(effort="best")
    measurement = invented(checkpoint, options.scheme_names)
    fitted = Fitter(checkpoint, measurement, build_preset({"runtimes": ["sglang"]}), options).within_bits(7)
    assert {entry.scheme.bits for entry in fitted.entries if entry.scheme} <= {4, 8}


@pytest.mark.parametrize("tied", [False, True])
def test_a_higher_effort_quantizes_the_embedding_only_where_that_saves_bytes(model, tied):
    checkpoint, options = model("llama", tie_word_embeddings=tied), FitOptions(effort="normal")
    measurement = invented(checkpoint, options.scheme_names)
    fitter = Fitter(checkpoint, measurement, build_preset({"runtimes": ["vllm"]}), options)
    ends = ("model.embed_tokens", "lm_head")
    assert all(fitter.smallest.entry_of[name].scheme for name in ends)
    source_bytes = sum(
        entry.size_bytes for entry in map(resolve(checkpoint, build_preset({})).entry_of.get, ends)
    )
    for fitted in plans(fitter, 12):
        assert sum(fitted.entry_of[name].size_bytes for name in ends) <= source_bytes
    assert "untied" not in messages(fitter.smallest, "warning")
    for kept in ({"exclude": ["embedding", "lm_head"]}, {"runtimes": ["sglang"]}):
        smallest = Fitter(checkpoint, measurement, build_preset(kept), options).smallest
        assert not smallest.entry_of[ends[0]].scheme


def test_the_usual_recipe_is_a_finalist_among_experts_whatever_the_estimate_prefers(model):
    checkpoint, schemes = model("granitemoe"), ("W4A16:128", "W4A16:32", "W8A16:channel")
    eight = {"select": "attention", "format": "int8", "activation_bits": 16, "strategy": "channel"}
    groups = [group | {"method": "imatrix"} for group in (group("linear", "W4A16"), eight)]
    recipe = resolve(checkpoint, build_preset({"group": groups, "runtimes": []}))
    fitter = fitter_for(checkpoint, schemes=schemes, runtimes=[], exclude=["lm_head"])
    favourite = fitter.within_size(recipe.size_bytes)
    finalists = fitter.shortlist(favourite, Budget(recipe.size_bytes))
    assert finalists[0] is favourite and all(own.size_bytes <= recipe.size_bytes for own in finalists)
    assert fingerprint(recipe) in map(fingerprint, finalists[1:])


def test_the_frontier_is_what_its_plans_weigh_and_cost(model):
    checkpoint = model("llama", num_hidden_layers=12)
    fitter = fitter_for(checkpoint, group("*.o_proj", "W4A16"))
    for point in fitter.frontier(8)[:-2]:
        fitted = fitter.within_size(point.size_bytes + 500)
        assert fitted.size_bytes == pytest.approx(point.size_bytes, rel=0.005)
        assert predict(fitted, invented(checkpoint)).cost == pytest.approx(point.cost, rel=0.05)


def test_a_budget_one_byte_short_of_a_plan_gets_a_smaller_one(model):
    fitter = fitter_for(model("llama"))
    for fitted in plans(fitter, 12)[1:]:
        assert fitter.within_size(fitted.size_bytes - 1).size_bytes < fitted.size_bytes


def test_an_impossible_budget_is_told_the_smallest_size_which_then_fits(model):
    fitter = fitter_for(model("llama"))
    smallest = plan(model("llama").name, group(["linear", "lm_head"], "W4A16")).size_bytes
    with pytest.raises(InputError, match=f"{smallest} bytes, or"):
        fitter.within_size(smallest - 1)
    assert fitter.within_size(smallest).size_bytes == smallest


@pytest.mark.parametrize("bits", [5.0, 6.5, 9.0])
def test_a_budget_in_bits_is_nearly_used_up_and_never_passed(model, bits):
    assert bits - 0.2 < fitter_for(model("llama")).within_bits(bits).bits_per_weight <= bits


def test_a_fragile_module_is_promoted_first_along_with_its_fused_set(model):
    fitter = fitter_for(model("llama"), fragile=["model.layers.1.self_attn.k_proj"])
    fitted = fitter.within_size(fitter.smallest.size_bytes + 17_000)
    wide = {name for name, entry in fitted.entry_of.items() if entry.format == "int8"}
    assert wide == {f"model.layers.1.self_attn.{part}_proj" for part in "qkv"}


def test_experts_differ_by_layer_for_vllm_and_never_for_transformers(model):
    checkpoint, fragile = model("qwen3_moe"), ["model.layers.0.mlp.experts.0.up_proj"]
    for_vllm = plans(fitter_for(checkpoint, fragile=fragile))
    assert any(len(labels(each, ".experts.")) == 2 for each in for_vllm)
    assert all(len(labels(each, "layers.0.mlp.experts.")) == 1 for each in for_vllm)
    for_transformers = plans(fitter_for(checkpoint, fragile=fragile, runtimes=["transformers"]))
    assert all(len(labels(each, ".experts.")) == 1 for each in for_transformers)


def test_pinned_groups_stay_and_their_fused_siblings_follow(model):
    pins = group("*.q_proj", "FP8_DYNAMIC", layers="0"), group("*.down_proj", format="keep")
    fitter = fitter_for(model("llama"), *pins, exclude=["model.layers.1.mlp.up_proj"], kv_cache="fp8")
    for fitted in plans(fitter):
        assert fitted.preset.groups[-2:] == build_preset({"group": list(pins)}).groups
        assert fitted.preset.kv_cache == "fp8"
        assert labels(fitted, "layers.0.self_attn.v_proj") == {"FP8 W8A8 channel"}
        assert labels(fitted, "down_proj") | labels(fitted, "layers.1.mlp.gate_proj") == {"BF16"}


def test_only_group_sizes_that_divide_are_offered(model):
    smallest = fitter_for(model("llama", intermediate_size=96)).smallest
    assert labels(smallest, "down_proj") == {"W4A16 g32"}
    assert labels(smallest, "up_proj") == {"W4A16 g128"}


def test_a_deep_model_gets_a_short_preset_without_module_names(model):
    for fitted in plans(fitter_for(model("llama", num_hidden_layers=40, tie_word_embeddings=True))):
        groups = tomllib.loads(preset_text(fitted.preset))["group"]
        assert len(groups) <= 16  # four kinds of unit, with four choices each
        assert not any("layers" in selector for each in groups for selector in each["select"])
        assert fitted.entry_of["lm_head"].action == "keep"


def test_another_tools_codes_are_carried_over_and_mtp_blocks_left_alone(tmp_path):
    shards = twins.deepseek_v4_shards(layers=3, experts=4)
    checkpoint = open_checkpoint(twins.write_twin(tmp_path / "twin", twins.deepseek_v4_config(3), shards))
    fitted = plans(fitter_for(checkpoint, decode_foreign=True), 3)
    for each in fitted:
        assert {entry.action for entry in each.entries if entry.module.place.mtp} == {"keep", "decode"}
    foreign = [
        entry for entry in fitted[-1].entries if entry.module.is_foreign and not entry.module.place.mtp
    ]
    assert {(entry.format, entry.transcoded) for entry in foreign} == {("mxfp4", True), ("fp8", True)}


def test_by_default_another_tools_modules_are_kept_at_their_own_size(tmp_path):
    shards = twins.deepseek_v4_shards(layers=3, experts=4)
    checkpoint = open_checkpoint(twins.write_twin(tmp_path / "twin", twins.deepseek_v4_config(3), shards))
    fitter = fitter_for(checkpoint)
    best = fitter.within_size(2 * checkpoint.size_bytes)
    foreign = [entry for entry in best.entries if entry.module.is_foreign]
    assert foreign and all(entry.repacked or entry.transcoded for entry in foreign)
    assert fitter.smallest.size_bytes < best.size_bytes < 1.05 * checkpoint.size_bytes


@pytest.mark.parametrize(
    ("groups", "keys", "message"),
    [
        ([], {"runtimes": ["tensorrt-llm"]}, "tensorrt-llm refuses.*other schemes"),
        ([group(["linear", "lm_head"], "W4A16")], {}, "nothing is left to fit"),
        ([group("*.q_porj", "W4A16")], {}, "Did you mean"),
        ([group("mlp", "W4A16", group_size=96)], {}, "does not divide"),
    ],
)
def test_a_request_that_cannot_work_says_why(model, groups, keys, message):
    with pytest.raises(InputError, match=message):
        fitter_for(model("llama"), *groups, **keys).within_size(10**9)


def test_named_schemes_serve_a_runtime_without_integers(model):
    fitter = fitter_for(
        model("llama"), schemes=("FP8_DYNAMIC", "MXFP4A16", "W4A16"), runtimes=["tensorrt-llm"]
    )
    formats = {entry.format for fitted in plans(fitter) for entry in fitted.entries}
    assert formats == {"mxfp4", "fp8", "bf16"}


def test_any_plan_has_a_prediction_and_unmeasured_schemes_make_it_rough(model):
    checkpoint = model("granitemoe")
    measurement = invented(checkpoint)

    def predicted(*groups):
        return predict(plan(checkpoint.name, *groups), measurement)

    int4 = predicted(group("moe", "W4A16", group_size=32, method="imatrix"))
    by_module = sensitivities(checkpoint, measurement)
    stacks = [name for name, module in checkpoint.modules.items() if module.is_stacked]
    assert int4 == (pytest.approx(sum(by_module[name] for name in stacks)), False)
    assert int4.cost == pytest.approx(sum(cost for name, cost in by_module.items() if ".experts." in name))
    fp8 = predicted(group("moe", "FP8_DYNAMIC"))
    assert fp8.rough
    assert predicted(group("moe", "W8A16")).cost < fp8.cost < int4.cost
