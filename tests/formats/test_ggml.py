"""ggml's types, judged by the `gguf` package and by ggml's own quantizer."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support import llama_cpp

from mqtui.containers.container import EncodedRows
from mqtui.containers.gguf.packing import pack, unpack
from mqtui.engine.methods import gptq, guided
from mqtui.engine.methods.output_hessian import OutputHessian
from mqtui.engine.methods.solver import Layer, Siblings
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer
from mqtui.formats.ggml import GGML_TYPES, GGUF
from mqtui.formats.registry import written_formats
from mqtui.formats.schemes import ggml_scheme
from mqtui.formats.tensors import tensor_bytes
from mqtui_kernels.backends import load_backend
from mqtui_kernels.codec import Quantized

WIDTH = 512
every_type = pytest.mark.parametrize("name", written_formats(GGUF))


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def heavy_tailed(rows):
    normal, size = noise(2, rows, WIDTH)
    return (0.02 * normal * (0.3 * size).exp()).bfloat16()


def quantizer_of(name, n_candidates=8):
    return Quantizer.trial(ggml_scheme(name), (1, WIDTH), "BF16", n_candidates, load_backend("cpu"))


def kernel_bytes(quantized):
    return [tensor.view(torch.uint8).numpy() for tensor in (quantized.codes, quantized.scale)]


def blocks_of(name, quantized):
    codes, scales = kernel_bytes(quantized)
    return pack(EncodedRows(ggml_scheme(name), (len(codes), WIDTH), 0, codes[None], scales[None], None, [1]))[
        0
    ]


def decoded_by_gguf(name, blocks):
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


def test_sizes_are_the_gguf_packages():
    for name in GGML_TYPES:
        shape = gguf.quant_shape_to_byte_shape((2, 3, WIDTH), gguf.GGMLQuantizationType[name])
        assert tensor_bytes(name, (2, 3, WIDTH)) == np.prod(shape)


@every_type
def test_a_width_that_a_type_does_not_divide_gets_one_with_no_fewer_bits(name):
    scheme = ggml_scheme(name)
    nearest = scheme.nearest_dividing(576)
    assert nearest.group_size == 32 and nearest.bits >= scheme.bits
    assert scheme.nearest_dividing(512) == scheme and scheme.nearest_dividing(48) is None


@every_type
def test_blocks_decode_in_the_gguf_package_to_the_same_bits(name):
    weight, quantizer = heavy_tailed(21), quantizer_of(name)
    weight[0], weight[1], weight[2], weight[3], weight[4] = 0, 0.3, -0.3, weight[3].abs(), -weight[4].abs()
    weight[5, 32:64] = 0
    weight[6:12] *= torch.tensor([1e-36, 1e-6, 1e-3, 1e5, 1e12, 1e38])[:, None]
    encoded = quantizer.encode(weight)
    blocks = blocks_of(name, encoded.quantized)
    theirs = decoded_by_gguf(name, blocks)

    ours = quantizer.decode(encoded.quantized, WIDTH, torch.bfloat16)
    assert theirs.isfinite().all() and ours.equal(theirs.bfloat16())
    exact = load_backend("reference").decode(encoded.quantized, quantizer.codec, WIDTH, torch.float32)
    assert exact.view(torch.int32).equal(theirs.view(torch.int32))
    assert theirs[0].abs().max() <= (2**-24 if name.startswith("IQ") else 0)  # IQ4's table has no zero
    within_reach = [1, 2, 3, 4, 5, 9, *range(12, 21)]
    errors = ((theirs - weight).square().sum(1) / weight.float().square().sum(1))[within_reach]
    assert errors.max() < 2 * GGML_TYPES[name].typical_error
    for found, expected in zip(
        unpack(ggml_scheme(name), blocks), kernel_bytes(encoded.quantized), strict=True
    ):
        assert np.array_equal(found, expected)


@every_type
def test_any_blocks_unpack_to_what_the_gguf_package_decodes(name):
    scheme, quantizer = ggml_scheme(name), quantizer_of(name)
    blocks = np.random.default_rng(0).integers(256, size=(8, tensor_bytes(name, [WIDTH])), dtype=np.uint8)
    codes, scales = map(torch.from_numpy, unpack(scheme, blocks))
    stored = Quantized(codes.view(quantizer.codec.codes_dtype), scales.view(quantizer.codec.scale_dtype))
    with np.errstate(invalid="ignore"):
        theirs = decoded_by_gguf(name, blocks).bfloat16()
    ours = quantizer.decode(stored, WIDTH, torch.bfloat16)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@every_type
def test_the_typical_error_is_the_kernels_on_normal_weights(name):
    encoded = quantizer_of(name).encode((0.02 * noise(64, WIDTH)).bfloat16())
    assert encoded.squared_error / encoded.squared_norm == pytest.approx(GGML_TYPES[name].typical_error, 0.04)


@pytest.mark.parametrize("name", ["Q4_K", "Q3_K", "IQ4_XS"])
def test_error_feedback_lowers_the_error_of_a_layers_outputs(name):
    quantizer, weight = quantizer_of(name), heavy_tailed(32)
    x = noise(1024, 32) @ noise(32, WIDTH) / 4 + noise(1024, WIDTH).flip(0)
    gradient = noise(64, 4) @ noise(4, 32) + 0.2 * noise(64, 32)
    output_hessian = OutputHessian(torch.ones(64), (gradient.T @ gradient)[None], 10**6)

    def solved(method):
        layer = Layer(quantizer, weight, MatrixScales(), output_hessian)
        return method.quantize([Siblings([layer], x.T @ x)])[0]

    plain, one_sided, two_sided = (
        (gradient @ (decoded_by_gguf(name, blocks_of(name, quantized)) - weight) @ x.T).square().sum()
        for quantized in (quantizer.encode(weight).quantized, solved(gptq), solved(guided))
    )
    assert one_sided < 0.6 * plain and two_sided < 0.6 * one_sided


@llama_cpp.needs_llama_cpp
@every_type
@pytest.mark.parametrize("weighted", [False, True])
def test_the_search_leaves_less_error_than_ggmls(name, weighted):
    library = ctypes.CDLL(min(Path(llama_cpp.FOLDER).parent.glob("*/libggml-base.*")))
    weight, importance = heavy_tailed(32).float(), noise(WIDTH).exp() if weighted else None
    blocks = np.empty((32, tensor_bytes(name, [WIDTH])), np.uint8)
    library.ggml_quantize_chunk(
        gguf.GGMLQuantizationType[name],
        *map(ctypes.c_void_p, (weight.data_ptr(), blocks.ctypes.data)),
        *map(ctypes.c_int64, (0, *weight.shape)),
        ctypes.c_void_p(importance.data_ptr() if weighted else None),
    )
    quantized = quantizer_of(name).encode(weight.bfloat16(), importance).quantized
    ours, theirs = (
        ((decoded_by_gguf(name, each) - weight).square() * (importance if weighted else 1)).sum()
        for each in (blocks_of(name, quantized), blocks)
    )
    assert ours < theirs
