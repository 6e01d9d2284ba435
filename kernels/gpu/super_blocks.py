"""Choose super-blocks' scales in Triton, step by step as `kernels/super_blocks.py` does.

A program keeps a tile [super-blocks, groups, group_size] in registers. Sums travel as that file's tuple.
"""

# Triton gives annotations its own meaning, and checks these functions' types when it compiles them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from dataclasses import dataclass

import triton
import triton.language as tl

from mqtui_kernels import search
from mqtui_kernels.backends import source_digest
from mqtui_kernels.codec import SUPER_BLOCK_SIZE, Codec, ScaleType
from mqtui_kernels.gpu.elements import clamp, clamp_magnitude, integer_bits, round_to_grid, widen

SIZE = tl.constexpr(SUPER_BLOCK_SIZE)
TINY = tl.constexpr(search.TINY)
REFIT_DAMPENING = tl.constexpr(search.REFIT_DAMPENING)


@dataclass(frozen=True)
class SuperBlockVariant:
    """What the kernel is compiled for."""

    codec: Codec
    float_type: ScaleType
    weighted: bool
    n_moves: int
    n_super_ratios: int
    n_neighbours: int
    tile_blocks: int = 4  # 8 weights a thread, which is one 128-bit load of bf16
    n_warps: int = 4
    source: str = source_digest()


@triton.jit
def scale_and_offset(records_ptr, group, live, CODEC: tl.constexpr):
    GROUPS: tl.constexpr = CODEC.groups_per_super_block
    record_ptr = records_ptr + group // GROUPS * CODEC.record_bytes
    halves_ptr, own_ptr = record_ptr.to(tl.pointer_type(tl.float16)), record_ptr + 4 + group % GROUPS
    scale = tl.load(halves_ptr, live, other=1.0).to(tl.float32) * tl.load(own_ptr, live, other=1).to(
        tl.float32
    )
    offset = tl.load(halves_ptr + 1, live, other=0.0).to(tl.float32)
    return scale, offset * tl.load(own_ptr + GROUPS, live, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["n_blocks", "blocks_per_row"])
def choose_records(
    weight_ptr, importance_ptr, table_ptr, records_ptr, n_blocks, blocks_per_row, V: tl.constexpr
):
    FLOAT_TYPE: tl.constexpr = V.float_type
    CODEC: tl.constexpr = V.codec
    GROUPS: tl.constexpr = CODEC.groups_per_super_block
    GROUP_SIZE: tl.constexpr = CODEC.group_size
    BLOCKS: tl.constexpr = V.tile_blocks
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    group, live = tl.arange(0, GROUPS)[None, :, None], block < n_blocks
    within = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, None, :]
    x = widen(tl.load(weight_ptr + block * SIZE + within, live, other=0), FLOAT_TYPE)
    weights = tl.full(x.shape, 1.0, tl.float32)
    if V.weighted:
        weights = tl.load(importance_ptr + block % blocks_per_row * SIZE + within)
    weight = tl.sum(weights, 2, keep_dims=True)

    wanted = _search_groups(x, weights, weight, table_ptr, V)
    scale, _, curvature, _ = wanted
    table_ptr += 2 * V.n_moves
    super_scale = _choose_super_scale(scale, curvature, table_ptr, False, V)
    super_offset = tl.zeros_like(super_scale)
    m = _multiplier(scale, super_scale, 0.0, False, CODEC)
    n = tl.zeros_like(m)
    if CODEC.has_offsets:
        offset = _offset_under(m * super_scale, wanted)
        super_offset = _choose_super_scale(offset, weight, table_ptr, True, V)
        n = _multiplier(offset, super_offset, 0.0, True, CODEC)

    if V.n_neighbours > 0:
        table_ptr += V.n_super_ratios
        rr = tl.full(m.shape, float("inf"), tl.float32)
        rq, qq, r, q = tl.zeros_like(m), tl.zeros_like(m), tl.zeros_like(m), tl.zeros_like(m)
        for turn in range(V.n_neighbours):
            tried_m = _multiplier(scale, super_scale, tl.load(table_ptr + 2 * turn), False, CODEC)
            tried_n = n
            if CODEC.has_offsets:
                move = tl.load(table_ptr + 2 * turn + 1)
                tried_n = _multiplier(
                    _offset_under(tried_m * super_scale, wanted), super_offset, move, True, CODEC
                )
            sums = _measure(x, weights, weight, tried_m * super_scale, tried_n * super_offset, CODEC)
            better = sums[0] < rr
            m, n = tl.where(better, tried_m, m), tl.where(better, tried_n, n)
            rr, rq, qq = (
                tl.where(better, sums[0], rr),
                tl.where(better, sums[1], rq),
                tl.where(better, sums[2], qq),
            )
            r, q = tl.where(better, sums[3], r), tl.where(better, sums[4], q)
        totals = (
            rr,
            _total(m * rq),
            _total(m * m * qq),
            _total(n * r),
            _total(m * n * q),
            _total(n * n * weight),
        )
        new_scale, new_offset, change = _refit(totals, super_scale, super_offset, True, CODEC)
        super_scale = tl.where(change < 0, new_scale, super_scale)
        super_offset = tl.where(change < 0, new_offset, super_offset)

    record_ptr = records_ptr + block * CODEC.record_bytes
    halves_ptr = record_ptr.to(tl.pointer_type(tl.float16))
    tl.store(halves_ptr, super_scale.to(tl.float16), live)
    tl.store(halves_ptr + 1, super_offset.to(tl.float16), live)
    tl.store(record_ptr + 4 + group, integer_bits(m, 0).to(tl.int8), live)
    tl.store(record_ptr + 4 + GROUPS + group, integer_bits(n, 0).to(tl.int8), live)


