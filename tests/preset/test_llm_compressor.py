"""Imported recipes against compressed-tensors, which applies each modifier's config for llm-compressor."""

import re
import shutil

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from support import tiny
from support.commands import group, quantize
from support.recipes import AWQ, CACHE, FP8, GPTQ, INT4, QUANTIZE, RECIPES, write_recipe

import mqtui
from mqtui.checkpoint.declared import parse_declared
from mqtui.checkpoint.loaded import loaded_name
from mqtui.plan.llm_compressor import import_recipe
from mqtui.preset.files import load_preset

SAVED = """\
default_stage:
  default_modifiers:
    AWQModifier:
      targets: [Linear]
      ignore: [lm_head]
      scheme: W4A16_ASYM
      mappings:
      - smooth_layer: re:.*input_layernorm$
        balance_layers: ['re:.*q_proj$', 're:.*k_proj$', 're:.*v_proj$']
      offload_device: !!python/object/apply:torch.device [cpu]
      duo_scaling: true
"""


@pytest.fixture(scope="module", params=["llama", "qwen2_moe", "mixtral", "qwen3_next", "llava"])
def family(request, tmp_path_factory):
    return request.param, tiny.save(request.param, tmp_path_factory.mktemp("recipes") / "model")


def with_linear_experts(model):
    """llm-compressor gives each expert linear layers of its own."""
    for name in dict(model.named_modules()):
        if name.endswith(".experts"):
            leaves = ("gate_proj", "up_proj", "down_proj")
            experts = ({leaf: torch.nn.Linear(128, 128) for leaf in leaves} for _ in range(4))
            model.set_submodule(name, torch.nn.ModuleList(map(torch.nn.ModuleDict, experts)))
    return model


def schemes_in(model):
    found = {}
    for name, module in model.named_modules():
        if (scheme := getattr(module, "quantization_scheme", None)) and scheme.weights:
            (own,) = parse_declared({"config_groups": {"own": scheme.model_dump(mode="json")}}).groups
            found[name] = own.scheme
    return found


def planned_schemes(source, preset):
    plan = mqtui.resolve(checkpoint := mqtui.open_checkpoint(source), preset)
    return {
        loaded_name(name, checkpoint.config): entry.scheme
        for entry in plan.entries
        for name in entry.names
        if entry.scheme
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_module_gets_the_scheme_that_compressed_tensors_gives_it(recipe, family, tmp_path):
    model = with_linear_experts(tiny.build(family[0]))
    for _, own in RECIPES[recipe]:
        scheme = own.get("scheme")
        named = {scheme: own.get("targets", "Linear")} if isinstance(scheme, str) else scheme or {}
        groups = {name: [targets] if isinstance(targets, str) else targets for name, targets in named.items()}
        if groups := groups or own.get("config_groups"):
            apply_quantization_config(
                model, QuantizationConfig(config_groups=groups, ignore=own.get("ignore", []))
            )
    preset, _ = import_recipe(write_recipe(tmp_path / "recipe.yaml", RECIPES[recipe]), "recipe.yaml")
    assert planned_schemes(family[1], preset) == schemes_in(model) != {}
    assert bool(preset.kv_cache) == ("cache" in recipe)


def test_a_saved_recipe_keeps_its_method_and_none_of_our_defaults(cli, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "recipe.yaml").write_text(SAVED)
    done = cli("presets", "from", tmp_path / "saved", tmp_path / "mine.toml", "--json")
    assert "mappings" in done.json["problems"][0]["message"]
    (own,) = load_preset(tmp_path / "mine.toml").groups
    assert (own.scheme, own.group_size, own.transform, own.method) == ("W4A16_ASYM", 128, "awq", "rtn")
    recipe = [(QUANTIZE, {"config_groups": {"a": {"targets": ["Linear"], "weights": INT4}}}), (GPTQ, {})]
    (own,) = cli("presets", "from", write_recipe(tmp_path / "old.yml", recipe), "--json").json["preset"][
        "group"
    ]
    assert (own["group_size"], own["signed_scales"], own["method"]) == (32, False, "gptq")


def test_mtp_blocks_stay_as_they_are(llama, tmp_path):
    tensors = tiny.tensors(llama) | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(256, 128)}
    preset, _ = import_recipe(write_recipe(tmp_path / "recipe.yaml", RECIPES["w4a16"]), "recipe.yaml")
    assert planned_schemes(tiny.rewrite(llama, tmp_path / "mtp", tensors), preset) == planned_schemes(
        llama, preset
    )


