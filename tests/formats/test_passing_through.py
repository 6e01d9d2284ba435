"""In a version 2 preset, what is already quantized and not selected stays as it is."""

from functools import partial

import pytest
import torch
from support import foreign, outsiders, tiny, twins
from support.commands import group, messages, plan, quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import mqtui
from mqtui.errors import InputError

KEEP = group("*", format="keep")
UP, GATE = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.gate_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With keys and values of a whole FP8 block."""
    return tiny.save("llama", tmp_path_factory.mktemp("models") / "llama", num_key_value_heads=4)


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def decoded_in_fp32(folder, module):
    """By compressed-tensors, which computes in the dtype of the scales."""
    own = outsiders.parameters(tiny.tensors(folder), module)
    if own["weight_scale"].dtype.itemsize == 2:
        own["weight_scale"] = own["weight_scale"].float()
    return outsiders.decompress(own, outsiders.scheme_of(folder, module)).float()


@pytest.mark.parametrize("name", foreign.REPACKABLE)
def test_a_foreign_model_passes_through_at_its_own_size(llama, tmp_path, cli, name):
    source, meant = foreign.save(llama, tmp_path / "source", *foreign.REPACKABLE[name])
    output = tmp_path / "out"
    outcome = cli("run", "repack", "--model", source, "--output", output, "--no-smoke")
    assert outcome.code == 0, outcome.err
    tolerance = 2**-7 if "NVFP4" in name else 2**-10  # outside decoders round to BF16 or FP16
    for module, weight in meant.items():
        assert torch.allclose(decoded_in_fp32(output, module), weight.float(), tolerance, atol=1e-7), module
    assert size_bytes(output) <= 1.05 * size_bytes(source)
    assert mqtui.verify(mqtui.open_checkpoint(output)).ok
    tiny.load(output)


def test_rows_cut_anywhere_give_the_same_bytes(llama, tmp_path, monkeypatch):
    source, _ = foreign.save(llama, tmp_path / "source", *foreign.REPACKABLE["GPTQ 3 bits asymmetric"])
    whole = quantize(source, tmp_path / "whole", KEEP, version=2)
    monkeypatch.setattr("mqtui.engine.tasks.TASK_BYTES", 2 * 128 * 40)
    cut = quantize(source, tmp_path / "cut", KEEP, version=2)
    assert (whole / "model.safetensors").read_bytes() == (cut / "model.safetensors").read_bytes()


def test_version_1_decodes_what_version_2_keeps(llama, tmp_path):
    source, _ = foreign.save(llama, tmp_path / "source", foreign.fp8_blocks, foreign.FP8)
    for keys, fate in (({}, "BF16"), ({"version": 1}, "BF16"), ({"version": 2}, "FP8 W8A8 block")):
        planned = plan(source, group("attention", "W4A16"), **keys)
        assert planned.entry_of[UP].label == fate
        assert ("decode_foreign = false" in messages(planned, "note")) == (fate == "BF16")
    assert plan(source, group("mlp", format="bf16"), version=2).entry_of[UP].action == "decode"


def test_kept_modules_go_through_calibration_and_smoke_beside_new_ones(llama, tmp_path):
    source, meant = foreign.save(llama, tmp_path / "source", foreign.gptq, foreign.GPTQ)
    attention = group("attention", "W8A16", method="awq")
    calibration = {"samples": 2, "sequence_length": 16}
    output = quantize(source, tmp_path / "out", attention, version=2, calibration=calibration, smoke=True)
    assert torch.allclose(decoded_in_fp32(output, UP), meant[UP].float(), rtol=2**-10)


def test_gpt_oss_banks_pass_through_unless_a_runtime_must_load_them(tmp_path):
    dense = tiny.save("gpt_oss", tmp_path / "dense")
    tensors = tiny.tensors(dense)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = foreign.octets(experts, rows, columns // 32, 16)
        tensors[f"{name}_scales"] = foreign.octets(experts, rows, columns // 32, low=116, high=121)
    source = tiny.rewrite(dense, tmp_path / "source", tensors, quantization_config={"quant_method": "mxfp4"})
    assert "only stacked" in messages(plan(source, version=2), "warning")
    output, stacked = quantize(source, tmp_path / "out", version=2), "model.layers.1.mlp.experts.gate_up_proj"
    meant = convert_moe_packed_tensors(tensors[f"{stacked}_blocks"], tensors[f"{stacked}_scales"])
    assert torch.equal(outsiders.decoded(output, "model.layers.1.mlp.experts.2.up_proj"), meant[2, :, 1::2].T)
    assert size_bytes(output) <= 1.05 * size_bytes(source)


def test_a_large_mixture_is_kept_at_its_own_size(tmp_path):
    shards = twins.deepseek_v4_shards(layers=3, experts=16)
    planned = plan(twins.write_twin(tmp_path, twins.deepseek_v4_config(3), shards), KEEP, version=2)
    assert planned.size_bytes == pytest.approx(planned.checkpoint.size_bytes, rel=0.001)


def test_measured_input_scales_are_kept(llama, tmp_path):
    source, _ = foreign.save(llama, tmp_path / "fp8", *foreign.REPACKABLE["static FP8"])
    assert tiny.tensors(quantize(source, tmp_path / "a", version=2))[f"{UP}.input_scale"] == torch.tensor(
        0.013
    )
    source, _ = foreign.save(llama, tmp_path / "fp4", *foreign.REPACKABLE["ModelOpt NVFP4"])
    widest = max(tiny.tensors(source)[f"{module}.input_scale"] for module in (UP, GATE))
    assert tiny.tensors(quantize(source, tmp_path / "b", version=2))[f"{UP}.input_global_scale"] == 1 / widest


def test_modelopt_layers_that_are_weight_only_stay_so(llama, tmp_path):
    layers = {UP: {"quant_algo": "W4A16_NVFP4"}, GATE: {"quant_algo": "NVFP4"}}
    description = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    entries = plan(foreign.save(llama, tmp_path, foreign.nvfp4, description)[0], version=2).entry_of
    assert (entries[UP].label, entries[GATE].label) == ("NVFP4 W4A16", "NVFP4 W4A4")


@pytest.mark.parametrize("name", ["GPTQ asymmetric", "block FP8"])
def test_a_scale_of_zero_is_replaced_and_its_weights_stay_zero(llama, tmp_path, name):
    def clear(tensors):
        tensors.get(f"{UP}.scales", tensors.get(f"{UP}.weight_scale_inv"))[0, 0] = 0

    source, meant = foreign.save(llama, tmp_path / "source", *foreign.REPACKABLE[name], clear)
    rows, columns = (1, foreign.GROUP) if "GPTQ" in name else (128, 128)
    meant[UP][:rows, :columns] = 0
    output = quantize(source, tmp_path / "out", version=2)
    assert torch.allclose(decoded_in_fp32(output, UP), meant[UP].float(), rtol=2**-10)


@pytest.mark.parametrize(
    ("encode", "description", "why"),
    [
        (partial(foreign.gptq, shuffled=True), foreign.GPTQ | {"desc_act": True}, "no activation order"),
        (partial(foreign.gptq, group_size=96), foreign.GPTQ | {"group_size": 96}, "no partial groups"),
        (foreign.bitsandbytes_4, {"quant_method": "bitsandbytes"}, "no NF4"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_decoded_with_a_warning(
    llama, tmp_path, encode, description, why
):
    source, meant = foreign.save(llama, tmp_path / "source", encode, description)
    assert why in messages(plan(source, version=2), "warning")
    written = tiny.tensors(quantize(source, tmp_path / "out", version=2))
    assert outsiders.same_to_a_rounding(written[f"{UP}.weight"], meant[UP])


@pytest.mark.parametrize(
    ("encode", "description", "change", "cause"),
    [
        (partial(foreign.gptq, shuffled=True), foreign.GPTQ, None, "in activation order"),
        (partial(foreign.gptq, symmetric=False), foreign.GPTQ, None, "calls it symmetric"),
        (*foreign.REPACKABLE["GPTQ"], lambda tensors: tensors[f"{UP}.scales"].fill_(torch.inf), "infinite"),
        (
            *foreign.REPACKABLE["ModelOpt NVFP4"],
            lambda tensors: tensors[f"{UP}.weight_scale_2"].mul_(3),
            "another global scale",
        ),
    ],
)
def test_values_that_cannot_be_kept_stop_the_job(llama, tmp_path, encode, description, change, cause):
    source, _ = foreign.save(llama, tmp_path / "source", encode, description, change)
    with pytest.raises(InputError, match=cause):
        quantize(source, tmp_path / "out", version=2)
    assert not (tmp_path / "out").exists()