@triton.jit
def _search_groups(x, weights, weight, moves_ptr, V: tl.constexpr):
    """Each group's best scale and offset, with their curvature and mean code."""
    CODEC: tl.constexpr = V.codec
    GRID: tl.constexpr = CODEC.grid
    low, high = tl.minimum(tl.min(x, 2, keep_dims=True), 0.0), tl.maximum(tl.max(x, 2, keep_dims=True), 0.0)
    if CODEC.has_offsets:
        plain, offset = tl.div_rn(high - low, GRID.highest), -low
    else:
        plain, offset = tl.div_rn(_extreme(low, high), GRID.lowest), tl.zeros_like(low)
    plain = _in_range(plain, False, CODEC)
    scale, error = plain, tl.full(plain.shape, float("inf"), tl.float32)
    curvature, mean_code = tl.zeros_like(plain), tl.zeros_like(plain)
    for turn in range(V.n_moves):
        tried, tried_offset = plain * tl.load(moves_ptr + 2 * turn), tl.zeros_like(plain)
        if CODEC.has_offsets:
            tried_offset = tried * (tl.load(moves_ptr + 2 * turn + 1) + GRID.half_range) - (low + high) * 0.5
        sums = _measure(x, weights, weight, tried, tried_offset, CODEC)
        fitted, fitted_offset, change = _refit(sums, tried, tried_offset, False, CODEC)
        better, mean = sums[0] + change < error, sums[4] / tl.maximum(weight, TINY)
        error = tl.where(better, sums[0] + change, error)
        scale, offset = tl.where(better, fitted, scale), tl.where(better, fitted_offset, offset)
        curvature = tl.where(better, sums[2] - sums[4] * mean, curvature)
        mean_code = tl.where(better, mean, mean_code)
    return scale, offset, curvature, mean_code


