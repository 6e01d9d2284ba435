import shutil
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import tiny
from support.commands import group, plan, quantize
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import mqtui
from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.engine.calibration.data import load_samples
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui.engine.sensitivity.measure import measure, rerank
from mqtui.errors import MqtuiError
from mqtui.events import discard
from mqtui.fit import effort
from mqtui.fit.fitter import Fitter
from mqtui.fit.measurement import fittable_module_sets, load_measurement, measurement_path
from mqtui.fit.options import FitOptions
from mqtui.fit.prediction import predict, typical_error
from mqtui.preset.files import build_preset
from mqtui_kernels.backends import load_backend


def quick(*schemes, **keys):
    return FitOptions(schemes=schemes, effort="quick", **keys)


INT4 = quick("W4A16:32")


def base(**settings):
    return build_preset({"calibration": {"samples": 2, "sequence_length": 16} | settings})


def context(emit=discard):
    return RunContext(choose_hardware("cpu"), emit)


def run(folder, options=INT4, preset=None, emit=discard):
    return measure(open_checkpoint(folder), preset or base(), options, context(emit), "cpu")


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """Weights large enough that predictions depend on them, in fp32 so that only quantizing adds noise."""
    folder = tmp_path_factory.mktemp("sharp") / "model"
    return tiny.save("llama", folder, torch.float32, initializer_range=0.06)


@torch.no_grad()
def shown_kl(source, output, preset, rows=slice(None)):
    checkpoint = open_checkpoint(source)
    reader = Reader(checkpoint, load_backend("reference"))
    tokens = load_samples(reader, preset.calibration, context()).tokens[rows]
    is_packed = "model.embed_tokens.weight_packed" in tiny.tensors(output)  # then it loads no other way
    decoding = CompressedTensorsConfig(dequantize=is_packed)
    models = tiny.load(source), AutoModelForCausalLM.from_pretrained(output, quantization_config=decoding)
    p, q = (model(tokens).logits.log_softmax(-1) for model in models)
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("select", "scheme"),
    [("*.down_proj", "W4A16"), ("attention", "W4A16_ASYM"), ("lm_head", "W8A16"), ("mlp", "FP8_DYNAMIC")],
)
def test_predicted_kl_is_what_transformers_then_shows(sharp, tmp_path, select, scheme):
    preset, chosen = base(samples=32, sequence_length=64), group(select, scheme, signed_scales=None)
    measurement = run(sharp, quick(scheme, method="mse"), preset)
    actual = shown_kl(sharp, quantize(sharp, tmp_path / "q", chosen), preset)
    assert predict(plan(sharp, chosen), measurement) == (pytest.approx(actual, rel=0.2), False)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_embeddings_cost_is_what_transformers_then_shows(tmp_path, family):
    source = tiny.save(family, tmp_path / "model", torch.float32, initializer_range=0.06)
    preset, chosen = base(samples=32, sequence_length=64), group("embedding", "W4A16", signed_scales=True)
    measurement = run(source, FitOptions(schemes=("W4A16",), method="mse", effort="normal"), preset)
    actual = shown_kl(source, quantize(source, tmp_path / "q", chosen), preset)
    assert predict(plan(source, chosen), measurement).cost == pytest.approx(actual, rel=0.25)


def test_a_sample_of_rows_costs_what_all_of_them_do(sharp, monkeypatch):
    options = FitOptions(schemes=("W3A16:32", "W4A16:128"), method="mse")
    whole = run(sharp, options).costs
    monkeypatch.setattr(effort, "_TRIED_ROWS", 48)
    sampled = run(sharp, options).costs
    assert sampled != whole and "model.embed_tokens" in whole
    for name, own in whole.items():
        assert sampled[name] == pytest.approx(own, rel=0.2)


def test_auto_prices_8_bits_as_it_rounds_them_without_calibration(sharp):
    options = FitOptions(schemes=("W4A16:32", "W8A16:32"))
    plain, auto = (
        run(sharp, options.model_copy(update={"measured_method": method})).costs["lm_head"]
        for method in ("mse", "imatrix")
    )
    assert auto["W8A16 g32"] == plain["W8A16 g32"] and auto["W4A16 g32"] < plain["W4A16 g32"]


def test_an_fp8_cache_costs_what_a_checkpoint_with_one_then_shows(sharp, tmp_path):
    preset = base(samples=8, sequence_length=32)
    halved = plan(sharp, kv_cache="fp8", calibration={"samples": 8, "sequence_length": 32})
    measurement = rerank([halved], preset, INT4, context(), "cpu")
    mqtui.run(halved, tmp_path / "q", smoke=False)
    readers = [Reader(open_checkpoint(own), load_backend("reference")) for own in (sharp, tmp_path / "q")]
    tokens = load_samples(readers[0], preset.calibration, context()).tokens[4:]
    with torch.no_grad():
        p, q = (Runner(reader).load_all()(tokens).logits.log_softmax(-1) for reader in readers)
    actual = (p.exp() * (p - q)).sum(-1).mean().item()
    assert actual > 1e-5 and predict(halved, measurement) == (pytest.approx(actual, rel=0.25), False)


def test_a_sweeps_gain_is_part_of_the_costs(sharp):
    preset = base(samples=64, sequence_length=64)
    plain, swept = (run(sharp, quick("W4A16:32", method=method), preset) for method in ("imatrix", "guided"))
    key = "model.layers.1.self_attn.o_proj"  # attention's output is far from white
    assert 0.1 < swept.costs[key]["W4A16 g32"] / plain.costs[key]["W4A16 g32"] < 0.8


