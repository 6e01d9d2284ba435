"""The SGLang verdicts, against its own config parser, matcher and checks of weights."""

import os

import pytest
from support.commands import group, plan
from support.sglang_source import SGLang

from mqtui.plan.usage import planned_usage

_LINEAR_INT4, _EXPERTS_INT4 = group("linear", "W4A16", group_size=32), group("moe.routed", "W4A16")
_NARROW = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def sglang():
    if "MQTUI_SGLANG_SOURCE" not in os.environ:
        pytest.skip("needs MQTUI_SGLANG_SOURCE: pip install --no-deps --target FOLDER sglang==1.0.1")
    return SGLang(os.environ["MQTUI_SGLANG_SOURCE"])


@pytest.mark.parametrize(
    ("name", "sizes", "groups", "error"),
    [
        ("llama", {}, [_LINEAR_INT4], None),
        ("llama", _NARROW, [_LINEAR_INT4], "No Marlin thread config"),
        ("llama", _NARROW, [_LINEAR_INT4 | {"select": "mlp"}], None),
        ("deepseek_v3", {}, [_LINEAR_INT4], None),
        ("deepseek_v3", {}, [group("*.kv_b_proj", "W4A16_ASYM")], "supports symmetric quantization"),
        ("deepseek_v3", {}, [group("*.kv_b_proj", "NVFP4A16")], "no attribute 'weight'"),
        ("deepseek_v3", {}, [group("*.kv_b_proj", "MXFP4A16")], "no attribute 'weight'"),
        ("deepseek_v3", {}, [group("*.o_proj", "NVFP4A16")], None),
    ],
)
def test_the_verdict_is_sglangs_own(sglang, family, name, sizes, groups, error):
    planned = plan(family(name, **sizes).name, *groups)
    objection = sglang.objection(planned)
    assert error in str(objection) if error else objection is None, objection
    assert planned.verdicts["sglang"].status == ("refuses" if error else "loads")


def test_integer_experts_load_beside_another_format(sglang, family):
    planned = plan(family("mixtral").name, _EXPERTS_INT4, group("attention", "W8A8"))
    assert sglang.objection(planned) is None and planned.verdicts["sglang"].status == "loads"
    assert "For Fused MoE layers" in sglang.objection(planned, format="mixed-precision")


@pytest.mark.parametrize(("shared", "is_alike"), [("W4A16", True), ("W8A16", False)])
def test_a_shared_expert_in_another_scheme_is_kept_apart(sglang, family, shared, is_alike):
    planned = plan(
        family("deepseek_v3").name, _EXPERTS_INT4, group("moe.shared", shared), runtimes=["sglang"]
    )
    assert sglang.config(planned.quantization_config).can_fuse_shared_expert()
    assert (planned.verdicts["sglang"].status == "loads") == is_alike
    flags = [word for word in planned_usage(planned, "out").command.split() if word.startswith("--disable")]
    assert len(flags) == (not is_alike)
    assert all(
        f"{flag[2:].replace('-', '_')}:" in sglang.text("sglang.srt.arg_groups.fields.exec_")
        for flag in flags
    )


def test_a_tower_is_ignored_with_or_without_its_wrappers(sglang, family):
    config = plan(family("gemma4").name, _LINEAR_INT4).quantization_config
    for leaf in ("self_attn.q_proj.linear", "self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj"):
        assert sglang.matching.should_ignore_layer(f"vision_tower.encoder.layers.0.{leaf}", config["ignore"])
    assert not sglang.matching.should_ignore_layer("model.layers.0.self_attn.q_proj", config["ignore"])
