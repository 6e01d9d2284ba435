"""The reference against compressed-tensors, which defines the formats."""

import pytest
import torch

from mqtui.containers.compressed_tensors import packing
from mqtui_kernels.codec import Codec, nvfp4_global_scale

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
helpers = pytest.importorskip("compressed_tensors.quantization.utils")

ROWS = 21  # neither zero points nor blocks come out even

CASES = [
    ("W4A16", "pack-quantized", Codec("int4", "fp32", 128), 256),
    ("W4A16_ASYM", "pack-quantized", Codec("int4", "fp32", 128, symmetric=False), 256),
    ("W8A8", "pack-quantized", Codec("int8", "fp32", 37), 37),
    ("W8A8", "int-quantized", Codec("int8", "fp32", 256, packed=False), 256),
    ("FP8_DYNAMIC", "float-quantized", Codec("e4m3", "fp32", 256), 256),
    ("FP8_BLOCK", "float-quantized", Codec("e4m3", "fp32", 128, block_rows=128), 256),
    ("NVFP4A16", "nvfp4-pack-quantized", Codec("e2m1", "e4m3", 16), 256),
    ("MXFP4A16", "mxfp4-pack-quantized", Codec("e2m1", "e8m0", 32), 256),
    ("MXFP8", "mxfp8-quantized", Codec("e4m3", "e8m0", 32), 256),
]


def pack_zero_points(zero_point, bits):
    return torch.from_numpy(packing.pack_zero_points(zero_point[None].numpy(), bits)[0].copy())


@pytest.mark.parametrize(("preset", "format_name", "codec", "columns"), CASES)
def test_plain_rounding_stores_the_same_bytes_and_decodes_alike(
    reference, make_weight, encode, preset, format_name, codec, columns
):
    # compressed-tensors computes in the weights' dtype, so only fp32 weights can match bit for bit.
    weight = make_weight(ROWS, columns, torch.float32)
    ours = encode(reference, weight, codec).quantized
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    compressor = compressors.BaseCompressor.get_value_from_registry(format_name)

    groups = weight.reshape(len(ours.scale), -1, ours.scale.shape[1], codec.group_size)
    global_scale = torch.tensor([ours.global_scale]) if codec.scale_type == "e4m3" else None
    scale, zero = helpers.calculate_qparams(
        groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, global_scale
    )
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    if global_scale is not None:
        state["weight_global_scale"] = global_scale
    theirs = compressor.compress(state, scheme)

    assert theirs["weight_scale"].view(torch.uint8).equal(ours.scale.view(torch.uint8))
    assert (
        theirs.get("weight_packed", theirs.get("weight"))
        .view(torch.uint8)
        .equal(ours.codes.view(torch.uint8))
    )
    if not codec.symmetric:
        assert theirs["weight_zero_point"].equal(pack_zero_points(ours.zero_point, 4))

    decoded = compressor.decompress(theirs, scheme)["weight"]
    # It decodes NVFP4 in bf16 throughout, which rounds the scale as well as the product.
    tolerance = 2**-7 if global_scale is not None else 0
    torch.testing.assert_close(
        reference.decode(ours, codec, columns, decoded.dtype), decoded, rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("columns", "group_size"), [(256, 32), (48, 16), (37, 37)])
@pytest.mark.parametrize("grid", [{}, {"symmetric": False}, {"signed_scales": True}], ids=str)
def test_every_width_decodes_there_to_exactly_our_weights(
    reference, make_weight, bits, columns, group_size, grid
):
    codec = Codec(f"int{bits}", "bf16", group_size, **grid)
    ours = reference.encode(make_weight(ROWS, columns), codec, n_candidates=8).quantized
    state = {
        "weight_packed": ours.codes,
        "weight_scale": ours.scale,
        "weight_shape": torch.tensor([ROWS, columns]),
    }
    if not codec.symmetric:
        state["weight_zero_point"] = pack_zero_points(ours.zero_point, bits)
    layout = (
        {"strategy": "group", "group_size": group_size} if columns > group_size else {"strategy": "channel"}
    )
    weights = quantization.QuantizationArgs(num_bits=bits, symmetric=codec.symmetric, **layout)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    decoded = compressors.BaseCompressor.get_value_from_registry("pack-quantized").decompress(state, scheme)
    assert decoded["weight"].equal(reference.decode(ours, codec, columns, torch.bfloat16))


def test_the_global_scale_is_theirs():
    theirs = helpers.generate_gparam(torch.tensor([-4.34375]), torch.tensor([1.0]))
    assert nvfp4_global_scale(4.34375) == pytest.approx(float(theirs), rel=2**-23)
