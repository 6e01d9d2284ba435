"""imatrix, GPTQ and AWQ, through whole jobs on tiny models."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.commands import INT4, execute, make_plan, quantize
from support.predictions import TOKENS, distance, divergence, ours, stock
from support.tiny import rewrite, save_narrow, tensors

from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.errors import InputError
from mqtui.events import Note
from mqtui_kernels.codec import Codec
from mqtui_kernels.reference import ReferenceBackend

FINE = {"scheme": "W8A16", "group_size": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_narrow("llama", tmp_path_factory.mktemp("llama"), torch.bfloat16)


def damage(source, output, method, scheme=INT4, select="linear", load=stock):
    return distance(
        load(quantize(source, output / method, {"select": select, "method": method, **scheme})), stock(source)
    )


def warnings(events):
    return " ".join(event.message for event in events if isinstance(event, Note))


def test_each_method_beats_the_plain_search_in_stock_transformers(llama, tmp_path):
    plain, imatrix, awq, gptq = (
        damage(llama, tmp_path, method) for method in ("mse", "imatrix", "awq", "gptq")
    )
    assert imatrix < 0.95 * plain
    assert awq < 0.95 * plain  # against imatrix, so small a model wins or loses by chance
    assert gptq < 0.6 * imatrix


@pytest.mark.parametrize(
    "scheme",
    [
        {"scheme": "W4A16_ASYM", "group_size": 32},
        {"scheme": "NVFP4A16"},
        {"scheme": "MXFP4A16"},
        {"format": "int4", "activation_bits": 16, "strategy": "channel"},
        {"format": "fp8", "activation_bits": 16, "strategy": "tensor"},
        {"format": "fp8", "activation_bits": 16, "strategy": "block"},
    ],
    ids=lambda scheme: "-".join(map(str, scheme.values())),
)
def test_gptq_improves_every_kind_of_scale(scheme, tmp_path):
    source = save_narrow("llama", tmp_path / "source", hidden_size=128, intermediate_size=128, head_dim=64)
    plain, gptq = (damage(source, tmp_path, method, scheme, load=ours) for method in ("mse", "gptq"))
    assert gptq < 0.9 * plain


@pytest.mark.parametrize("method", ["imatrix", "gptq", "guided"])
def test_a_scale_per_tensor_clips_the_outliers_of_a_silent_column(method, tmp_path):
    made, up = save_narrow("llama", tmp_path / "made"), "model.layers.0.mlp.up_proj"
    weights = tensors(made)
    weights["model.layers.0.post_attention_layernorm.weight"][5] = 0
    weights[f"{up}.weight"][0, 5] = 4 * weights[f"{up}.weight"].abs().max()
    source = rewrite(made, tmp_path / "source", weights)
    keys = {"select": up, "format": "int8", "activation_bits": 8, "strategy": "tensor"}
    plain, weighted = (
        tensors(quantize(source, tmp_path / own, keys | {"method": own}))[f"{up}.weight_scale"]
        for own in ("mse", method)
    )
    assert weighted < 0.9 * plain


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text", "qwen3_5_text", "deepseek_v4"])
def test_gptq_runs_through_other_families(family, tmp_path):
    source = save_narrow(family, tmp_path / "source")
    plain, gptq = (damage(source, tmp_path, method, load=ours) for method in ("mse", "gptq"))
    assert gptq < 0.95 * plain


def test_gradients_guide_gptq_closer_to_the_original(llama, tmp_path):
    schemes = (
        INT4,
        {"scheme": "W3A16", "group_size": 32, "signed_scales": True},
        {"scheme": "W2A16", "group_size": 32, "symmetric": False},
        {"scheme": "NVFP4A16"},
    )
    ratios = []
    for scheme in schemes:
        (folder := tmp_path / scheme["scheme"]).mkdir()
        gptq, guided = (
            stock(quantize(llama, folder / method, {"select": "linear", "method": method, **scheme}))
            for method in ("gptq", "guided")
        )
        ratios.append(divergence(guided, stock(llama)) / divergence(gptq, stock(llama)))
    # In so small a model a few changed codes move a single ratio by a tenth, so their mean carries the claim.
    assert sum(ratios) / len(ratios) < 0.9 and max(ratios) < 1, ratios


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_text", "gemma2"])
def test_guided_rounding_runs_through_other_families(family, tmp_path):
    source = save_narrow(family, tmp_path / "source")
    plain, guided = (damage(source, tmp_path, method, load=ours) for method in ("mse", "guided"))
    assert guided < 0.9 * plain


def test_a_layer_that_adds_to_the_stream_puts_back_what_earlier_ones_lost(tmp_path):
    """On the calibration text itself, since a random model's errors have little that carries over."""
    source = save_narrow("llama", tmp_path / "source", intermediate_size=512)
    (tmp_path / "text.json").write_text(json.dumps([{"input_ids": row} for row in TOKENS.tolist()]))
    coarse = {"select": "attention", "method": "gptq", "scheme": "W2A16", "group_size": 32}
    fine = {"select": "*.down_proj", "method": "gptq", **FINE}
    text = {"data": str(tmp_path / "text.json"), "samples": 4, "sequence_length": 48}
    with_streams = stock(quantize(source, tmp_path / "with", coarse, fine, calibration=text))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mqtui.engine.model.trace._residual", lambda *_: None)
        without = stock(quantize(source, tmp_path / "without", coarse, fine, calibration=text))
    assert distance(with_streams, stock(source)) < 0.8 * distance(without, stock(source))


