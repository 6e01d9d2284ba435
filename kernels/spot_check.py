"""Hold the first rows of a back end's result against the reference, computed on the CPU.

Groups are quantized independently, so a corner of a matrix can be checked without the rest.
"""

import math

import torch
from torch import Tensor

from mqtui_kernels.array_check import SEARCH_TOLERANCE, SUM_TOLERANCE, corner_shape
from mqtui_kernels.codec import Codec, Encoded, Quantized
from mqtui_kernels.reference import ReferenceBackend, codes_under

_reference = ReferenceBackend()


def sample_weight(codec: Codec, dtype: torch.dtype) -> Tensor:
    """A matrix no larger than the check: heavy-tailed, with rows that differ in size, as real ones do."""
    noise = torch.randn(3, *corner_shape(codec), generator=torch.Generator().manual_seed(0))
    return (0.02 * noise[0] * (0.3 * noise[1] + 0.5 * noise[2, :, :1]).exp()).to(dtype)


def encoding_fault(
    encoded: Encoded,
    weight: Tensor,
    codec: Codec,
    *,
    n_candidates: int = 1,
    importance: Tensor | None = None,
    global_scale: float = 1.0,
    tensor_scale: float | None = None,
    measure: bool = True,
) -> str | None:
    """What is wrong with the result of `Backend.encode` for these arguments."""
    rows, columns = map(min, weight.shape, corner_shape(codec))
    corner, found = weight[:rows, :columns].cpu(), _corner(encoded.quantized, codec, rows, columns)
    importance = None if importance is None else importance[:columns].cpu()
    expected = _reference.encode(
        corner,
        codec,
        n_candidates=n_candidates,
        importance=importance,
        global_scale=global_scale,
        tensor_scale=tensor_scale,
    ).quantized

    def error(quantized: Quantized, weights: Tensor | None = None) -> float:
        squares = (_reference.decode(quantized, codec, columns, torch.float32).double() - corner).square()
        return float((squares if weights is None else squares * weights).sum())

    if not _same_bytes(found.codes, codes_under(found, corner, codec)):
        return "wrong codes"
    if n_candidates == 1 or tensor_scale:
        if not (_same_bytes(found.scale, expected.scale) and _same_bytes(found.codes, expected.codes)):
            return "wrong scales"
    elif not error(found, importance) <= SEARCH_TOLERANCE * error(expected, importance):
        return "worse scales"
    if measure and corner.shape == weight.shape:
        sums = (encoded.squared_error, error(found)), (encoded.squared_norm, corner.double().square().sum())
        if not all(math.isclose(*pair, rel_tol=SUM_TOLERANCE) for pair in sums):
            return "a wrong measure of the error"
    return None


def decoding_fault(decoded: Tensor, quantized: Quantized, codec: Codec) -> str | None:
    rows, columns = map(min, decoded.shape, corner_shape(codec))
    expected = _reference.decode(_corner(quantized, codec, rows, columns), codec, columns, decoded.dtype)
    agrees = torch.allclose(decoded[:rows, :columns].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    return None if agrees else "wrong decoded weights"


def _corner(quantized: Quantized, codec: Codec, rows: int, columns: int) -> Quantized:
    def cut(tensor: Tensor, shape: tuple[int, int]) -> Tensor:
        return tensor[: shape[0], : shape[1]].cpu().contiguous()

    groups = codec.scale_shape(rows, columns)
    zero_point = None if quantized.zero_point is None else cut(quantized.zero_point, groups)
    codes = cut(quantized.codes, codec.codes_shape(rows, columns))
    return Quantized(codes, cut(quantized.scale, groups), zero_point, quantized.global_scale)


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    return one.flatten().view(torch.uint8).equal(other.flatten().view(torch.uint8))
