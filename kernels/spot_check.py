"""Validate a corner of a back end's result against the reference, computed on the CPU.

Groups are quantized independently, so a corner of a matrix can be checked without the rest.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mqtui_kernels.codec import Codec, Encoded, EncodedStack, Quantized
from mqtui_kernels.elements import round_to_grid
from mqtui_kernels.ldlq import Panel, RoundedPanel
from mqtui_kernels.reference import ReferenceBackend, codes_under

_ROWS, _COLUMNS = 8, 512
# A search may settle a near tie otherwise than the reference. Measured differences are below 0.5%.
_SEARCH_TOLERANCE = 1.02
# Where a column has over this many times the median importance, as massive activations give it, the last bit
# of a scale decides most of the error. A search then only has to beat plain rounding.
_MOST_UNEVEN_IMPORTANCE = 1e4
_SUM_TOLERANCE = 1e-3
_FEEDBACK_TOLERANCE = 1e-4  # of the sum of a target's terms, which a kernel may add in any order

_reference = ReferenceBackend()


def sample_weight(codec: Codec, dtype: torch.dtype) -> Tensor:
    """A matrix no larger than the check: heavy-tailed, with rows that differ in size, as real ones do."""
    noise = torch.randn(3, *_corner_shape(codec), generator=torch.Generator().manual_seed(0))
    return (0.02 * noise[0] * (0.3 * noise[1] + 0.5 * noise[2, :, :1]).exp()).to(dtype)


def encoding_fault(stack: EncodedStack, weights: Tensor, codec: Codec, **options: Any) -> str | None:
    """What is wrong with the first or the last matrix that `Backend.encode_many` gave for these options."""
    ends = {0, len(weights) - 1}
    return next(filter(None, (_matrix_fault(stack[at], weights[at], codec, **options) for at in ends)), None)


def _matrix_fault(
    encoded: Encoded,
    weight: Tensor,
    codec: Codec,
    *,
    n_candidates: int = 1,
    importance: Tensor | None = None,
    tensor_scale: float | None = None,
    measure: bool = True,
) -> str | None:
    rows, columns = map(min, weight.shape, _corner_shape(codec))
    corner, found = weight[:rows, :columns].cpu(), _corner(encoded.quantized, codec, rows, columns)
    importance = None if importance is None else importance[:columns].cpu()
    is_uneven = importance is not None and importance.max() > _MOST_UNEVEN_IMPORTANCE * importance.median()
    expected = _reference.encode(
        corner,
        codec,
        n_candidates=1 if is_uneven else n_candidates,
        importance=importance,
        global_scale=found.global_scale,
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
    elif not error(found, importance) <= _SEARCH_TOLERANCE * error(expected, importance):
        return "worse scales"
    if measure and corner.shape == weight.shape:
        sums = (encoded.squared_error, error(found)), (encoded.squared_norm, corner.double().square().sum())
        if not all(math.isclose(*pair, rel_tol=_SUM_TOLERANCE) for pair in sums):
            return "a wrong measure of the error"
    return None


def decoding_fault(decoded: Tensor, quantized: Quantized, codec: Codec) -> str | None:
    rows, columns = map(min, decoded.shape, _corner_shape(codec))
    expected = _reference.decode(_corner(quantized, codec, rows, columns), codec, columns, decoded.dtype)
    agrees = torch.allclose(decoded[:rows, :columns].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    return None if agrees else "wrong decoded weights"


def rounding_fault(rounded: RoundedPanel, panel: Panel) -> str | None:
    """What is wrong with a kernel's last rows. With `output_factor`, those are a whole block.

    One near tie that falls the other way changes all that is rounded after it. So each value is compared
    with the target that the kernel's own earlier errors give.
    """
    height = panel.weights.shape[2]
    if panel.output_factor is None:
        rows = slice(max(0, height - _ROWS), height)
        output_factor = torch.zeros(rows.stop - rows.start, rows.stop - rows.start)
    else:
        rows = slice(height - 1 - (height - 1) % panel.output_factor.shape[2], height)
        output_factor = panel.output_factor[-1, rows, : height - rows.start].cpu().tril(-1)
    grids = panel.of_columns(panel.scales), panel.of_columns(panel.zeros)
    values, errors, weights, accumulated, scales, zeros = (
        tensor[-1, :, rows].cpu() for tensor in (*rounded, panel.weights, panel.accumulated, *grids)
    )
    stored, input_factor = (values - zeros) * scales, panel.input_factor[-1].cpu().tril(-1)
    wanted = weights + (weights - stored) @ output_factor.T
    terms = weights.abs() + (weights - stored).abs() @ output_factor.abs().T
    if not ((wanted - stored - errors).abs() <= _FEEDBACK_TOLERANCE * (terms + stored.abs())).all():
        return "wrong rounding errors"
    targets = (wanted + accumulated + input_factor @ errors) / scales + zeros
    terms = (terms + accumulated.abs() + input_factor.abs() @ errors.abs()) / scales.abs() + zeros.abs()
    low, high = (
        round_to_grid(targets + sign * _FEEDBACK_TOLERANCE * terms, panel.element) for sign in (-1, 1)
    )
    on_grid = values == round_to_grid(values, panel.element)
    return None if (on_grid & (low <= values) & (values <= high)).all() else "wrong codes"


def _corner_shape(codec: Codec) -> tuple[int, int]:
    """Whole groups, whose codes fill whole words."""
    unit = math.lcm(codec.group_size, 32)
    return max(_ROWS, codec.block_rows), math.ceil(_COLUMNS / unit) * unit


def _corner(quantized: Quantized, codec: Codec, rows: int, columns: int) -> Quantized:
    def cut(tensor: Tensor, shape: tuple[int, int]) -> Tensor:
        return tensor[: shape[0], : shape[1]].cpu().contiguous()

    groups = codec.scale_shape(rows, columns)
    zero_point = None if quantized.zero_point is None else cut(quantized.zero_point, groups)
    codes = cut(quantized.codes, codec.codes_shape(rows, columns))
    return Quantized(codes, cut(quantized.scale, groups), zero_point, quantized.global_scale)


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    return one.flatten().view(torch.uint8).equal(other.flatten().view(torch.uint8))