@triton.jit
def _choose_super_scale(wanted, cost, ratios_ptr, OF_OFFSETS: tl.constexpr, V: tl.constexpr):
    CODEC: tl.constexpr = V.codec
    LIMIT: tl.constexpr = CODEC.super_block.highest if CODEC.has_offsets else CODEC.super_block.lowest
    extreme = _extreme(tl.min(wanted, 1, keep_dims=True), tl.max(wanted, 1, keep_dims=True))
    plain = tl.div_rn(extreme, LIMIT * 1.0)
    best, least = _in_range(plain, True, CODEC), tl.full(plain.shape, float("inf"), tl.float32)
    for turn in range(V.n_super_ratios):
        tried = _in_range(plain * tl.load(ratios_ptr + turn), True, CODEC)
        miss = _multiplier(wanted, tried, 0.0, OF_OFFSETS, CODEC) * tried - wanted
        error = _total(cost * (miss * miss))
        better = error < least
        best, least = tl.where(better, tried, best), tl.where(better, error, least)
    return best


@triton.jit
def _measure(x, weights, weight, scale, offset, CODEC: tl.constexpr):
    GRID: tl.constexpr = CODEC.grid
    inverse = 1.0 / scale
    target = x * inverse + offset * inverse
    code = round_to_grid(target, GRID)
    residual = target - code
    rr = tl.sum(weights * residual * residual, 2, keep_dims=True)
    rq = tl.sum(weights * residual * code, 2, keep_dims=True)
    qq = tl.sum(weights * code * code, 2, keep_dims=True)
    r, q = tl.zeros_like(rr), tl.zeros_like(rr)
    if CODEC.has_offsets:
        r, q = tl.sum(weights * residual, 2, keep_dims=True), tl.sum(weights * code, 2, keep_dims=True)
    return rr * scale * scale, rq * scale, qq, r * scale, q, weight


@triton.jit
def _refit(sums, scale, offset, FP16: tl.constexpr, CODEC: tl.constexpr):
    _, rq, qq, r, q, weight = sums
    per_weight = 1.0 / tl.maximum(weight, TINY)
    mean_code = q * per_weight
    step = (rq - r * mean_code) / (qq - q * mean_code + qq * REFIT_DAMPENING + TINY)
    new_scale, new_offset = _in_range(scale + step, FP16, CODEC), offset
    a = new_scale - scale
    if CODEC.has_offsets:
        new_offset = tl.maximum(offset + (a * q - r) * per_weight, 0.0)
        if FP16:
            new_offset = _in_range(new_offset, True, CODEC)
    b = new_offset - offset
    return new_scale, new_offset, a * (a * qq - 2 * rq) + b * (b * weight + 2 * (r - a * q))


@triton.jit
def _offset_under(new_scale, wanted):
    scale, offset, _, mean_code = wanted
    return tl.maximum(offset + (new_scale - scale) * mean_code, 0.0)


@triton.jit
def _multiplier(wanted, super_scale, move, OF_OFFSETS: tl.constexpr, CODEC: tl.constexpr):
    rounded = (clamp(tl.div_rn(wanted, super_scale), -256.0, 256.0) + 1.5 * 2.0**23) - 1.5 * 2.0**23
    multiplier = clamp(rounded + move, CODEC.super_block.lowest * 1.0, CODEC.super_block.highest * 1.0)
    if not OF_OFFSETS:
        multiplier = tl.where(multiplier == 0, 1.0, multiplier)
    return multiplier


@triton.jit
def _in_range(scale, FP16: tl.constexpr, CODEC: tl.constexpr):
    """A group's scale that a multiplier can reach or, with `FP16`, a super-block's that can be stored."""
    MOST: tl.constexpr = CODEC.max_scale if FP16 else CODEC.max_scale * CODEC.super_block.highest
    if CODEC.has_offsets:
        scale = clamp(scale, CODEC.min_scale, MOST)
    else:
        scale = clamp_magnitude(scale, CODEC.min_scale, MOST)
    if FP16:
        scale = scale.to(tl.float16).to(tl.float32)
    return scale


@triton.jit
def _total(of_groups):
    return tl.sum(of_groups, 1, keep_dims=True)


@triton.jit
def _extreme(low, high):
    return tl.where(high > -low, high, low)
