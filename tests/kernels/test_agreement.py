"""The compiled back ends against the reference."""

import pytest
import torch
from support.agreement import (
    assert_random_bytes_decode_alike,
    assert_same_bytes,
    assert_same_decoding,
    searched_errors,
)

from mqtui_kernels.bit_fields import pack_fields
from mqtui_kernels.codec import GRIDS, Codec
from mqtui_kernels.elements import unpack

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def test_plain_rounding_is_bit_identical(compiled, reference, codec, make_weight, encode):
    weight = make_weight(24)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    weight[3, ::2] = -0.0
    assert_same_bytes(encode(compiled, weight, codec), encode(reference, weight, codec))


@pytest.mark.parametrize("magnitude", [1e-38, 3e38])
def test_the_ends_of_the_range_are_bit_identical(compiled, reference, codec, make_weight, encode, magnitude):
    weight = make_weight(8)
    weight = weight / weight.abs().max() * magnitude
    assert_same_bytes(encode(compiled, weight, codec), encode(reference, weight, codec))


@pytest.mark.parametrize("element", GRIDS)
def test_every_tie_and_its_neighbours_round_alike(compiled, reference, element):
    codec = Codec(element, "fp32", 1024)
    every_code = pack_fields(torch.arange(256)[None] % 2**codec.code_bits, codec.code_bits, codec.codes_dtype)
    grid = unpack(every_code, codec, 256).nan_to_num().unique()
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2, grid[[0, -1]] * 1.2])
    weight = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    weight = torch.nn.functional.pad(weight, (0, 1024 - len(ties)))
    expected = reference.encode(weight, codec, tensor_scale=1.0)
    assert_same_bytes(compiled.encode(weight, codec, tensor_scale=1.0), expected)


@pytest.mark.parametrize(
    ("codec", "shape", "dtype"),
    [
        (Codec("int4", "fp16", 37), (5, 37), torch.float16),
        (Codec("int4", "bf16", 3, symmetric=False), (7, 21), torch.float32),
        (Codec("int4", "bf16", 32), (3, 32 * 7 + 5), torch.bfloat16),
        (Codec("int4", "bf16", 32), (0, 64), torch.bfloat16),
        (Codec("int2", "bf16", 64, signed_scales=True), (3, 128), torch.bfloat16),
        (Codec("int6", "bf16", 128), (3, 256), torch.bfloat16),
        (Codec("int3", "bf16", 16), (3, 48), torch.bfloat16),
        (Codec("int5", "bf16", 37, signed_scales=True), (5, 37), torch.bfloat16),
        (Codec("int7", "fp32", 4500, symmetric=False), (2, 4500), torch.bfloat16),
        (Codec("int8", "bf16", 1), (1, 1), torch.bfloat16),
        (Codec("int8", "fp32", 9001, packed=False), (2, 9001), torch.bfloat16),
        (Codec("e4m3", "bf16", 576), (19, 576), torch.bfloat16),
        (Codec("e4m3", "fp32", 128, block_rows=128), (130, 200), torch.bfloat16),
        (Codec("e2m1", "e8m0", 32), (3, 50), torch.bfloat16),
    ],
)
def test_ragged_shapes_encode_and_decode_alike(compiled, reference, make_weight, codec, shape, dtype):
    weight = make_weight(*shape, dtype)
    expected = reference.encode(weight, codec)
    assert_same_bytes(compiled.encode(weight, codec), expected)
    assert_same_decoding(compiled, reference, expected.quantized, codec, shape[1], dtype)


def test_a_transposed_view_is_read_by_its_strides(compiled, reference, make_weight):
    weight, codec = make_weight(64, 32).T, Codec("int4", "bf16", 32)
    assert_same_bytes(compiled.encode(weight, codec), reference.encode(weight, codec))


@pytest.mark.parametrize("weighted", [False, True])
def test_searched_errors_agree_within_a_thousandth(compiled, reference, codec, make_weight, encode, weighted):
    weight = make_weight(8)
    importance = make_weight(1, dtype=torch.float32)[0].square() if weighted else None
    actual, expected = searched_errors([compiled, reference], reference, encode, weight, codec, importance)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_a_long_ragged_row_is_searched_alike(compiled, reference, make_weight, encode):
    weight, codec = make_weight(2, 4500), Codec("int4", "bf16", 4500)
    importance = torch.linspace(0, 1, 4500) ** 8
    actual, expected = searched_errors([compiled, reference], reference, encode, weight, codec, importance)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_decoding_is_bit_identical(compiled, reference, codec):
    assert_random_bytes_decode_alike(compiled, reference, codec, torch.bfloat16)


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [
        (Codec("e4m3", "e8m0", 128, block_rows=128), torch.bfloat16),
        (Codec("int4", "fp16", 128, symmetric=False), torch.float16),
        (Codec("int4", "bf16", 32, packed=False), torch.float32),
        (Codec("e2m1", "fp32", 16), torch.bfloat16),
    ],
)
def test_other_tools_formats_decode_alike(compiled, reference, codec, dtype):
    assert_random_bytes_decode_alike(compiled, reference, codec, dtype)


def test_a_stack_is_encoded_as_its_matrices_are_one_by_one(compiled, reference, codec, make_weight):
    """24 rows end within a GPU's tile for most codecs."""
    weights = make_weight(3 * 24).view(3, 24, -1)
    global_scales = [900.0, 4000.0, 70.0] if codec.has_global_scale else [1.0] * 3
    stack = compiled.encode_many(weights, codec, global_scales)
    for index, global_scale in enumerate(global_scales):
        found, expected = stack[index], reference.encode(weights[index], codec, global_scale=global_scale)
        for name in ("codes", "scale", "zero_point")[: 3 - codec.symmetric]:
            one, other = (getattr(each.quantized, name).view(torch.uint8) for each in (found, expected))
            assert one.equal(other), name
        assert stack.sums[index] == pytest.approx([expected.squared_error, expected.squared_norm], rel=1e-4)
