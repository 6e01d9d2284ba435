"""The reference for scales that are themselves quantized, as in ggml's K types: see `codec.SuperBlock`.

They are chosen in four steps, of which plain rounding takes only the second:

1. Each group tries the search's moves, refits each by least squares, and keeps the best scale and offset.
2. The super-block's FP16 scales are chosen so that rounding those to multipliers costs least.
3. Each group tries the multipliers next to the rounded ones.
4. The FP16 scales are refitted to all codes by least squares.

A matrix is viewed as [N, super-blocks, groups, group_size], so that what belongs to a group or to a
super-block broadcasts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui_kernels.codec import SUPER_BLOCK_SIZE, Codec
from mqtui_kernels.elements import round_to_grid
from mqtui_kernels.search import REFIT_DAMPENING, TINY, SuperBlockSearch

Rounding = Callable[[Tensor], Tensor]


class _Sums(NamedTuple):
    """Weighted sums over codes q and residuals r = x − (scale × q − offset).

    While the codes stay, they give the squared error under any other scale and offset.
    """

    rr: Tensor
    rq: Tensor
    qq: Tensor
    r: Tensor
    q: Tensor
    weight: Tensor

    def mean_code(self) -> Tensor:
        return self.q / self.weight.clamp(min=TINY)

    def curvature(self) -> Tensor:
        """What a change of the scale costs, by its square, if the offset follows it."""
        return self.qq - self.q * self.mean_code()

    def refit(
        self, scale: Tensor, offset: Tensor, round_scale: Rounding, round_offset: Rounding
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The least-squares scale and offset, and how much they add to the error."""
        slope = self.rq - self.r * self.mean_code()
        new_scale = round_scale(scale + slope / (self.curvature() + REFIT_DAMPENING * self.qq + TINY))
        a = new_scale - scale
        new_offset = round_offset(offset + (a * self.q - self.r) / self.weight.clamp(min=TINY))
        b = new_offset - offset
        change = a * (a * self.qq - 2 * self.rq) + b * (b * self.weight + 2 * (self.r - a * self.q))
        return new_scale, new_offset, change