def test_gptq_quantizes_a_tied_head_and_leaves_the_embedding(llama, tmp_path):
    plain, gptq = (damage(llama, tmp_path, method, select="lm_head") for method in ("rtn", "gptq"))
    assert gptq < 0.95 * plain
    name = "model.embed_tokens.weight"
    assert torch.equal(tensors(tmp_path / "gptq")[name], tensors(llama)[name])


def test_awq_is_imatrix_after_its_transform_and_combines_with_gptq(llama, tmp_path):
    def written(name, **settings):
        return quantize(llama, tmp_path / name, {"select": "linear", **INT4, **settings})

    short, spelled = written("short", method="awq"), written("spelled", method="imatrix", transform="awq")
    assert (short / "model.safetensors").read_bytes() == (spelled / "model.safetensors").read_bytes()
    both, norm = written("both", method="gptq", transform="awq"), "model.layers.0.input_layernorm.weight"
    assert torch.equal(tensors(both)[norm], tensors(short)[norm])
    assert not torch.equal(tensors(both)[norm], tensors(llama)[norm])
    assert distance(stock(both), stock(llama)) < 0.7 * distance(stock(short), stock(llama))


def test_awq_tries_a_per_tensor_scheme_with_one_scale(llama, tmp_path, monkeypatch):
    distinct = set()

    def encode(self, *arguments, real=ReferenceBackend.encode, **options):
        encoded = real(self, *arguments, **options)
        distinct.add(len(encoded.quantized.scale.unique()))
        return encoded

    monkeypatch.setattr(ReferenceBackend, "encode", encode)
    scheme = {"format": "int8", "activation_bits": 8, "strategy": "tensor"}
    quantize(llama, tmp_path / "out", {"select": "mlp", "method": "awq", **scheme})
    assert distinct == {1}


def test_importance_steers_a_per_tensor_scale():
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    weight[:, 0] *= 10
    importance = torch.ones(64).index_fill_(0, torch.tensor(0), 1e-6)
    quantizer = Quantizer(ReferenceBackend(), Codec("int8", "fp32", 64, packed=False), 8, per_tensor=True)
    plain, weighted = (
        (quantizer.round_trip(weight, given) - weight).square().sum(0) @ importance
        for given in (None, importance)
    )
    assert weighted < 0.3 * plain


