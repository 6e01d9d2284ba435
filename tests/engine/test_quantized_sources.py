"""Each decoder meets random codes, and must agree with someone else's decoder."""

import pytest
import torch
from compressed_tensors.entrypoints.convert import (
    AutoAWQConverter,
    FP8BlockDequantizer,
    ModelOptNvfp4Converter,
)
from safetensors.torch import save_file
from support import outsiders, tiny, twins
from support.commands import group, messages, plan, quantize
from support.foreign import exponents, fp8, nvfp4, octets, scales, words
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import mqtui
from mqtui.engine.io.tensor_files import DTYPES

DOWN = "model.layers.0.mlp.down_proj"
ROWS, COLUMNS = 128, 256


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def source_with(llama, folder, own, config, module=DOWN):
    weights = tiny.tensors(llama)
    del weights[f"{module}.weight"]
    return tiny.rewrite(
        llama, folder / "source", weights | twins.under(module, own), quantization_config=config
    )


def plain(source, module=DOWN):
    output = quantize(source, source.with_name("plain"), group("*", format="bf16"))
    assert "quantization_config" not in tiny.config(output)
    assert set(outsiders.parameters(tiny.tensors(output), module)) == {"weight"}
    return tiny.tensors(output)[f"{module}.weight"]


def transcoded(source, scheme, **keys):
    planned = plan(source, group(DOWN, scheme, **keys))
    assert planned.entry_of[DOWN].transcoded and not planned.needs_calibration
    assert mqtui.run(planned, source.with_name("out"), smoke=False)["worst_error"]["relative_error"] == 0
    return source.with_name("out")


