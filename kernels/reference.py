"""The specification of every format, in plain torch. The compiled back ends are tested against it.

Encoding has three steps: `choose_scales`, `round_to_grid` and `pack`. All arithmetic is fp32. A matrix is
viewed as [blocks, block_rows, groups, group_size], so that what belongs to a group (its scale, its zero
point, its error) is [blocks, 1, groups, 1] and broadcasts.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mqtui_kernels.backends import Backend
from mqtui_kernels.checks import check_decode, check_encode
from mqtui_kernels.codec import Codec, Encoded, EncodedStack, NonFiniteError, Quantized
from mqtui_kernels.elements import floor_power_of_two, pack, round_to_grid, unpack
from mqtui_kernels.ldlq import Panel, RoundedPanel
from mqtui_kernels.search import Search, plan_search, plan_super_block_search
from mqtui_kernels.super_blocks import choose_records, expand

_WITHIN_GROUP = (1, 3)


class ReferenceBackend(Backend):
    name = "reference"

    def encode_many(
        self,
        weights: Tensor,
        codec: Codec,
        global_scales: Sequence[float],
        *,
        n_candidates: int = 1,
        importance: Tensor | None = None,
        tensor_scale: float | None = None,
        measure: bool = True,
    ) -> EncodedStack:
        check_encode(weights, codec, global_scales, importance, tensor_scale)
        if not weights.isfinite().all():
            raise NonFiniteError
        matrices = []
        for weight, global_scale in zip(weights.detach().float(), global_scales, strict=True):
            scale, zero_point = _stored_scales(
                weight, codec, n_candidates, importance, global_scale, tensor_scale
            )
            scales = Quantized(scale[:0], scale, zero_point, global_scale)
            values = _round_matrix(weight, scales, codec)
            sums = _sum_of_squares(weight - _scaled(values, scales, codec)), _sum_of_squares(weight)
            matrices.append(Encoded(replace(scales, codes=pack(values, codec)), *sums))
        return EncodedStack.of(matrices)

    def decode(self, quantized: Quantized, codec: Codec, columns: int, dtype: torch.dtype) -> Tensor:
        check_decode(quantized, codec, columns, dtype)
        return _scaled(unpack(quantized.codes, codec, columns), quantized, codec).to(dtype).contiguous()

    def round_panel(self, panel: Panel) -> RoundedPanel:
        if panel.output_factor is not None:
            return _two_sided_ldlq(panel, panel.output_factor)
        scales, zeros = panel.of_columns(panel.scales), panel.of_columns(panel.zeros)
        values, errors = torch.empty_like(scales), torch.empty_like(scales)
        targets = panel.weights + panel.accumulated
        for j in range(targets.shape[1]):
            target = targets[:, j] + (panel.input_factor[:, j, None, :j] @ errors[:, :j])[:, 0]
            values[:, j] = round_to_grid(target / scales[:, j] + zeros[:, j], panel.element)
            errors[:, j] = panel.weights[:, j] - (values[:, j] - zeros[:, j]) * scales[:, j]
        return RoundedPanel(values, errors)


def choose_scales(
    x: Tensor,
    codec: Codec,
    search: Search,
    importance: Tensor | None,
    global_scale: float,
    tensor_scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Each group's scale, which the codec can store, and its zero point."""
    low = x.amin(_WITHIN_GROUP, keepdim=True).clamp(max=0)
    high = x.amax(_WITHIN_GROUP, keepdim=True).clamp(min=0)
    sign = torch.where(high > -low, -1.0, 1.0) if codec.signed_scales else 1.0
    scale, zero = _plain_scale(low, high, codec, global_scale)
    if tensor_scale is not None:
        scale = torch.full_like(scale, tensor_scale)
    elif search.moves:
        weights = 1.0 if importance is None else _split(importance[None], 1, codec.group_size)
        scale, zero = _search(x * sign, weights, low, high, codec, global_scale, search)
    return scale * sign, zero


