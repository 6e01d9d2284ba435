"""Base plus adapter against PEFT's own merge."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.adapters import load_adapted, load_base, save_adapter, save_merged
from support.commands import group, plan, quantize

import mqtui
from mqtui.checkpoint.sources import LocalSource
from mqtui.engine.stream import Streamer
from mqtui.engine.transforms import adapter as merging
from mqtui.verification.original import recorded_original

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MLP = group(["mlp"], "W4A16")  # attention, norms and embeddings take the path of copied tensors
ENDS = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(merging, "STEP_WEIGHTS", 4096)


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    return save_adapter(llama, tmp_path_factory.mktemp("adapters") / "lora")


def edited(lora, folder, weights=None, **settings):
    shutil.copytree(lora, folder)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if weights:
        tensors = load_file(lora / "adapter_model.safetensors")
        save_file(weights(tensors), folder / "adapter_model.safetensors")
    return folder


def assert_same_but_for_rounding(found_folder, expected_folder):
    """A matrix product may sum in another order, which now and then moves a merged weight by one step."""
    found, expected = tiny.tensors(found_folder), tiny.tensors(expected_folder)
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in found.items()} == {
        name: (tensor.dtype, tensor.shape) for name, tensor in expected.items()
    }
    for name, tensor in found.items():
        assert (tensor != expected[name]).float().mean() <= 0.002, name
    for key in ("vocab_size", "tie_word_embeddings", "quantization_config"):
        assert tiny.config(found_folder).get(key) == tiny.config(expected_folder).get(key)


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {"dtype": torch.float16, "shard_size": "200KB"}, {"use_rslora": True}),
        ("llama", {}, {"use_dora": True}),
        ("llama", {}, {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 8}, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {}, {"modules_to_save": [*ENDS, "input_layernorm"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {}, {"target_modules": [*ENDS, "up_proj"]}),
        ("llama", {}, {"target_modules": [*ENDS, "up_proj"], "use_dora": True}),
        ("llama", {}, {"modules_to_save": ENDS, "vocabulary": 136}),
        ("llama", TIED, {"vocabulary": 136}),
        ("qwen2", {}, {"bias": "all"}),
        ("qwen2", {}, {"target_modules": ["q_proj"], "lora_bias": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_fc"], "use_dora": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
        ("llava", {}, {"target_modules": ["q_proj", "up_proj"]}),
    ],
    ids=str,
)
def test_quantizing_with_an_adapter_equals_quantizing_pefts_merge(family, overrides, settings, tmp_path):
    base = tiny.save(family, tmp_path / "base", **overrides)
    adapter = save_adapter(base, tmp_path / "lora", **settings)
    merged = save_merged(base, adapter, tmp_path / "merged", settings.get("vocabulary"))
    chosen = group(["embedding"], "W8A16") if family == "gpt2" else MLP
    found = quantize(adapter, tmp_path / "found", chosen)
    assert_same_but_for_rounding(found, quantize(merged, tmp_path / "expected", chosen))
    with pytest.raises(AssertionError):
        assert_same_but_for_rounding(found, quantize(base, tmp_path / "bare", chosen))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ENDS},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_lora_on_a_tied_weight_gives_the_model_that_was_trained(settings, tmp_path):
    base = tiny.save("llama", tmp_path / "base", torch.float32, **TIED)
    adapter = save_adapter(base, tmp_path / "lora", **settings)
    output = quantize(adapter, tmp_path / "out", group(["model.layers.0.mlp.up_proj"], format="bf16"))
    assert tiny.config(output)["tie_word_embeddings"] == settings.get("ensure_weight_tying", False)
    trained = tiny.logits(load_adapted(base, adapter))
    assert tiny.relative_error(tiny.logits(tiny.load(output)), trained) < 0.005
    if settings.keys() == {"target_modules"}:
        assert "tie_word_embeddings=False" in mqtui.open_checkpoint(adapter).file_problems[0].cause
        untied = load_base(base)
        untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
        merged = peft.PeftModel.from_pretrained(untied, adapter).merge_and_unload()
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            torch.testing.assert_close(tiny.tensors(output)[name], merged.state_dict()[name])


def test_calibration_sees_the_merged_model(llama, lora, tmp_path):
    calibrated = group(["linear"], "W4A16", method="gptq", transform="awq")
    calibration = {"data": "self", "samples": 2, "sequence_length": 16}
    merged = save_merged(llama, lora, tmp_path / "merged")
    found = quantize(lora, tmp_path / "found", calibrated, calibration=calibration)
    assert_same_but_for_rounding(
        found, quantize(merged, tmp_path / "peft", calibrated, calibration=calibration)
    )


def test_an_adapter_finds_a_base_named_relative_to_where_it_was_trained(llama, lora, tmp_path):
    shutil.copytree(llama, tmp_path / "a + b")
    adapter = edited(lora, tmp_path / "runs" / "lora", base_model_name_or_path="./a + b")
    checkpoint = mqtui.open_checkpoint(adapter / "adapter_model.safetensors")
    assert (checkpoint.source.name, checkpoint.short_name) == (str(tmp_path / "a + b"), "lora")
    assert mqtui.open_checkpoint(checkpoint.name).preset_keys == checkpoint.preset_keys


def test_a_lost_base_can_be_named(llama, lora, tmp_path):
    adapter = edited(lora, tmp_path / "lora", base_model_name_or_path="/gone/other")
    with pytest.raises(mqtui.InputError, match="trained on /gone/other, which is not found"):
        mqtui.open_checkpoint(adapter)
    checkpoint = mqtui.open_checkpoint(llama, adapter=adapter)
    assert [problem.code for problem in checkpoint.file_problems] == ["adapter-other-base"]
    with pytest.raises(mqtui.InputError, match="second one"):
        checkpoint.adapted(lora)


def test_a_base_is_found_despite_unsloths_revision_or_another_machines_cache(
    llama, lora, tmp_path, monkeypatch
):
    asked, commit = [], "a" * 40

    def open_hub(repo, revision, file):
        asked.append((repo, revision))
        return LocalSource(llama)

    monkeypatch.setattr("mqtui.checkpoint.hub.open_hub", open_hub)
    cached = f"/gone/hub/models--org--my-model/snapshots/{commit}"
    mqtui.open_checkpoint(
        edited(lora, tmp_path / "a", base_model_name_or_path="org/tiny", revision="unsloth")
    )
    mqtui.open_checkpoint(edited(lora, tmp_path / "b", base_model_name_or_path=cached))
    assert asked == [("org/tiny", None), ("org/my-model", commit)]


def test_an_unfinished_trainings_folder_names_its_last_checkpoint(lora, tmp_path):
    for step in (500, 1000):
        edited(lora, tmp_path / f"checkpoint-{step}")
    with pytest.raises(mqtui.InputError, match=r"the last: .*checkpoint-1000"):
        mqtui.open_checkpoint(tmp_path)


def renamed(tensors):
    return {name.replace("layers.1", "layers.7"): tensor for name, tensor in tensors.items()}


def narrowed(tensors):
    return {name: tensor[:, :64].contiguous() for name, tensor in tensors.items()}


def halved(tensors):
    return {name: tensor for name, tensor in tensors.items() if "lora_B" not in name}


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"peft_type": "IA3"}, "adapter-unsupported", "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "adapter-unsupported", "pissa_niter_4"),
        ({"init_lora_weights": "lora_ga"}, "adapter-unsupported", "changed the base's weights"),
        ({"kasa_config": {"beta": 0.1}}, "adapter-unsupported", "kasa_config"),
        ({"alora_invocation_tokens": [3]}, "adapter-unsupported", "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "adapter-unsupported", "layer_replication"),
        ({"use_next_years_variant": True}, "adapter-unsupported", "use_next_years_variant"),
        ({"r": "many"}, "json-unusable", "r = 'many'"),
        ({"alpha_pattern": {"(": 2}}, "json-unusable", "the pattern '('"),
        ({"r": 8}, "adapter-does-not-fit", "the rank 8"),
        ({"use_dora": True}, "adapter-does-not-fit", "magnitude"),
        ({"weights": renamed}, "adapter-does-not-fit", "no model.layers.7"),
        ({"weights": narrowed}, "adapter-does-not-fit", "[4, 64]"),
        ({"weights": halved}, "adapter-does-not-fit", "lora_B"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(changes, code, named, lora, tmp_path):
    with pytest.raises(mqtui.InputError) as caught:
        mqtui.open_checkpoint(edited(lora, tmp_path / "lora", **changes))
    assert caught.value.code == code
    assert named in str(caught.value)


def test_diverged_values_are_refused(lora, tmp_path):
    diverged = edited(
        lora,
        tmp_path / "nan",
        lambda tensors: {
            name: value * (torch.nan if "q_proj" in name else 1) for name, value in tensors.items()
        },
    )
    with pytest.raises(mqtui.InputError, match=r"q_proj\.weight holds infinity or NaN"):
        quantize(diverged, tmp_path / "out", MLP)
    assert not (tmp_path / "out").exists()


def test_the_adapters_tokenizer_replaces_the_bases(llama, lora, tmp_path):
    base = shutil.copytree(llama, tmp_path / "llama")
    (base / "chat_template.jinja").write_text("the base's")
    adapter = edited(lora, tmp_path / "lora")
    tiny.save_tokenizer(adapter)
    settings = json.loads((adapter / "tokenizer_config.json").read_text()) | {"chat_template": "tuned"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    output = quantize(f"{base} + {adapter}", tmp_path / "out", MLP)
    assert json.loads((output / "tokenizer_config.json").read_text())["chat_template"] == "tuned"
    assert not {"chat_template.jinja", "adapter_config.json"} & {path.name for path in output.iterdir()}


def test_retraining_in_place_is_noticed(llama, tmp_path, monkeypatch):
    adapter, output = save_adapter(llama, tmp_path / "lora"), tmp_path / "out"
    stream = Streamer.run

    def stream_and_stop(*arguments):
        stream(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Streamer, "run", stream_and_stop)
        quantize(adapter, output, MLP)
    save_adapter(llama, adapter, seed=2)
    quantize(adapter, output, MLP)
    assert_same_but_for_rounding(
        output, quantize(save_merged(llama, adapter, tmp_path / "m"), tmp_path / "q", MLP)
    )
    assert mqtui.run(plan(adapter, MLP, runtimes=[]), output, smoke=False)["status"] == "already done"
    assert recorded_original(mqtui.open_checkpoint(output)).name == f"{llama} + {adapter}"
    assert str(tmp_path) not in "".join(path.read_text() for path in output.glob("mqtui*"))

    save_adapter(llama, adapter, seed=3)
    assert recorded_original(mqtui.open_checkpoint(output)).code == "original-changed"
    with pytest.raises(mqtui.InputError):
        quantize(adapter, output, MLP)