def test_methods_mix_and_leave_the_other_groups_bytes(llama, tmp_path):
    rest = {"select": "mlp", "layers": "1", "scheme": "NVFP4A16"}
    mixed = quantize(
        llama,
        tmp_path / "mixed",
        {"select": "attention", "layers": "0", "method": "awq", **INT4},
        {"select": "mlp", "layers": "0", "method": "gptq", **INT4},
        {"select": "attention", "layers": "1", "method": "imatrix", **INT4},
        rest,
    )
    written, alone = tensors(mixed), tensors(quantize(llama, tmp_path / "alone", rest))
    for name in (name for name in alone if name.startswith("model.layers.1.mlp")):
        assert torch.equal(written[name].view(torch.uint8), alone[name].view(torch.uint8))
    assert distance(stock(mixed), stock(llama)) < 0.3


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "qwen3_5_text", "qwen3_moe", "gpt_oss"])
def test_awq_keeps_the_function_of_modules_outside_its_group(family, tmp_path):
    source = save_narrow(family, tmp_path / "source")
    awq = {"select": r"re:.*\.(q|o|down|in)_proj(_qkv)?$", "method": "awq", **FINE}
    plan = make_plan(source, awq, exclude=["embedding", "lm_head"])
    events = execute(plan, tmp_path / "output")
    before, after = tensors(source), tensors(tmp_path / "output")
    changed = {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}
    assert changed and changed <= set(plan.transformed_tensors)
    assert "AWQ left" not in warnings(events)
    assert distance(ours(tmp_path / "output"), stock(source)) < 0.02


def test_awq_rescales_the_router_with_the_experts(tmp_path):
    source = save_narrow("mixtral", tmp_path / "source")
    output = quantize(source, tmp_path / "output", {"select": "moe", "method": "awq", **FINE})
    router = "model.layers.0.block_sparse_moe.gate.weight"
    assert not torch.equal(tensors(source)[router], tensors(output)[router])
    assert distance(ours(output), stock(source)) < 0.02


def test_awq_skips_a_pair_that_holds_a_quantized_module(llama, tmp_path):
    first = quantize(llama, tmp_path / "first", {"select": "*.up_proj", **FINE})
    plan = make_plan(first, {"select": "*.down_proj", "method": "awq", **FINE})
    assert any("up_proj, which is already quantized" in problem.message for problem in plan.problems)
    execute(plan, tmp_path / "second")
    name = "model.layers.0.mlp.up_proj.weight_packed"
    assert torch.equal(tensors(first)[name], tensors(tmp_path / "second")[name])


def test_awq_finds_out_when_a_fold_would_change_the_model(tmp_path):
    """OLMo clips its values before `o_proj`, which no tensor's name reveals."""
    source = save_narrow("olmo", tmp_path / "source", clip_qkv=0.2, head_dim=16)
    events = execute(make_plan(source, {"select": "*.o_proj", "method": "awq", **FINE}), tmp_path / "output")
    assert "AWQ left model.layers.{0-1}.self_attn.v_proj" in warnings(events)
    assert distance(stock(tmp_path / "output"), stock(source)) < 0.02


@pytest.mark.parametrize("method", ["imatrix", "gptq", "awq"])
def test_experts_that_saw_no_token_are_reported_and_still_quantized(method, tmp_path):
    source = save_narrow("granitemoe", tmp_path / "source")
    group = {"select": "moe", "method": method, "scheme": "W8A8", "dynamic": False}
    plan = make_plan(source, group, calibration={"samples": 1, "sequence_length": 1})
    assert "No calibration token reached" in warnings(execute(plan, tmp_path / "output"))
    written = tensors(tmp_path / "output")
    scales = [
        written[f"model.layers.0.block_sparse_moe.experts.{expert}.down_proj.input_scale"]
        for expert in range(4)
    ]
    assert len(set(map(float, scales))) == 1
    assert all(tensor.any() for name, tensor in written.items() if ".experts." in name)


def test_a_nan_weight_is_refused_by_name(tmp_path):
    weights = tensors(save_narrow("llama", tmp_path / "source"))
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(weights, tmp_path / "source/model.safetensors")
    (tmp_path / "text.txt").write_text("Some text. " * 60)
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight .* NaN"):
        group = {"select": "linear", "method": "gptq", **INT4}
        quantize(
            tmp_path / "source", tmp_path / "output", group, calibration={"data": str(tmp_path / "text.txt")}
        )
