"""Ways to compare a compiled back end with the reference."""

import pytest
import torch

from mqtui_kernels.codec import Quantized


def assert_same_bytes(actual, expected):
    for name in ("scale", "zero_point", "codes"):
        ours, theirs = getattr(actual.quantized, name), getattr(expected.quantized, name)
        if theirs is None:
            assert ours is None
        else:
            assert ours.dtype == theirs.dtype and ours.is_contiguous(), name
            assert ours.view(torch.uint8).equal(theirs.view(torch.uint8)), name
    assert actual.squared_error == pytest.approx(expected.squared_error, rel=1e-4, abs=0)
    assert actual.squared_norm == pytest.approx(expected.squared_norm, rel=1e-4, abs=0)


def assert_same_decoding(backend, reference, *arguments):
    actual, expected = backend.decode(*arguments), reference.decode(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert actual.is_contiguous()


def random_bytes(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (shape[0], shape[1] * dtype.itemsize), generator=generator).byte().view(dtype)


def searched_errors(backends, reference, encode, weight, codec, importance):
    for backend in backends:
        quantized = encode(backend, weight, codec, n_candidates=8, importance=importance).quantized
        miss = reference.decode(quantized, codec, weight.shape[1], torch.float32) - weight
        yield float((miss.square() * (1 if importance is None else importance)).sum())


def assert_random_bytes_decode_alike(backend, reference, codec, dtype):
    """Any bytes at all, so subnormal, infinite and NaN codes and scales too."""
    scale_shape = codec.scale_shape(24, 256)
    quantized = Quantized(
        random_bytes(codec.codes_shape(24, 256), codec.codes_dtype),
        random_bytes(scale_shape, codec.scale_dtype),
        None if codec.symmetric else random_bytes(scale_shape, torch.int8),
        global_scale=618.82 if codec.scale_type == "e4m3" else 1.0,
    )
    assert_same_decoding(backend, reference, quantized, codec, 256, dtype)