def test_deepseek_fp8_with_partial_tiles(llama, tmp_path):
    own = {"weight": fp8(200, 300), "weight_scale_inv": scales(2, 3)}
    source = source_with(llama, tmp_path, own, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert torch.equal(plain(source), FP8BlockDequantizer().process(twins.under("m", own))["m.weight"])


@pytest.mark.parametrize(
    ("make", "scheme"),
    [
        (lambda: {"weight": fp8(ROWS, COLUMNS), "weight_scale_inv": scales(1, 2)}, "FP8_BLOCK"),
        (lambda: {"weight": fp8(ROWS, COLUMNS), "scale": exponents(1, 2)}, "FP8_BLOCK"),
        (
            lambda: {"weight": octets(ROWS, COLUMNS // 2).view(torch.int8), "scale": exponents(ROWS, 8)},
            "MXFP4A16",
        ),
    ],
    ids=["V3 FP8", "V4 FP8", "V4 FP4"],
)
def test_deepseek_formats_decode_and_transcode_without_loss(llama, tmp_path, make, scheme):
    own = make()
    source = source_with(llama, tmp_path, own, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    expected = Fp8Dequantize(None)._dequantize_one(*own.values(), torch.bfloat16)
    assert torch.equal(plain(source), expected)
    output = transcoded(source, scheme)
    assert torch.equal(outsiders.decoded(output, DOWN).bfloat16(), expected)
    tiny.load(output)


def modelopt_nvfp4(rows=ROWS, columns=COLUMNS, global_scale=1e-4):
    return nvfp4(rows, columns, global_scale)[0]


def test_modelopt_nvfp4_keeps_its_codes_and_its_measured_scale(llama, tmp_path):
    own = modelopt_nvfp4()
    source = source_with(llama, tmp_path, own, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    theirs = outsiders.parameters(
        ModelOptNvfp4Converter(targets=[DOWN]).process(twins.under(DOWN, own)), DOWN
    )
    output = transcoded(source, "NVFP4")
    ours = outsiders.parameters(tiny.tensors(output), DOWN)
    assert {name: tensor.float().flatten().tolist() for name, tensor in ours.items()} == {
        name: tensor.float().flatten().tolist() for name, tensor in theirs.items()
    }
    assert outsiders.same_to_a_rounding(
        plain(source), outsiders.decompress(theirs, outsiders.scheme_of(output, DOWN))
    )


def test_modelopt_siblings_with_different_global_scales_are_requantized_to_one(llama, tmp_path):
    up, gate = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.gate_proj"
    source = source_with(llama, tmp_path, modelopt_nvfp4(256, 128), {"quant_method": "modelopt"}, up)
    source = source_with(source, tmp_path, modelopt_nvfp4(256, 128, 3e-4), {"quant_method": "modelopt"}, gate)
    output = quantize(source, tmp_path / "out", group([up, gate], "NVFP4"))
    assert 0.001 < tiny.relative_error(outsiders.decoded(output, up), plain(source, up)) < 0.1


def test_modelopt_fp8_described_in_a_file_of_its_own(llama, tmp_path):
    own = {
        "weight": fp8(ROWS, COLUMNS),
        "weight_scale": torch.tensor(0.001),
        "input_scale": torch.tensor(0.25),
    }
    source = source_with(llama, tmp_path, own, None)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert torch.equal(
        plain(source), Fp8Dequantize(None)._dequantize_one(own["weight"], own["weight_scale"], torch.bfloat16)
    )
    output = transcoded(source, "FP8")
    assert tiny.tensors(output)[f"{DOWN}.input_scale"].item() == 0.25
    assert not (output / "hf_quant_config.json").exists()


def test_awq(llama, tmp_path):
    own = {
        "qweight": words(COLUMNS, ROWS // 8),
        "qzeros": words(2, ROWS // 8),
        "scales": scales(2, ROWS).half(),
    }
    source = source_with(
        llama, tmp_path, own, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    )
    theirs = outsiders.parameters(AutoAWQConverter().process(twins.under(DOWN, own)), DOWN)
    output = transcoded(source, "W4A16_ASYM")
    assert all(
        torch.equal(tensor, theirs[name])
        for name, tensor in outsiders.parameters(tiny.tensors(output), DOWN).items()
    )
    assert outsiders.same_to_a_rounding(
        plain(source), outsiders.decompress(theirs, outsiders.scheme_of(output, DOWN))
    )


def test_gpt_oss_banks_decode_stacked_and_transcode_per_expert(tmp_path):
    original = tiny.save("gpt_oss", tmp_path / "original")
    weights, expected = tiny.tensors(original), {}
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, columns, rows = weights.pop(name).shape
        own = (
            octets(experts, rows, columns // 32, 16),
            octets(experts, rows, columns // 32, low=116, high=121),
        )
        weights[f"{name}_blocks"], weights[f"{name}_scales"] = own
        expected[name] = convert_moe_packed_tensors(*own)
    source = tiny.rewrite(
        original, tmp_path / "source", weights, quantization_config={"quant_method": "mxfp4"}
    )
    assert "decoded to BF16" in messages(plan(source, group("attention", "W8A8")), "note")
    loaded = tiny.load(quantize(source, tmp_path / "stacked", group("attention", "W8A8")))
    assert len(expected) == 4 and all(
        torch.equal(loaded.get_parameter(name), tensor) for name, tensor in expected.items()
    )
    split = quantize(source, tmp_path / "split", group("moe", "MXFP4A16"))
    up = outsiders.decoded(split, "model.layers.1.mlp.experts.2.up_proj")
    assert torch.equal(up, expected["model.layers.1.mlp.experts.gate_up_proj"][2, :, 1::2].T)


def test_an_unknown_layout_is_refused(llama, tmp_path):
    own = {"weight": octets(ROWS * COLUMNS // 2, 1), "weight.absmax": scales(512)}
    source = source_with(llama, tmp_path, own, {"quant_method": "bitsandbytes"})
    assert "without their quant_state" in messages(plan(source, group("attention", "W8A8")), "error")


def test_a_small_deepseek_v4_goes_through_the_moe_recipe(tmp_path, cli):
    fill = {"I8": lambda *shape: octets(*shape).view(torch.int8), "F8_E4M3": fp8, "F8_E8M0": exponents}
    shards = twins.deepseek_v4_shards(layers=3, experts=2, shrink=16)
    source = twins.write_twin(tmp_path / "source", twins.deepseek_v4_config(3, 256), shards)
    for file, specs in shards.items():
        values = {name: fill.get(dtype, torch.randn)(*shape) for name, (dtype, shape) in specs.items()}
        save_file(
            {
                name: tensor if specs[name][0] in fill else tensor.to(DTYPES[specs[name][0]])
                for name, tensor in values.items()
            },
            source / file,
        )
    output = tmp_path / "out"
    assert (
        cli("run", "moe-int4-attention-w8a8", "--model", source, "--output", output, "--no-smoke").code == 0
    )
    assert cli("verify", output).code == 0
    stored = tiny.tensors(source)
    for module, limit in (
        ("layers.2.ffn.experts.1.w2", 0.11),
        ("mtp.0.ffn.experts.0.w1", 0.11),
        ("layers.1.attn.wo_a", 0.02),
    ):
        expected = Fp8Dequantize(None)._dequantize_one(stored[f"{module}.weight"], stored[f"{module}.scale"])
        assert tiny.relative_error(outsiders.decoded(output, module), expected) < limit