def test_a_checkpoints_recipe_is_used_only_if_it_accounts_for_the_stored_schemes(cli, llama, tmp_path):
    output = shutil.copytree(
        quantize(llama, tmp_path / "out", group(["linear"], "W4A16")), tmp_path / "theirs"
    )
    for modifiers, said in (
        (RECIPES["w4a16"], None),
        (RECIPES["fp8"], "does not give"),
        ([("SmoothQuantModifier", {}), *RECIPES["w4a16"]], "SmoothQuantModifier"),
    ):
        write_recipe(output / "recipe.yaml", modifiers)
        report = cli("presets", "from", output, "--json").json
        assert report["preset"]["group"][0]["select"] == (["linear"] if said else ["target:Linear"])
        assert not said or said in report["problems"][0]["message"]


def weights(**keys):
    return QUANTIZE, {"config_groups": {"a": {"targets": ["Linear"], "weights": INT4} | keys}}


@pytest.mark.parametrize(
    ("modifier", "named"),
    [
        (("SmoothQuantModifier", {"smoothing_strength": 0.8}), "SmoothQuantModifier has no equal"),
        (("SparseGPTModifier", {"sparsity": 0.5}), "prunes"),
        (("SpinQuantModifier", None), "rotates"),
        (("GPTQModifer", {}), "GPTQModifier"),
        ((GPTQ, {"scheme": "W4A16", "ignores": ["lm_head"]}), "unknown key ignores"),
        ((GPTQ, {"scheme": "W4A16", "actorder": "group"}), "actorder = 'group'"),
        ((GPTQ, {}), "names no scheme"),
        ((AWQ, {}), "quantizes nothing"),
        ((QUANTIZE, {"scheme": "W4AFP8"}), "W4AFP8"),
        ((QUANTIZE, {"scheme": "FP8", "targets": ["LlamaAttention"]}), "LlamaAttention"),
        ((QUANTIZE, {"scheme": "FP8", "ignore": ["re:("]}), "not a regex"),
        ((QUANTIZE, {"scheme": "FP8", "weight_observer": "percentile"}), "percentile"),
        ((QUANTIZE, {"kv_cache_scheme": CACHE | {"strategy": "attn_head"}}), "attn_head"),
        (weights(weights=INT4 | {"groupsize": 64}), "a.weights.groupsize"),
        (weights(weights=INT4 | {"num_bits": "many"}), "config_groups.a.weights.num_bits = 'many'"),
        (weights(weights=FP8 | {"strategy": "block", "block_structure": [64, 64]}), "(64, 64)"),
        (
            weights(input_activations={"strategy": "token", "dynamic": True, "symmetric": False}),
            "symmetric: False",
        ),
        (weights(output_activations=CACHE), "output_activations"),
    ],
)
def test_what_has_no_equal_is_refused_by_name(modifier, named, tmp_path):
    with pytest.raises(mqtui.InputError, match=re.escape(named)):
        import_recipe(write_recipe(tmp_path / "recipe.yaml", [modifier]), "recipe.yaml")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "holds no modifier"),
        ("a_stage: [", "not valid YAML in line 1"),
        ("GPTQModifier: {scheme: W4A16}", "unknown key 'GPTQModifier'"),
        ("a_stage: {run_type: train}", "run_type = 'train'"),
        ("a_stage: {a_modifiers: {GPTQModifier: {}, GPTQModifier: {}}}", "GPTQModifier is given twice"),
    ],
)
def test_a_file_that_is_no_recipe_is_refused(text, named, cli, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    done = cli("presets", "from", tmp_path / "recipe.yaml", "--json")
    assert done.code == 2
    assert named in done.json["problems"][0]["message"]