def steps_and_zeros(quantized: Quantized, codec: Codec) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point in fp32. An offset becomes a zero point that is no whole number."""
    if codec.super_block:
        steps, offsets = expand(quantized.scale, codec)
        return steps, offsets / steps
    steps = scale_values(quantized.scale, codec, quantized.global_scale)
    return steps, torch.zeros_like(steps) if quantized.zero_point is None else quantized.zero_point.float()


def codes_under(quantized: Quantized, weight: Tensor, codec: Codec) -> Tensor:
    """The codes that a weight rounds to under these scales and zero points."""
    return pack(_round_matrix(weight.detach().float(), quantized, codec), codec)


def scale_values(scale: Tensor, codec: Codec, global_scale: float = 1.0) -> Tensor:
    """Stored scales as fp32 multipliers."""
    if codec.scale_type == "e8m0":
        scale = (scale.int() << 23).view(torch.float32).clamp(min=2.0**-127)
    return _divide(scale.float(), global_scale)


def _stored_scales(
    weight: Tensor,
    codec: Codec,
    n_candidates: int,
    importance: Tensor | None,
    global_scale: float,
    tensor_scale: float | None,
) -> tuple[Tensor, Tensor | None]:
    """The `scale` and `zero_point` of a `Quantized`."""
    if codec.super_block:
        steps = plan_super_block_search(codec, n_candidates, importance is not None)
        return choose_records(weight, importance, codec, steps), None
    x = _split(weight, codec.block_rows, codec.group_size)
    search = plan_search(codec, n_candidates, importance is not None)
    scale, zero = choose_scales(x, codec, search, importance, global_scale, tensor_scale)
    return _store_scale(scale[:, 0, :, 0], codec), None if codec.symmetric else zero[:, 0, :, 0].to(
        torch.int8
    )


def _round_matrix(weight: Tensor, scales: Quantized, codec: Codec) -> Tensor:
    """The nearest grid values [N, K]. Adding a zero point of 0 would lose the sign of a float's −0."""
    step, zero = (each[:, None, :, None] for each in steps_and_zeros(scales, codec))
    target = _split(weight, codec.block_rows, codec.group_size) / step
    values = round_to_grid(target + zero if codec.grid.is_integer else target, codec.element)
    return _join(values, *weight.shape)


def _scaled(values: Tensor, scales: Quantized, codec: Codec) -> Tensor:
    """Grid values [N, K] as the weights that they stand for."""
    groups = _split(values, codec.block_rows, codec.group_size)
    if codec.super_block:
        step, offset = (each[:, None, :, None] for each in expand(scales.scale, codec))
        return _join(groups * step - offset if codec.has_offsets else groups * step, *values.shape)
    step, zero = (each[:, None, :, None] for each in steps_and_zeros(scales, codec))
    return _join((groups - zero) * step, *values.shape)


def _two_sided_ldlq(panel: Panel, output_factor: Tensor) -> RoundedPanel:
    """A weight depends on those above it and to its left, so a block's anti-diagonals are rounded in turn."""
    (_, width, height), feedback_rows = panel.weights.shape, output_factor.shape[2]

    def in_blocks(tensor: Tensor) -> Tensor:
        """[B, X, N] as [X, R, B, blocks]."""
        padded = pad(tensor, (0, -height % feedback_rows), value=1.0)
        result: Tensor = padded.unflatten(2, (-1, feedback_rows)).permute(1, 3, 0, 2)
        return result

    grids = panel.of_columns(panel.scales), panel.of_columns(panel.zeros)
    weights, accumulated, scales, zeros = map(in_blocks, (panel.weights, panel.accumulated, *grids))
    row_factor = (
        in_blocks(output_factor.mT).permute(2, 3, 1, 0).tril(-1).permute(2, 3, 0, 1)
    )  # [R, R, B, blocks]
    column_factor = panel.input_factor.tril(-1).permute(1, 2, 0)[..., None]  # [P, P, B, 1]
    values, deviations, errors = weights.new_zeros(3, *weights.shape)
    for diagonal in range(width + feedback_rows - 1):
        j = torch.arange(
            max(0, diagonal - feedback_rows + 1), min(diagonal + 1, width), device=weights.device
        )
        i = diagonal - j
        wanted = weights[j, i] + (row_factor[i] * deviations[j]).sum(1)
        target = wanted + accumulated[j, i] + (column_factor[j] * errors[:, i].transpose(0, 1)).sum(1)
        values[j, i] = value = round_to_grid(target / scales[j, i] + zeros[j, i], panel.element)
        stored = (value - zeros[j, i]) * scales[j, i]
        deviations[j, i], errors[j, i] = weights[j, i] - stored, wanted - stored
    return RoundedPanel(*(part.permute(2, 0, 3, 1).flatten(2)[..., :height] for part in (values, errors)))


