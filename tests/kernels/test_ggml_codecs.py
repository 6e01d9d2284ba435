"""ggml's types on the compiled back ends, against the reference. `tests/formats` has the outside judges."""

from dataclasses import replace

import pytest
import torch
from support.agreement import assert_random_bytes_decode_alike, assert_same_bytes, searched_errors

from mqtui_kernels.codec import NonFiniteError
from mqtui_kernels.ggml import GGML_CODECS
from mqtui_kernels.spot_check import encoding_fault

WIDTH = 512
Q4_K = GGML_CODECS["Q4_K"]


@pytest.fixture(params=[name for name in GGML_CODECS if name not in ("Q4_0", "Q5_0")])  # plain signed scales
def codec(request):
    return GGML_CODECS[request.param]


@pytest.fixture
def awkward(make_weight):
    weight = make_weight(9, WIDTH)
    weight[0], weight[1], weight[2], weight[3, :96] = 0, weight[1].abs(), -0.3, 0
    weight[4:8] *= torch.tensor([1e-36, 1e-5, 1e6, 1e38])[:, None]
    return weight


def test_plain_rounding_is_bit_identical(compiled, reference, codec, awkward):
    stack = compiled.encode_many(torch.stack([awkward, awkward.clamp(-1, 1)]), codec, [1.0, 1.0])
    assert_same_bytes(stack[0], reference.encode(awkward, codec))
    assert_same_bytes(stack[1], reference.encode(awkward.clamp(-1, 1), codec))


def test_decoding_is_bit_identical(compiled, reference, codec):
    assert_random_bytes_decode_alike(compiled, reference, codec, torch.bfloat16)


@pytest.mark.parametrize("weighted", [False, True])
def test_searched_errors_agree(compiled, reference, codec, make_weight, encode, weighted):
    weight = make_weight(2, WIDTH)
    importance = make_weight(1, WIDTH, torch.float32)[0].square() if weighted else None
    actual, expected = searched_errors([compiled, reference], reference, encode, weight, codec, importance)
    assert actual == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize("name", ["Q4_K", "Q3_K"])
def test_a_search_is_finite_on_awkward_rows_and_columns_without_importance(backend, reference, name, awkward):
    codec, importance = GGML_CODECS[name], torch.arange(WIDTH).sub(40.0).relu()
    quantized = backend.encode(awkward[[0, 2, 4, 7]], codec, n_candidates=2, importance=importance).quantized
    decoded = reference.decode(quantized, codec, WIDTH, torch.float32)
    assert decoded.isfinite().all() and not decoded[0].any()
    torch.testing.assert_close(decoded[1], awkward[2].float(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(backend, make_weight, bad):
    weight = make_weight(2, WIDTH)
    weight[1, 300] = bad
    with pytest.raises(NonFiniteError):
        backend.encode(weight, Q4_K)


@pytest.mark.parametrize(("name", "columns"), [("Q4_K", 288), ("IQ4_NL", 48)])
def test_rows_must_be_whole_blocks(cpu, make_weight, name, columns):
    with pytest.raises(ValueError, match=str(columns)):
        cpu.encode(make_weight(2, columns), GGML_CODECS[name])


def test_the_spot_check_passes_a_kernel_under_very_uneven_importance(cpu, codec, make_weight):
    weights, importance = make_weight(8, 768)[None], torch.ones(768)
    importance[[5, 300]] = 1e8
    options = {"n_candidates": 8, "importance": importance}
    assert (
        encoding_fault(cpu.encode_many(weights, codec, [1.0], **options), weights, codec, **options) is None
    )


def test_the_spot_check_finds_a_wrong_multiplier_and_a_missing_search(cpu, make_weight):
    weights = make_weight(8, WIDTH)[None]
    plain = cpu.encode_many(weights, Q4_K, [1.0])
    assert encoding_fault(plain, weights, Q4_K) is None
    assert encoding_fault(plain, weights, Q4_K, n_candidates=8) == "worse scales"
    records = plain.scale.clone()
    records[0, 7, -1] ^= 4
    assert encoding_fault(replace(plain, scale=records), weights, Q4_K) == "wrong codes"
