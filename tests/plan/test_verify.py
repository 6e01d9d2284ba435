import shutil

import pytest
import torch
from support import tiny
from support.commands import group, quantize

UP, Q = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def sound(llama, tmp_path_factory):
    groups = group("mlp", "W4A16"), group("attention", "NVFP4A16")
    return quantize(llama, tmp_path_factory.mktemp("sound") / "out", *groups)


def stored_dense(weights):
    for parameter in ("weight_packed", "weight_scale", "weight_shape"):
        del weights[f"{UP}.{parameter}"]
    weights[f"{UP}.weight"] = torch.ones(256, 128, dtype=torch.bfloat16)


def stored_quantized(weights):
    weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.float8_e4m3fn)
    weights["lm_head.weight_scale"] = torch.ones(128, 1)


FAULTS = [
    (UP, "but stored dense", stored_dense),
    ("lm_head", "but declared dense", stored_quantized),
    (UP, "infinite", lambda weights: weights[f"{UP}.weight_scale"][7].fill_(torch.inf)),
    (UP, "zero", lambda weights: weights[f"{UP}.weight_scale"][7].zero_()),
    (Q, "NaN", lambda weights: weights[f"{Q}.weight_scale"].view(torch.uint8)[0].fill_(0x7F)),
    (UP, "weight_scale is missing", lambda weights: weights.pop(f"{UP}.weight_scale")),
    (
        UP,
        "not BF16 [256, 1]",
        lambda weights: weights.update({f"{UP}.weight_scale": torch.ones(256, 2).bfloat16()}),
    ),
    (UP, "weight_shape", lambda weights: weights[f"{UP}.weight_shape"].mul_(2)),
    (Q, "differs within a fused set", lambda weights: weights[f"{Q}.weight_global_scale"].mul_(2)),
]


def test_a_sound_checkpoint_passes(sound, cli):
    outcome = cli("verify", sound, "--json")
    assert (outcome.code, outcome.json["problems"], outcome.json["values_checked"]) == (0, [], True)


@pytest.mark.parametrize(("module", "cause", "damage"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_fault_exits_1_and_is_named(sound, tmp_path, cli, module, cause, damage):
    weights = tiny.tensors(sound)
    damage(weights)
    outcome = cli("verify", tiny.rewrite(sound, tmp_path, weights), "--json")
    assert outcome.code == 1
    assert any(
        module in problem["message"] and cause in problem["message"] for problem in outcome.json["problems"]
    )


def test_a_flipped_bit_fails_the_manifests_checksum(sound, tmp_path, cli):
    shard = shutil.copytree(sound, tmp_path / "copy") / "model.safetensors"
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    outcome = cli("verify", shard.parent)
    assert outcome.code == 1 and "checksum" in outcome.out
    assert cli("verify", shard.parent, "--headers-only").code == 0
