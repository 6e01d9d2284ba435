import hashlib
import json
from collections import Counter
from pathlib import Path

import pytest
from support import tiny, twins
from support.commands import group, messages, plan

import mqtui
from mqtui.checkpoint.declared import parse_declared
from mqtui.checkpoint.descriptions import nested_descriptions
from mqtui.preset.files import build_preset

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"
MOE = ["--select", "moe=int4", "activation-bits=16", "strategy=group", "group-size=32"]
ATTENTION = ["--select", "attention=int8", "activation-bits=8", "strategy=channel", "scale-dtype=fp32"]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return twins.deepseek_v4_flash(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return twins.qwen38_nvfp4(tmp_path_factory.mktemp("qwen"))


def test_the_twins_have_the_published_headers_and_sizes(deepseek, qwen):
    digests = ""
    for shard in sorted(deepseek.glob("*.safetensors")):
        with shard.open("rb") as stream:
            digests += hashlib.sha256(stream.read(int.from_bytes(stream.read(8), "little"))).hexdigest()
    assert hashlib.sha256(digests.encode()).hexdigest().startswith("5c4fd16047ca97ba072362460dcb256c")
    assert [path.stat().st_size for path in sorted(qwen.glob("*.safetensors"))] == [
        22_568_192_096,
        849_400_392,
    ]


def test_qwen_resolves_to_233_fp8_and_168_nvfp4_modules(qwen, cli):
    report = cli("inspect", qwen, "--json").json
    schemes = Counter((module["format"], module["activation_bits"]) for module in report["modules"])
    assert (schemes["fp8", 8], schemes["nvfp4", 4], len(schemes)) == (233, 168, 3)
    assert report["problems"] == []


def test_the_real_qwen_config_resolves_as_the_twins_does(qwen, tmp_path):
    if not CONFIGS.exists():
        pytest.skip("the public configs are not beside the checkout")
    real = twins.qwen38_nvfp4(tmp_path)
    (real / "config.json").write_bytes(
        (CONFIGS / "ct-mixed--unsloth-Qwen3.8-27B-NVFP4.config.json").read_bytes()
    )
    (index,) = CONFIGS.glob("index--unsloth*")
    (real / "model.safetensors.index.json").write_bytes(index.read_bytes())
    found, expected = mqtui.open_checkpoint(real), mqtui.open_checkpoint(qwen)
    assert mqtui.verify(found, values=False).problems == ()
    assert [module.stored for module in found.modules.values()] == [
        module.stored for module in expected.modules.values()
    ]


@pytest.mark.parametrize(
    ("prefix", "method", "labels"),
    [
        ("bf16", None, []),
        ("ct-int4-nested", "compressed-tensors", ["W4A16 g32"]),
        ("ct-legacy", "compressed-tensors", ["W8A8 tensor static", "W8A16 tensor asym"]),
        ("fp8", "fp8", []),
        ("modelopt", "modelopt", ["FP8 W8A8 tensor static", "NVFP4 W4A16"]),
    ],
)
def test_public_configs_are_recognised(prefix, method, labels):
    if not CONFIGS.exists():
        pytest.skip("the public configs are not beside the checkout")
    config = json.loads(next(CONFIGS.glob(f"{prefix}-*")).read_text())
    description = next((found for _, found in nested_descriptions(config)), None)
    declared = parse_declared(config if "quant_method" in config else description)
    assert (declared.method, [group.scheme.label for group in declared.groups]) == (method, labels)


def test_deepseek_plans_to_the_published_figures(deepseek, tmp_path, cli):
    flags = ["--input", deepseek, "--output", tmp_path / "out", "--n-candidates", 8, "--backend", "cuda"]
    outcome = cli("quantize", *flags, *MOE, *ATTENTION, "--no-keep-quantized", "--dry-run", "--json")
    modules, output, problems = (outcome.json[key] for key in ("modules", "output", "problems"))
    quantized = [module for module in modules if module["action"] == "quantize"]
    assert outcome.code == 0 and not list(tmp_path.iterdir())
    assert Counter(module["format"] for module in quantized) == {"int4": 33_924, "int8": 241}
    assert sum(module["name"].endswith(".wo_a") for module in quantized) == 44
    assert [module["name"] for module in modules if module["action"] == "decode"] == [
        "mtp.0.e_proj",
        "mtp.0.h_proj",
    ]
    assert (output["shards"], output["tensors"]) == (46, 103_109)
    assert len(json.dumps(output["quantization_config"], indent=2)) < 20_000
    assert any(
        problem["severity"] == "warning" and "larger than its source" in problem["message"]
        for problem in problems
    )


def test_deepseek_in_w8a16_has_the_same_modules(deepseek):
    planned = plan(deepseek, group("moe", "W8A16"), group("attention", "W8A16", strategy="channel"))
    counts = Counter(entry.label for entry in planned.entries if entry.scheme for _ in entry.modules)
    assert counts == {"W8A16 g128": 33_924, "W8A16 channel": 241}
    assert not messages(planned, "error")
    forced = mqtui.resolve(planned.checkpoint, build_preset({"group": [group("*.compressor.w*", "W8A8")]}))
    assert "compressors" in messages(forced, "warning") and forced.verdicts["vllm"].status != "loads"


def test_mtp_tensors_in_their_own_shard_are_kept_and_ignored(qwen, tmp_path):
    planned = plan(qwen, group("mlp", "W4A16"), exclude=["mtp"])
    kept = {name for name in planned.checkpoint.tensors if name.startswith("mtp.")}
    assert {tensor.name for tensor in planned.shards[1].tensors} == kept
    written = tmp_path / "written"
    shards = {
        shard.file: {tensor.name: (tensor.dtype, tensor.shape) for tensor in shard.tensors}
        for shard in planned.shards
    }
    checkpoint = mqtui.open_checkpoint(twins.write_twin(written, planned.config, shards))
    assert mqtui.verify(checkpoint, values=False).ok
    matrices = {
        name for name, module in checkpoint.modules.items() if name.startswith("mtp.") and module.role
    }
    assert len(matrices) == 8 and matrices <= checkpoint.matching.ignored.keys()
    assert tiny.config(written)["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