def expand(records: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset, fp32 [N, groups]."""
    records = records.unflatten(1, (-1, codec.record_bytes))
    super_scales = records[..., :4].contiguous().view(torch.float16).float()
    products = super_scales[..., None] * records[..., 4:].unflatten(2, (2, -1))
    return products[:, :, 0].flatten(1), products[:, :, 1].flatten(1)


def choose_records(
    weight: Tensor, importance: Tensor | None, codec: Codec, search: SuperBlockSearch
) -> Tensor:
    """The stored scales of an fp32 matrix [N, K]."""
    assert codec.super_block
    lowest, highest = codec.super_block.lowest, codec.super_block.highest
    shape = weight.shape[1] // SUPER_BLOCK_SIZE, codec.groups_per_super_block, codec.group_size
    x, weights = weight.unflatten(1, shape), 1.0 if importance is None else importance.view(shape)
    per_group, per_block = (partial(torch.sum, dim=dim, keepdim=True) for dim in (3, 2))
    total_weight = per_group(weights * torch.ones_like(x[:1]))

    def measure(scale: Tensor, offset: Tensor) -> _Sums:
        inverse = 1 / scale
        target = x * inverse + offset * inverse
        q = round_to_grid(target, codec.element)
        r = target - q
        rr, rq, qq, r, q = (per_group(weights * each) for each in (r * r, r * q, q * q, r, q))
        if not codec.has_offsets:
            r, q = torch.zeros_like(r), torch.zeros_like(q)
        return _Sums(rr * scale * scale, rq * scale, qq, r * scale, q, total_weight)

    def scale_multiplier(scale: Tensor, super_scale: Tensor, move: float = 0) -> Tensor:
        multiplier = ((scale / super_scale).round() + move).clamp(lowest, highest)
        return multiplier.where(multiplier != 0, 1.0)  # error feedback divides by the scale

    def offset_multiplier(offset: Tensor, super_offset: Tensor, move: float = 0) -> Tensor:
        return ((offset / super_offset).round() + move).clamp(0, highest) if codec.has_offsets else zeros

    def in_range(scale: Tensor, most: float = codec.max_scale * highest) -> Tensor:
        if codec.has_offsets:
            return scale.clamp(codec.min_scale, most)
        magnitude = scale.abs().clamp(codec.min_scale, most)
        return torch.where(scale < 0, -magnitude, magnitude)

    def to_fp16(scale: Tensor) -> Tensor:
        return in_range(scale, codec.max_scale).half().float()

    def choose_super_scale(wanted: Tensor, cost: Tensor, multiplier: Callable[..., Tensor]) -> Tensor:
        extreme = _extreme(wanted.amin(2, keepdim=True), wanted.amax(2, keepdim=True))
        plain = extreme / extreme.new_full((), lowest or highest)
        best = _Best(to_fp16(plain))
        for ratio in search.super_ratios:
            tried = to_fp16(plain * ratio)
            best.offer(per_block(cost * (multiplier(wanted, tried) * tried - wanted) ** 2), tried)
        return best.values[0]

    low, high = x.amin(3, keepdim=True).clamp(max=0), x.amax(3, keepdim=True).clamp(min=0)
    zeros, grid = torch.zeros_like(low), codec.grid
    if codec.has_offsets:
        plain, offset = in_range((high - low) / low.new_full((), grid.highest)), -low
    else:
        plain, offset = in_range(_extreme(low, high) / low.new_full((), grid.lowest)), zeros
    best = _Best(plain, offset, zeros, zeros)
    for ratio, shift in search.moves:
        scale = plain * ratio
        if codec.has_offsets:  # the middle of the group's range goes near the middle of the grid
            offset = scale * (grid.half_range + shift) - (low + high) * 0.5
        sums = measure(scale, offset)
        *fitted, change = sums.refit(scale, offset, in_range, partial(torch.clamp, min=0))
        best.offer(sums.rr + change, *fitted, sums.curvature(), sums.mean_code())
    scale, offset, curvature, mean_code = best.values

    def offset_under(multiplier: Tensor) -> Tensor:
        return (offset + (multiplier * super_scale - scale) * mean_code).clamp(min=0)

    super_scale, super_offset = choose_super_scale(scale, curvature, scale_multiplier), zeros[:, :, :1]
    m = scale_multiplier(scale, super_scale)
    if codec.has_offsets:
        super_offset = choose_super_scale(offset_under(m), total_weight, offset_multiplier)

    best = _Best(m, offset_multiplier(offset_under(m), super_offset), *[zeros] * 6)
    for scale_move, offset_move in search.neighbours:
        m = scale_multiplier(scale, super_scale, scale_move)
        n = offset_multiplier(offset_under(m), super_offset, offset_move)
        sums = measure(m * super_scale, n * super_offset)
        best.offer(sums.rr, m, n, *sums)
    m, n, *kept = best.values

    # To its FP16 scales, a super-block is one group with the codes m × q, whose offset counts n times.
    factors = torch.ones_like(m), m, m * m, n, m * n, n * n
    sums = _Sums(*(per_block(total * factor) for total, factor in zip(kept, factors, strict=True)))
    *fitted, change = sums.refit(super_scale, super_offset, to_fp16, to_fp16 if codec.has_offsets else abs)
    super_scales = torch.cat(fitted, 3).where(change < 0, torch.cat([super_scale, super_offset], 3))
    fields = super_scales.half().view(torch.int8), m.to(torch.int8), n.to(torch.int8)
    return torch.cat([field.flatten(2) for field in fields], 2).flatten(1)


class _Best:
    """The values offered with the least error, or else the first ones. An error that overflows never wins."""

    def __init__(self, *values: Tensor) -> None:
        self.values, self._error = values, torch.full_like(values[0], torch.inf)

    def offer(self, error: Tensor, *values: Tensor) -> None:
        better = error < self._error
        self._error = error.where(better, self._error)
        self.values = tuple(new.where(better, old) for new, old in zip(values, self.values, strict=True))


def _extreme(low: Tensor, high: Tensor) -> Tensor:
    return high.where(high > -low, low)
