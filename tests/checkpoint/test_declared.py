import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import tiny
from support.commands import group, messages, plan, quantize
from support.fuzzing import ROUNDS

import mqtui
from mqtui.preset import selectors
from mqtui.verification.reports import module_json

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def mixed(llama, tmp_path_factory):
    """group_0 is the MLPs in int4; group_1 is attention in W8A8."""
    return quantize(
        llama, tmp_path_factory.mktemp("mixed") / "out", group("mlp", "W4A16"), group("attention", "W8A8")
    )


@pytest.fixture
def declared(mixed):
    return tiny.config(mixed)["quantization_config"]


def reopened(mixed, tmp_path, declared):
    return mqtui.open_checkpoint(tiny.rewrite(mixed, tmp_path, quantization_config=declared))


def test_overlapping_groups_show_the_winner_the_rule_and_who_disagrees(mixed, declared, tmp_path, cli):
    mlp, attention = declared["config_groups"].values()
    mlp["targets"], attention["targets"] = ["re:.*_mlp|.*mlp"], ["re:.*_proj$"]
    declared["config_groups"] = {"group_0": attention, "group_1": mlp}
    checkpoint = reopened(mixed, tmp_path, declared)
    why = module_json(checkpoint, checkpoint.modules[UP])["why"]
    assert why.startswith("group_1 by target") and "sorted as text" in why and "vllm picks group_0" in why
    verdicts = mqtui.verify(checkpoint).verdicts
    assert (verdicts["transformers"].status, verdicts["vllm"].status) == ("loads", "loads wrong")
    assert tiny.load(tmp_path).get_submodule(UP).quantization_scheme.weights.num_bits == 4
    assert "vllm picks group_0" in cli("inspect", tmp_path).out


def test_an_ignored_parent_leaves_its_children_quantized(mixed, declared, tmp_path):
    declared["ignore"].append("model.layers.0.mlp")
    checkpoint = reopened(mixed, tmp_path, declared)
    assert checkpoint.matching.winner(UP).group.name == "group_0" and mqtui.verify(checkpoint).ok


def test_modules_to_not_convert_alone_reaches_below_a_parent(mixed, declared, tmp_path):
    checkpoint = reopened(mixed, tmp_path, declared | {"modules_to_not_convert": ["model.layers.0.mlp"]})
    assert UP in checkpoint.matching.not_converted
    assert "modules_to_not_convert" in messages(mqtui.verify(checkpoint), "error")


def test_a_target_that_matches_nothing_is_an_error(mixed, declared, tmp_path):
    declared["config_groups"]["group_0"]["targets"].append("re:.*experts.*")
    verification = mqtui.verify(reopened(mixed, tmp_path, declared))
    assert "no module matches re:.*experts.*" in messages(verification, "error")
    assert verification.verdicts["tensorrt-llm"].status == "refuses"


def test_a_nested_single_group_config_with_a_class_target_and_new_keys_is_read(llama, tmp_path):
    output = quantize(llama, tmp_path / "out", group("linear", "W4A16"))
    weights = {"num_bits": 4, "group_size": 128, "zp_dtype": None, "scale_dtype": None, "from_the_future": 1}
    old = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    nested = {"quantization_config": old | {"format": "pack-quantized", "quant_method": "compressed-tensors"}}
    checkpoint = mqtui.open_checkpoint(
        tiny.rewrite(output, tmp_path / "old", quantization_config=None, text_config=nested)
    )
    assert (checkpoint.modules[UP].label, checkpoint.modules[UP].shape) == ("W4A16 g128", (256, 128))
    assert mqtui.verify(checkpoint).ok


def test_a_regex_that_never_ends_is_refused(llama, monkeypatch):
    monkeypatch.setattr(selectors, "MAX_REGEX_S", 0.05)
    with pytest.raises(mqtui.InputError, match="takes more than"):
        plan(llama, group(r"re:((.|..)+)+\1\2\d{9}", "W4A16"))


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


ODD = [
    None,
    True,
    0,
    -1,
    3,
    2**70,
    0.5,
    "",
    "x",
    "re:(",
    "group",
    "block",
    "float",
    "mxfp8-quantized",
    [],
    ["x"],
    [0],
    {},
]


@settings(
    max_examples=2 * ROUNDS,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_no_stored_config_causes_a_traceback(mixed, tmp_path, cli, data):
    config = {
        key: tiny.config(mixed)[key]
        for key in ("quantization_config", "model_type", "dtype", "architectures")
    }
    for _ in range(2):
        *parents, last = data.draw(st.sampled_from(list(paths(config))[1:]))
        owner = config
        for key in parents:
            owner = owner[key]
        owner[last] = copy.deepcopy(data.draw(st.sampled_from(ODD)))
    if not (tmp_path / "config.json").exists():  # the examples share this folder
        tiny.rewrite(mixed, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(tiny.config(mixed) | config))
    assert cli("verify", tmp_path, "--json").code in (0, 1)
    assert cli("plan", "mlp-int4-attention-w8a8", "--model", tmp_path, "--json").code in (0, 2)
