"""The NumPy reference, which checks the kernels of a job without torch, is the torch reference."""

import numpy as np
import pytest
import torch

from mqtui_kernels import array_reference
from mqtui_kernels.array_check import StoredMatrix, stored_fault
from mqtui_kernels.codec import Codec, nvfp4_global_scale
from mqtui_kernels.cpu.matrices import encode_matrices
from mqtui_kernels.reference import pack_zero_points, scale_values
from mqtui_kernels.search import plan_search


def raw(tensor):
    return np.empty(0, np.uint8) if tensor is None else tensor.contiguous().view(torch.uint8).numpy()


def stored(weight, encoded):
    quantized = encoded.quantized
    arrays = map(raw, (weight, quantized.codes, quantized.scale, quantized.zero_point))
    return StoredMatrix(*arrays, quantized.global_scale, encoded.squared_error, encoded.squared_norm)


@pytest.mark.parametrize("n_candidates", [1, 8])
def test_it_chooses_the_scales_and_codes_of_the_reference(
    reference, encode, make_weight, codec, n_candidates
):
    weight = make_weight()
    weight[1], weight[2, :40], weight[3] = 0, -0.0, weight[3] * 1e-30
    expected = encode(reference, weight, codec, n_candidates=n_candidates).quantized
    x = array_reference.grouped(array_reference.widen(raw(weight), "bf16"), codec)
    search = plan_search(codec, n_candidates, False)
    scales = array_reference.choose_scales(x, codec, search, expected.global_scale)
    values = array_reference.values_under(scales, x, codec, expected.global_scale)
    assert np.array_equal(scales.scale[:, 0, :, 0], scale_values(expected.scale, codec))
    assert codec.symmetric or np.array_equal(scales.zero[:, 0, :, 0], expected.zero_point)
    assert np.array_equal(array_reference.pack(values.reshape(weight.shape), codec), raw(expected.codes))


@pytest.mark.parametrize(("bits", "rows"), [(4, 16), (4, 13), (3, 40), (8, 5)])
def test_it_packs_zero_points_as_the_reference_does(bits, rows):
    zero_point = ((torch.arange(rows * 3) * 7) % 2**bits - 2 ** (bits - 1)).to(torch.int8).view(rows, 3)
    expected = raw(pack_zero_points(zero_point, bits)).flatten()
    assert np.array_equal(array_reference.pack_zero_points(zero_point.numpy(), bits), expected)


@pytest.mark.parametrize("n_candidates", [1, 8])
def test_the_check_passes_the_kernel_and_finds_each_fault(cpu, encode, make_weight, codec, n_candidates):
    weight, search = make_weight(8), plan_search(codec, n_candidates, False)
    sound = stored(weight, encode(cpu, weight, codec, n_candidates=n_candidates))
    other = stored(weight, encode(cpu, weight, codec, n_candidates=9 - n_candidates))

    def fault(matrix):
        return stored_fault(matrix, codec, "bf16", search)

    assert fault(sound) is None
    assert fault(sound._replace(codes=sound.codes ^ 1)) == "wrong codes"
    assert fault(sound._replace(squared_error=0.0)) == "a wrong measure of the error"
    if n_candidates == 1 and not np.array_equal(other.scale, sound.scale):
        assert fault(other) == "wrong scales"
    elif other.squared_error > 1.03 * sound.squared_error:
        assert fault(other) == "worse scales"


def test_matrices_in_one_call_get_the_bytes_and_sums_of_single_ones(cpu, make_weight):
    codec, weights = Codec("e2m1", "e4m3", 16), [make_weight(3, 48), 5 * make_weight(20, 64)]
    global_scales = [nvfp4_global_scale(cpu.amax(weight)) for weight in weights]
    singles = [
        stored(weight, cpu.encode(weight, codec, n_candidates=8, global_scale=global_scale))
        for weight, global_scale in zip(weights, global_scales, strict=True)
    ]
    results = [(np.zeros_like(single.codes), np.zeros_like(single.scale)) for single in singles]
    table = [
        (weight.data_ptr(), codes.ctypes.data, scale.ctypes.data, 0, *weight.shape)
        for weight, (codes, scale) in zip(weights, results, strict=True)
    ]
    sums = encode_matrices(codec, "bf16", plan_search(codec, 8, False), table, global_scales)
    for single, (codes, scale), own_sums in zip(singles, results, sums.tolist(), strict=True):
        assert np.array_equal(codes, single.codes) and np.array_equal(scale, single.scale)
        assert own_sums == [single.squared_error, single.squared_norm]