def test_a_finalists_kl_is_what_transformers_then_shows(sharp, tmp_path):
    preset = base(samples=8, sequence_length=32)
    recipes = [
        [group("mlp", "W4A16")],
        [group("attention", "FP8_DYNAMIC"), group("lm_head", "W4A16")],
        [group("embedding", "W3A16")],
    ]
    plans = [plan(sharp, *groups) for groups in recipes]
    measurement = rerank(plans, preset, INT4, context(), "cpu")
    for index, groups in enumerate(recipes):
        actual = shown_kl(sharp, quantize(sharp, tmp_path / str(index), *groups), preset, slice(4, None))
        assert measurement.kl_of(plans[index]) == pytest.approx(actual, rel=0.05)
    assert load_measurement(open_checkpoint(sharp), preset, INT4) == measurement


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "llama4_text", "qwen3_next", "llava"])
def test_every_linear_layer_of_the_text_path_gets_a_cost(tmp_path, family):
    measurement = run(tiny.save(family, tmp_path / family), quick("W4A16:32", "W8A16:32"))
    assert len(measurement.costs) == len(fittable_module_sets(open_checkpoint(tmp_path / family)))
    assert all(0 < 20 * costs["W8A16 g32"] < costs["W4A16 g32"] for costs in measurement.costs.values())


def test_a_module_whose_output_is_discarded_costs_nothing(llama, tmp_path):
    weights = tiny.tensors(llama)
    weights["model.layers.1.mlp.down_proj.weight"].zero_()
    costs = run(tiny.rewrite(llama, tmp_path / "model", weights)).costs
    free = {name for name, own in costs.items() if own["W4A16 g32"] == 0}
    assert free == {f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")}


def test_rounded_activations_add_to_a_schemes_cost(llama):
    costs = run(llama, quick("NVFP4", "NVFP4A16", "FP8", "FP8_DYNAMIC")).costs["lm_head"]
    assert costs["NVFP4 W4A4"] > 1.5 * costs["NVFP4 W4A16"]
    assert costs["FP8 W8A8 tensor static"] == pytest.approx(costs["FP8 W8A8 channel"], rel=0.5)


def test_typical_errors_are_those_of_the_kernels_on_normal_weights(llama):
    schemes = ("W4A16:32", "W4A16:128", "W4A16_ASYM:32", "W8A16:32", "FP8_DYNAMIC", "MXFP8", "NVFP4", "MXFP4")
    schemes += tuple(f"W{bits}A16:32" for bits in (2, 3, 5, 6, 7))
    options, costs = quick(*schemes, weights_only=True), Counter()
    for own in run(llama, options).costs.values():  # the shares of the weights add up to one
        costs.update(own)
    assert {each.label: typical_error(each, 128) for each in options.choices()} == pytest.approx(
        costs, rel=0.15
    )


def test_a_model_too_large_for_memory_still_writes_its_text_and_is_measured(llama, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000, available=100_000))
    assert run(llama).predicts_kl


def test_the_weights_alone_give_the_weaker_estimate(llama):
    options = INT4.model_copy(update={"weights_only": True})
    measurement = run(llama, options)
    assert "weaker estimate" in measurement.caveat
    assert not Fitter(open_checkpoint(llama), measurement, base(), options).smallest.needs_calibration


def test_given_a_text_it_is_measured_block_by_block_all_the_same(llama, monkeypatch, tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    preset = base(data=str(tmp_path / "text.txt"))
    roomy = run(llama, INT4, preset)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000, available=100_000))
    assert run(llama, INT4, preset) == roomy and roomy.predicts_kl


def test_the_cache_serves_only_what_was_measured(llama, tmp_path):
    folder, text = shutil.copytree(llama, tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 9)
    preset, int8 = base(data=str(text)), quick("W8A16")

    def cached(preset=preset, options=INT4):
        return load_measurement(open_checkpoint(folder), preset, options)

    assert cached() is None
    measurement = run(folder, preset=preset)
    pinned = preset.model_copy(update={"runtimes": ("sglang",), "exclude": ("mlp",)})
    assert cached() == cached(pinned) == measurement
    assert cached(base(data=str(text), seed=1)) is None
    assert cached(options=quick("W4A16:32", method="rtn")) is None
    assert cached(options=int8) is None
    run(folder, int8, preset)
    assert cached() == measurement != cached(options=int8) is not None

    content = text.read_text()
    text.write_text(content.upper())
    assert cached() is None
    text.write_text(content)
    assert cached() is not None
    tiny.rewrite(llama, folder)
    assert cached() is None


@pytest.mark.parametrize(
    "content", ["", "{}", '{"schemes": ["W4A16:32"], "method": "mse", "text_shape": null, "costs": {}}']
)
def test_a_damaged_cache_file_is_a_miss(llama, content):
    run(llama)
    measurement_path(open_checkpoint(llama), base(), INT4, "auto").write_text(content)
    assert load_measurement(open_checkpoint(llama), base(), INT4) is None


def test_a_cache_that_cannot_be_written_costs_only_a_warning(llama, user_folders):
    (user_folders / "cache").write_text("a file where the folder should be")
    events = []
    assert run(llama, emit=events.append).costs
    assert "cannot be kept" in events[-1].message


@pytest.mark.parametrize("weights_only", [False, True])
def test_weights_that_are_not_finite_are_named(llama, tmp_path, weights_only):
    weights = tiny.tensors(llama)
    weights["model.layers.0.mlp.up_proj.weight"][:, 5] = torch.nan
    with pytest.raises(MqtuiError, match=r"model\.layers\.0\.mlp\..*(NaN|not finite)"):
        run(tiny.rewrite(llama, tmp_path / "model", weights), quick(weights_only=weights_only))
