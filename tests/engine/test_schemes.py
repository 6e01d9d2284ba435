import json

import pytest
import torch
from support import outsiders, tiny
from support.commands import digests, group, messages, plan, quantize

import mqtui
from mqtui.engine import tasks

UP, GATE = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.gate_proj"
NAMED = [
    "W4A16",
    "W4A16_ASYM",
    "W8A16",
    "W8A8",
    "W4A8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "NVFP4A16",
    "MXFP4",
    "MXFP4A16",
    "MXFP8",
]
SCHEMES = {name: {"scheme": name} for name in NAMED} | {
    "int4 g32": {"format": "int4", "activation_bits": 16, "strategy": "group"},
    "int3 asymmetric": {"scheme": "W3A16", "group_size": 32, "symmetric": False},
    "int5 signed": {"scheme": "W5A16", "signed_scales": True},
    "int6 channel": {"scheme": "W6A16", "strategy": "channel"},
    "int4 channel": {"scheme": "W4A16", "strategy": "channel"},
    "int8 asymmetric channel": {"scheme": "W8A16", "strategy": "channel", "symmetric": False},
    "int8 tensor": {"scheme": "W8A8", "strategy": "tensor", "scale_dtype": "fp32"},
    "fp8 tensor": {"format": "fp8", "activation_bits": 8, "strategy": "tensor"},
    "fp8 weights only": {"format": "fp8", "activation_bits": 16, "strategy": "channel"},
}
each_scheme = pytest.mark.parametrize("settings", SCHEMES.values(), ids=SCHEMES)


def with_up(llama, folder, change, dtype=torch.bfloat16):
    weights = {name: each.to(dtype) for name, each in tiny.tensors(llama).items()}
    change(weights[f"{UP}.weight"])
    return tiny.rewrite(llama, folder, weights, dtype=str(dtype).removeprefix("torch."))


@each_scheme
def test_a_scheme_loads_in_transformers_and_beats_plain_rounding(llama, tmp_path, settings):
    output = quantize(llama, tmp_path / "out", {"select": "linear", **settings}, runtimes=["transformers"])
    source, theirs = tiny.tensors(llama)[f"{UP}.weight"], outsiders.decoded(output, UP)
    loaded = tiny.load(output)
    assert outsiders.same_to_a_rounding(loaded.get_submodule(UP).weight, theirs)
    assert tiny.relative_error(tiny.logits(loaded), tiny.logits(tiny.load(llama))) < 0.3

    error = tiny.relative_error(theirs, source)
    assert error <= tiny.relative_error(
        outsiders.rounded(source, outsiders.scheme_of(output, UP).weights), source
    )
    manifest = json.loads((output / "mqtui-manifest.json").read_text())
    assert next(each for each in manifest["modules"] if each["name"] == UP)[
        "relative_error"
    ] == pytest.approx(error, rel=0.08)

    plain = quantize(output, tmp_path / "plain", group("*", format="bf16"))
    assert outsiders.same_to_a_rounding(tiny.tensors(plain)[f"{UP}.weight"], theirs)
    assert tiny.tensors(plain).keys() == tiny.tensors(llama).keys() and tiny.config(plain) == tiny.config(
        llama
    )


@each_scheme
def test_rounding_depends_on_neither_the_back_end_nor_the_cut(llama, tmp_path, cli, settings, monkeypatch):
    flags = [f"{key}={value}" for key, value in settings.items()]
    for backend, task_bytes in (("cpu", 4096), ("reference", 1 << 30)):
        monkeypatch.setattr(tasks, "TASK_BYTES", task_bytes)
        clause = [
            flags[0].replace(flags[0].partition("=")[0], "mlp", 1),
            *flags[1:],
            "method=rtn",
        ]
        outcome = cli(
            "quantize",
            "--input",
            llama,
            "--output",
            tmp_path / backend,
            "--select",
            *clause,
            "--backend",
            backend,
            "--no-smoke",
        )
        assert outcome.code == 0 and f"{backend} kernels" in outcome.out
    assert (
        digests(tmp_path / "cpu")["model.safetensors"] == digests(tmp_path / "reference")["model.safetensors"]
    )


