"""Tiny models in other tools' formats, each with the weights that someone else's decoder finds in it."""

import re
from functools import partial

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptNvfp4Converter
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from support import outsiders, tiny, twins

GROUP = 64
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 1000


def exponents(*shape):
    return octets(*shape, low=116, high=121).view(torch.float8_e8m0fnu)


def packed(fields, bits):
    """Unsigned fields as one stream of bits a row, by compressed-tensors' packer."""
    return pack_to_int32((fields - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(rows, columns, bits=4, symmetric=True, less_one=True, shuffled=False, group_size=GROUP):
    """Decoded by AutoRound's kernel. Its symmetric scales are signed."""
    if rows > columns:  # which that kernel cannot take
        halves = [gptq(rows // 2, columns, bits, symmetric, less_one, shuffled, group_size) for _ in range(2)]
        (first, upper), (second, lower) = halves
        own = {name: torch.cat([first[name], second[name]], 1) for name in ("qweight", "qzeros", "scales")}
        return own | {"g_idx": first["g_idx"]}, torch.cat([upper, lower])
    outside = pytest.importorskip(f"auto_round_extension.torch.qlinear_torch{'_zp' if less_one else ''}")
    layer = outside.QuantLinear(bits, group_size, columns, rows, bias=False, g_idx=True)
    grid = (-(-columns // group_size), rows)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, grid)
    signs = torch.randint(2, grid) * 2 - 1 if symmetric else 1
    layer.qweight, layer.scales = words(*layer.qweight.shape), (scales(*grid) * signs).half()
    layer.qzeros = packed(zeros - int(less_one), bits)
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
    layer.g_idx = ((order if shuffled else torch.arange(columns)) // group_size).int()
    own = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    return own, layer(torch.eye(columns)).T


def awq(rows, columns):
    groups = columns // 128
    own = {"qweight": words(columns, rows // 8), "qzeros": words(groups, rows // 8)}
    own["scales"] = scales(groups, rows).half()
    return own, _converted(AutoAWQConverter(), own, "W4A16_ASYM", "pack-quantized")


def _converted(converter, own, scheme_name, storage):
    scheme = preset_name_to_scheme(scheme_name, ["m"]).model_copy(update={"format": storage})
    return outsiders.decompress(outsiders.parameters(converter.process(twins.under("m", own)), "m"), scheme)


def scaled(codes, scale_name, scale, **others):
    """Decoded by transformers."""
    weight = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    return {"weight": codes, scale_name: scale, **others}, weight


def fp8_blocks(rows, columns):
    return scaled(fp8(rows, columns), "weight_scale_inv", scales(-(-rows // 128), columns // 128))


def fp8_static(rows, columns, names=("weight_scale", "input_scale")):
    return scaled(fp8(rows, columns), names[0], scales(1)[0], **{names[1]: torch.tensor(0.013)})


def fp8_channels(rows, columns):
    return scaled(fp8(rows, columns), "weight_scale", scales(rows, 1))


def mxfp4(rows, columns):
    return scaled(octets(rows, columns // 2).view(torch.int8), "scale", exponents(rows, columns // 32))


def nvfp4(rows, columns, global_scale=1e-4):
    own = {
        "weight": octets(rows, columns // 2),
        "weight_scale": (torch.rand(rows, columns // 16) * 100 + 1).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(global_scale),
        "input_scale": torch.rand(()) / 100 + 0.001,
    }
    return own, _converted(ModelOptNvfp4Converter(targets=["m"]), own, "NVFP4", "nvfp4-pack-quantized")


def bitsandbytes_4(rows, columns, quant_type="nf4", nested=False, storage=torch.uint8):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(
        torch.randn(rows, columns) / 50,
        quant_type=quant_type,
        compress_statistics=nested,
        quant_storage=storage,
    )
    own = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return own | {"weight": codes}, functional.dequantize_4bit(codes, state)


def bitsandbytes_8(rows, columns):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, largest, _ = functional.int8_vectorwise_quant((torch.randn(rows, columns) / 50).half())
    own = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return own, functional.int8_vectorwise_dequant(codes, largest)


def compressed(rows, columns, bits, symmetric):
    own = {
        "weight_packed": words(rows, columns * bits // 32),
        "weight_scale": scales(rows, columns // GROUP),
        "weight_shape": torch.tensor([rows, columns]),
    }
    if not symmetric:
        own["weight_zero_point"] = words(rows * bits // 32, columns // GROUP)
    group = compressed_config(bits, symmetric)["config_groups"]["group_0"]
    return own, outsiders.decompress(own, QuantizationScheme(**group, format="pack-quantized"))


def compressed_config(bits=4, symmetric=True):
    weights = {
        "num_bits": bits,
        "type": "int",
        "symmetric": symmetric,
        "strategy": "group",
        "group_size": GROUP,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


REPACKABLE = {
    "block FP8": (fp8_blocks, FP8),
    "static FP8": (
        partial(fp8_static, names=("weight_scale_inv", "activation_scale")),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "FBGEMM FP8": (fp8_channels, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "ModelOpt FP8": (fp8_static, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "ModelOpt NVFP4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "MXFP4": (mxfp4, FP8),
    "GPTQ": (gptq, GPTQ),
    "GPTQ asymmetric": (partial(gptq, symmetric=False), GPTQ | {"sym": False}),
    "GPTQ 2 bits": (partial(gptq, bits=2), GPTQ | {"bits": 2}),
    "GPTQ 3 bits asymmetric": (partial(gptq, bits=3, symmetric=False), GPTQ | {"bits": 3, "sym": False}),
    "GPTQ 8 bits": (partial(gptq, bits=8), GPTQ | {"bits": 8}),
    "AutoRound": (
        partial(gptq, symmetric=False, less_one=False),
        GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round", "sym": False, "iters": 200},
    ),
    "AWQ": (awq, AWQ),
    "bitsandbytes int8": (bitsandbytes_8, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
}


def save(model, folder, encode, description, change=None):
    """A copy of `model` with every projection encoded, and their weights. `change` edits its tensors."""
    torch.manual_seed(0)
    tensors, meant = tiny.tensors(model), {}
    for name in sorted(name for name in tensors if re.search(r"_proj\.weight$", name)):
        module = name.removesuffix(".weight")
        own, meant[module] = encode(*tensors.pop(name).shape)
        tensors |= twins.under(module, own)
    if change:
        change(tensors)
    return tiny.rewrite(model, folder, tensors, quantization_config=description), meant
