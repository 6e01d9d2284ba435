"""Each part of a model changes in turn. No cache, and no record of the original, may miss that."""

import json
import shutil

import pytest
from support import tiny
from support.adapters import save_adapter
from support.commands import digests, group, plan, quantize

import mqtui
from mqtui.engine.calibration.data import load_samples
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.io.reader import Reader
from mqtui.fit.options import FitOptions
from mqtui.jobs.compare import CompareRequest
from mqtui.jobs.measure import MeasureRequest
from mqtui.jobs.recipe import Recipe
from mqtui.preset.files import build_preset
from mqtui_kernels.backends import load_backend

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}|{% endfor %}"
CALIBRATION = {"samples": 6, "sequence_length": 40}
INT8 = group("linear", "W8A8")


def weights(source, adapter):
    tiny.rewrite(source, source, {name: tensor.flip(0) for name, tensor in tiny.tensors(source).items()})


def adapter_weights(source, adapter):
    save_adapter(source, adapter, seed=2, lora_alpha=200)


def config(source, adapter):
    tiny.rewrite(source, source, rms_norm_eps=0.5)


def tokenizer(source, adapter):
    settings = json.loads((source / "tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    (source / "tokenizer.json").write_text(json.dumps(settings))


def template(source, adapter):
    (source / "chat_template.jinja").write_text(TEMPLATE)


def adapter_template(source, adapter):
    for path in source.glob("tokenizer*"):
        shutil.copy(path, adapter)
    (adapter / "chat_template.jinja").write_text(TEMPLATE)


def generation_config(source, adapter):
    (source / "generation_config.json").write_text('{"repetition_penalty": 50.0, "no_repeat_ngram_size": 1}')


CHANGES = weights, adapter_weights, config, tokenizer, template, adapter_template, generation_config


def sampled(model, **calibration):
    checkpoint, settings = (
        mqtui.open_checkpoint(model),
        build_preset({"calibration": CALIBRATION | calibration}),
    )
    return load_samples(
        Reader(checkpoint, load_backend("reference")),
        settings.calibration,
        RunContext(choose_hardware("cpu")),
    ).tokens.tolist()


def measured(model, schemes=("W8A16:32",), method=None, **calibration):
    recipe = Recipe.pinning(
        mqtui.open_checkpoint(model), build_preset({"calibration": CALIBRATION | calibration})
    )
    request = MeasureRequest(
        recipe=recipe, options=FitOptions(schemes=schemes, method=method, effort="quick")
    )
    return (request.cached() or request.run()).costs


def compared(model):
    candidate = quantize(model.with_name("source"), model.with_name("candidate"), INT8)
    found = CompareRequest(candidates=[str(candidate)], against=str(model), tokens=64, max_new_tokens=6).run()
    shutil.rmtree(candidate)
    return found.original.answers, found.original.perplexity, found.candidates[0].kl


@pytest.fixture
def model(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    return source, save_adapter(source, tmp_path / "lora")


def forget(user_folders):
    for cache in ("calibration", "fit", "compare", "digests"):
        shutil.rmtree(user_folders / "cache/mqtui" / cache, ignore_errors=True)


@pytest.mark.parametrize("result_of", [sampled, measured, compared])
def test_a_cache_gives_what_an_empty_one_does_after_each_change(result_of, model, user_folders):
    results = [result_of(model[1])]
    for change in CHANGES:
        change(*model)
        results.append(result_of(model[1]))
        forget(user_folders)
        assert result_of(model[1]) == results[-1], change.__name__
    assert len(set(map(repr, results))) >= 6


@pytest.mark.parametrize(
    ("result_of", "first", "second"),
    [
        (sampled, {}, {"seed": 1}),
        (sampled, {}, {"samples": 5}),
        (measured, {}, {"seed": 1}),
        (measured, {}, {"method": "rtn"}),
        (measured, {"method": "gptq", "schemes": ("W4A16:32", "W8A16:32")}, {"method": "gptq"}),
    ],
)
def test_nor_does_an_earlier_question_change_the_answer(result_of, first, second, llama, user_folders):
    earlier, later = result_of(llama, **first), result_of(llama, **second)
    forget(user_folders)
    assert earlier != later == result_of(llama, **second)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_original_is_named_and_not_compared(change, model, cli, tmp_path):
    output = quantize(model[1], tmp_path / "out", INT8)
    before = digests(output)
    change(*model)
    refused = cli("compare", output, "--json")
    assert (refused.code, refused.json["problems"][0]["code"]) == (2, "original-changed")
    with pytest.raises(mqtui.InputError, match="another checkpoint"):
        mqtui.run(plan(model[1], INT8, runtimes=[]), output, smoke=False)
    assert digests(output) == before


def test_a_smoke_test_says_so_and_a_fresh_rival_does_not_hide_it(model, cli, tmp_path):
    old = quantize(model[0], tmp_path / "old", INT8)
    weights(*model)
    smoke = cli("smoke", old, "--max-new-tokens", 1, "--json").json
    assert smoke["kl"] is None and "model.safetensors" in smoke["problems"][0]["message"]
    new = quantize(model[0], tmp_path / "new", INT8)
    assert cli("compare", new, old, "--json").json["problems"][0]["code"] == "original-changed"


def test_another_user_is_asked_for_the_model_and_finds_the_original_beside_it(
    model, cli, user_folders, tmp_path
):
    output = quantize(model[0], tmp_path / "out", INT8)
    shutil.rmtree(user_folders / "data")
    assert "--model" in cli("plan", output / "mqtui.toml").err
    assert cli("smoke", output, "--max-new-tokens", 1, "--json").json["kl"] > 0


def test_a_large_files_digest_is_recalled_only_while_it_is_untouched(model, monkeypatch, tmp_path):
    monkeypatch.setattr("mqtui.checkpoint.digests._LEAST_CACHED_BYTES", 1)
    output = quantize(model[0], tmp_path / "out", INT8)
    with monkeypatch.context() as patch:
        patch.setattr("mqtui.checkpoint.digests.xxh3_128", None)
        assert mqtui.run(plan(model[0], INT8, runtimes=[]), output, smoke=False)["status"] == "already done"
    weights(*model)
    with pytest.raises(mqtui.InputError, match="another checkpoint"):
        quantize(model[0], output, INT8)


def test_the_library_describes_what_a_folder_holds_now(llama, cli, tmp_path):
    best = quantize(llama, tmp_path / "best", group("linear", "W4A16"), smoke=True)
    other = quantize(llama, tmp_path / "other", group("linear", "W4A16", method="rtn"))
    shutil.rmtree(best)
    other.rename(best)
    (listed,) = (own for own in cli("list", "--json").json["results"] if own["exists"])
    assert (listed["path"], listed["kl"]) == (str(best), None)