@each_scheme
def test_zeros_get_finite_positive_scales(llama, tmp_path, settings):
    weights = tiny.tensors(llama)
    weights[f"{UP}.weight"].zero_()
    weights[f"{GATE}.weight"][:130].zero_()
    output = quantize(
        tiny.rewrite(llama, tmp_path / "source", weights), tmp_path / "out", {"select": "mlp", **settings}
    )
    for name, scale in tiny.tensors(output).items():
        if name.endswith("scale") and scale.dtype != torch.uint8:
            size = scale.float().abs() if "signed_scales" in settings else scale.float()
            assert size.isfinite().all() and (size > 0).all(), name
    assert not outsiders.decoded(output, UP).any() and not outsiders.decoded(output, GATE)[:130].any()


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC", "NVFP4A16"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_non_finite_weight_is_refused_by_name(llama, tmp_path, scheme, value):
    source = with_up(llama, tmp_path / "source", lambda weight: weight[200, 5].fill_(value))
    with pytest.raises(mqtui.InputError, match=rf"{UP}\.weight in model.safetensors holds NaN"):
        quantize(source, tmp_path / "out", group("mlp", scheme))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_DYNAMIC"])
def test_tiny_weights_survive_in_any_dtype(llama, tmp_path, scheme, dtype):
    source = with_up(llama, tmp_path / "source", lambda weight: weight.mul_(5e-5), dtype)
    output = quantize(source, tmp_path / "out", group("mlp", scheme))
    assert (
        tiny.relative_error(tiny.load(output).get_submodule(UP).weight, tiny.tensors(source)[f"{UP}.weight"])
        < 0.13
    )


def test_weights_that_no_scale_can_hold_fail_by_name(llama, tmp_path):
    source = with_up(llama, tmp_path / "source", lambda weight: weight.mul_(1e-9))
    with pytest.raises(mqtui.JobError, match=f"{UP} would lose 100%.*fp32"):
        quantize(source, tmp_path / "out", group("mlp", "W4A16", scale_dtype="fp16"))


def test_a_fused_set_shares_its_global_scale_across_shards(tmp_path):
    model = tiny.build("llama")
    model.get_submodule(UP).weight.data *= 2
    model.save_pretrained(tmp_path / "source", max_shard_size="70KB")
    planned = plan(tmp_path / "source", group("mlp", "NVFP4A16"))
    assert len({planned.tensors[f"{name}.weight_packed"].file for name in (UP, GATE)}) == 2
    mqtui.run(planned, tmp_path / "out", smoke=False)
    up, gate = (tiny.tensors(tmp_path / "out")[f"{name}.weight_global_scale"].item() for name in (UP, GATE))
    assert up == gate == pytest.approx(2688 / model.get_submodule(UP).weight.abs().max().item())
    for name in (UP, GATE):
        assert (
            tiny.relative_error(outsiders.decoded(tmp_path / "out", name), model.get_submodule(name).weight)
            < 0.1
        )


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_selecting_a_tied_head_unties_it(tmp_path, family):
    source = tiny.save(family, tmp_path / "source", tie_word_embeddings=True)
    assert "untied, and its own weight adds 16.6 kB" in messages(
        plan(source, group("lm_head", "W8A8")), "warning"
    )
    model, original = (
        tiny.load(quantize(source, tmp_path / "out", group("lm_head", "W8A8"))),
        tiny.load(source),
    )
    assert torch.equal(model.get_input_embeddings().weight, original.get_input_embeddings().weight)
    assert 0 < tiny.relative_error(model.lm_head.weight, original.lm_head.weight) < 0.02


@pytest.mark.parametrize("method", ["rtn", "mse", "gptq"])
def test_a_fused_set_has_one_fp8_scale(tmp_path, method):
    """Servers round the parts of a fused set again if their scales differ."""
    saved = tiny.save("qwen3_moe", tmp_path / "saved", num_hidden_layers=1)
    weights = {name: own * (5 if "k_proj" in name else 1) for name, own in tiny.tensors(saved).items()}
    fp8 = group("linear", format="fp8", activation_bits=16, strategy="tensor", method=method)
    stored = tiny.tensors(quantize(tiny.rewrite(saved, tmp_path / "source", weights), tmp_path / "out", fp8))

    def scales(parent, *leaves):
        return {float(stored[f"model.layers.0.{parent}.{leaf}_proj.weight_scale"]) for leaf in leaves}

    (shared,) = scales("self_attn", "q", "k", "v")
    assert 448 * shared > 0.99 * weights["model.layers.0.self_attn.k_proj.weight"].abs().max()
    assert len(scales("mlp.experts.1", "gate", "up")) == 1 and scales("self_attn", "o") != {shared}