def _plain_scale(low: Tensor, high: Tensor, codec: Codec, global_scale: float) -> tuple[Tensor, Tensor]:
    """compressed-tensors' scale and zero point for groups that span `low` ≤ 0 ≤ `high`."""
    grid = codec.grid
    extent = torch.maximum(-low, high) if codec.symmetric else high * 0.5 - low * 0.5
    if codec.scale_type == "e8m0":
        # Adding a quarter to the significand carries into the exponent from 1.75 up.
        exact = floor_power_of_two(_add_to_bits(extent, 1 << 21)) * grid.per_top_binade
    else:
        exact = _divide(extent, codec.qmax)
    scale = _round_scale(exact * global_scale, codec)
    if codec.symmetric:
        return scale, torch.zeros_like(scale)
    return scale, round_to_grid(grid.lowest - low / _divide(scale, global_scale), codec.element)


def _search(
    x: Tensor,
    weights: Tensor | float,
    low: Tensor,
    high: Tensor,
    codec: Codec,
    global_scale: float,
    search: Search,
) -> tuple[Tensor, Tensor]:
    """Each group's best scale and zero point. Plain rounding's go first, and only a lower error wins."""
    plain, zero = _plain_scale(low, high, codec, global_scale)

    def attempt(scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        target = x * (x.new_tensor(global_scale) / scale)  # as the kernels do, so that ties fall alike
        values = round_to_grid(target + zero, codec.element) - zero
        fitted = scale
        if search.refit:
            norm_of_values = _group_sum(weights * values * values).clamp(min=2.0**-126)
            correction = _group_sum(weights * values * (target - values)) / norm_of_values
            fitted = _round_scale(scale + scale * correction, codec)
            values = values * (fitted / scale)
        # In units of the plain scale, so that neither huge nor tiny weights leave fp32's range.
        return fitted, _group_sum(weights * (target - values) ** 2) * (scale / plain) ** 2

    best_zero = zero
    best_scale, best_error = attempt(plain, zero)
    for move in search.moves:
        scale = _round_scale(_add_to_bits(plain, int(move)) if search.stepped else plain * move, codec)
        if not codec.symmetric:  # the middle of the group's range goes to the middle of the grid
            zero = round_to_grid(-0.5 - (low + high) * 0.5 * (global_scale / scale), codec.element)
        fitted, error = attempt(scale, zero)
        better = error < best_error
        best_scale, best_zero = fitted.where(better, best_scale), zero.where(better, best_zero)
        best_error = error.where(better, best_error)
    return best_scale, best_zero


def _round_scale(scale: Tensor, codec: Codec) -> Tensor:
    """A scale that the codec can store, still in fp32."""
    magnitude = (scale.abs() if codec.grid.is_table else scale).clamp(codec.min_scale, codec.max_scale)
    scale = magnitude.copysign(scale) if codec.grid.is_table else magnitude  # a search may turn a table over
    return floor_power_of_two(scale) if codec.scale_type == "e8m0" else scale.to(codec.scale_dtype).float()


def _store_scale(scale: Tensor, codec: Codec) -> Tensor:
    return (scale.view(torch.int32) >> 23 if codec.scale_type == "e8m0" else scale).to(codec.scale_dtype)


def _split(matrix: Tensor, block_rows: int, group_size: int) -> Tensor:
    """[N, K] as [blocks, block_rows, groups, group_size]. Zeros fill partial groups and cost no error."""
    matrix = pad(matrix, (0, -matrix.shape[1] % group_size, 0, -matrix.shape[0] % block_rows))
    rows, columns = matrix.shape
    return matrix.reshape(rows // block_rows, block_rows, columns // group_size, group_size)


def _join(groups: Tensor, rows: int, columns: int) -> Tensor:
    return groups.flatten(2).flatten(0, 1)[:rows, :columns]


def _group_sum(x: Tensor) -> Tensor:
    return x.sum(_WITHIN_GROUP, keepdim=True)


def _sum_of_squares(x: Tensor) -> float:
    return float((x.cpu() if x.is_mps else x).double().square().sum())  # MPS has no float64


def _divide(x: Tensor, divisor: float) -> Tensor:
    """A true division. Given a Python number, torch on a GPU would multiply by its reciprocal."""
    return x / x.new_full((), divisor)


def _add_to_bits(x: Tensor, amount: int) -> Tensor:
    return (x.view(torch.int32) + amount).view(torch.float32)
