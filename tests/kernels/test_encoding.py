"""What every back end promises about `encode` and `amax`."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import avg_pool2d

from mqtui_kernels.codec import Codec, NonFiniteError
from mqtui_kernels.reference import scale_values

INT4 = Codec("int4", "bf16", 32)


@pytest.fixture
def group_errors(reference):
    def measure(encoded, weight, codec, importance=1.0):
        miss = reference.decode(encoded.quantized, codec, weight.shape[1], torch.float32).double() - weight
        return avg_pool2d((miss.square() * importance)[None], (codec.block_rows, codec.group_size))[0]

    return measure


def test_the_search_is_no_worse_than_rounding_in_any_group(backend, codec, make_weight, encode, group_errors):
    weight = make_weight(8)
    searched = encode(backend, weight, codec, n_candidates=8)
    errors = group_errors(searched, weight, codec)
    assert (errors <= group_errors(encode(backend, weight, codec), weight, codec) * (1 + 1e-4)).all()
    assert searched.squared_error == pytest.approx(float(errors.sum()) * codec.group_length, rel=1e-4)
    assert searched.squared_norm == pytest.approx(float(weight.double().square().sum()), rel=1e-4)


def test_more_candidates_lower_the_error(cpu, codec, make_weight, encode):
    weight = make_weight(64)
    plain, default, thorough = (encode(cpu, weight, codec, n_candidates=n).squared_error for n in (1, 8, 300))
    if codec.scale_type != "e8m0":
        assert thorough < default < plain
    elif codec.element == "e2m1":
        assert thorough == default < plain  # only two other powers of two are worth trying
    else:
        assert thorough == default == plain


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_signed_scales_lower_the_error(backend, make_weight, bits):
    unsigned, signed = (
        backend.encode(make_weight(8), Codec(f"int{bits}", "bf16", 32, signed_scales=sign), n_candidates=8)
        for sign in (False, True)
    )
    assert signed.squared_error < 0.93 * unsigned.squared_error


def test_importance_moves_error_to_the_columns_that_matter_less(backend, make_weight, group_errors):
    weight, importance = make_weight(8), torch.ones(256)
    importance[::16], importance[32:64] = 100, 0
    blind, weighted = (
        group_errors(backend.encode(weight, INT4, n_candidates=8, importance=given), weight, INT4, importance)
        for given in (None, importance)
    )
    assert weighted.sum() < 0.7 * blind.sum()


@pytest.mark.parametrize("magnitude", [0, 1e-38, 3e38])
def test_scales_stay_finite_and_above_zero(backend, reference, codec, make_weight, encode, magnitude):
    weight = make_weight(8)
    weight = weight / weight.abs().max() * magnitude
    encoded = encode(backend, weight, codec, n_candidates=8)
    steps = scale_values(encoded.quantized.scale, codec, encoded.quantized.global_scale)
    assert steps.isfinite().all() and ((steps.abs() if codec.signed_scales else steps) > 0).all()
    assert reference.decode(encoded.quantized, codec, 256, torch.float32).isfinite().all()
    assert encoded.squared_error <= encoded.squared_norm * (1 + 1e-4) < math.inf


def test_tiny_fp16_weights_get_the_smallest_scale_and_their_true_error(backend, make_weight, group_errors):
    weight, codec = (make_weight(8, dtype=torch.float32) * 2e-5).half(), Codec("int8", "fp16", 256)
    encoded = backend.encode(weight, codec, n_candidates=8)
    assert (encoded.quantized.scale == 2.0**-24).all()
    assert encoded.squared_error == group_errors(encoded, weight, codec).sum() == 0 < encoded.squared_norm


def test_a_tensor_scale_is_used_for_every_group(backend, make_weight):
    weight = make_weight(8)
    encoded = backend.encode(weight, Codec("e4m3", "bf16", 256), n_candidates=8, tensor_scale=3 * 2.0**-10)
    assert (encoded.quantized.scale == 3 * 2.0**-10).all()
    expected = (weight.float() / (3 * 2.0**-10)).to(torch.float8_e4m3fn)
    assert encoded.quantized.codes.view(torch.uint8).equal(expected.view(torch.uint8))


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(backend, codec, make_weight, bad):
    weight = make_weight(8)
    weight[5, 77] = bad
    with pytest.raises(NonFiniteError):
        backend.encode(weight, codec)
    with pytest.raises(NonFiniteError):
        backend.amax(weight)


def test_the_search_refuses_nan_too(backend, make_weight):
    weight = make_weight(8)
    weight[-1, -1] = math.nan
    with pytest.raises(NonFiniteError):
        backend.encode(weight, INT4, n_candidates=8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_amax_finds_the_last_element(backend, make_weight, dtype):
    weight = make_weight(3, 37, dtype)
    weight[-1, -1] = -5
    assert backend.amax(weight) == 5
    assert backend.amax(weight[:0]) == 0


def test_tensors_of_the_wrong_shape_never_reach_a_kernel(backend, make_weight):
    weight = make_weight(8)
    quantized = backend.encode(weight, INT4).quantized
    with pytest.raises(ValueError, match="importance must be"):
        backend.encode(weight, INT4, n_candidates=8, importance=torch.ones(255))
    with pytest.raises(ValueError, match=r"codes must be torch.int32 \[8, 64\]"):
        backend.decode(quantized, INT4, 512, torch.bfloat16)
    with pytest.raises(ValueError, match="scale must be"):
        backend.decode(replace(quantized, scale=quantized.scale[:4]), INT4, 256, torch.bfloat16)
    with pytest.raises(ValueError, match="zero points"):
        backend.decode(quantized, replace(INT4, symmetric=False), 256, torch.bfloat16)
