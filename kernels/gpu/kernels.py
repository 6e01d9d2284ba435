"""The Triton kernels. They follow `reference.py` step by step, and read each weight from memory once.

A program takes a tile [groups, width], a group to a row. A group longer than the tile is walked in chunks,
which later passes find in the cache. What belongs to a whole group is a column vector [groups, 1].
"""

# Triton gives annotations its own meaning, and checks these functions' types when it compiles them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from mqtui_kernels.gpu.elements import (
    bits,
    clamp,
    floor_power_of_two,
    from_bits,
    integer_bits,
    narrow,
    pack,
    round_scale,
    round_to_grid,
    unpack,
    widen,
)
from mqtui_kernels.gpu.super_blocks import scale_and_offset

# Each kernel takes a `Variant` as V. `/` is approximate on NVIDIA, so whatever is stored uses `div_rn`.
# Triton 3.6 passes V's strings and objects on only under a name declared `tl.constexpr`.


@triton.jit(do_not_specialize=["n_groups"])
def encode(
    weight_ptr,
    importance_ptr,
    moves_ptr,
    global_scales_ptr,
    codes_ptr,
    scale_ptr,
    zero_ptr,
    sums_ptr,
    n_groups,
    columns,
    tensor_scale,
    V: tl.constexpr,
):
    """Search, round and pack. A program's sums are its squared error, its squared norm and their unit.

    A super-block's scales are read, since `super_blocks.choose_records` has chosen them.
    """
    SCALE_TYPE: tl.constexpr = V.codec.scale_type
    CODEC: tl.constexpr = V.codec
    matrix = tl.program_id(1).to(tl.int64)
    live = _groups(V) < n_groups
    group = matrix * n_groups + _groups(V)
    global_scale = tl.load(global_scales_ptr + matrix)
    head = _read(weight_ptr, group, live, columns, 0, V)
    source = (weight_ptr, group, live, columns, head)

    low, high = _bounds(source, V)
    if V.has_super_blocks:
        step, shift = scale_and_offset(scale_ptr, group, live, CODEC)
        zero = tl.div_rn(shift, step)
    else:
        scale, zero = _plain_scale(low, high, global_scale, CODEC)
        if V.n_moves > 0:
            scale, zero = _search(source, importance_ptr, moves_ptr, low, high, scale, zero, global_scale, V)
        scale = tl.where(tensor_scale > 0, tensor_scale, scale)
        scale = _signed(scale, low, high, CODEC)
        tl.store(scale_ptr + group, narrow(scale, SCALE_TYPE), live)
        if not CODEC.symmetric:
            tl.store(zero_ptr + group, integer_bits(zero, 0).to(tl.int8), live)
        step, shift = tl.div_rn(scale, global_scale), zero

    # Squares are taken in units near the tile's magnitude, so that they stay within fp32's range.
    unit = clamp(floor_power_of_two(tl.max(tl.maximum(high, -low))), CODEC.least_unit, 2.0**126)
    per_unit = tl.div_rn(1.0, unit)
    error, norm = 0.0, 0.0
    for chunk in range(V.n_chunks):
        x = _chunk(source, chunk, V)
        values = _round(tl.div_rn(x, step), zero, CODEC)
        offsets, inside = _code_offsets(group, live, columns, chunk, V)
        tl.store(codes_ptr + offsets, pack(values, x, CODEC), inside)
        residual = (x - _scaled(values, step, shift, CODEC)) * per_unit
        if CODEC.grid.is_table:  # which has no value for the zeros that fill a tile
            residual = tl.where(_offsets(group, live, columns, chunk, V, 1)[1], residual, 0.0)
        error += tl.sum(residual * residual)
        norm += tl.sum((x * per_unit) * (x * per_unit))
    sums_ptr += (matrix * tl.num_programs(0) + tl.program_id(0)) * 3
    tl.store(sums_ptr, error)
    tl.store(sums_ptr + 1, norm)
    tl.store(sums_ptr + 2, unit)


@triton.jit(do_not_specialize=["n_groups"])
def decode(codes_ptr, scale_ptr, zero_ptr, weight_ptr, n_groups, columns, global_scale, V: tl.constexpr):
    SCALE_TYPE: tl.constexpr = V.codec.scale_type
    FLOAT_TYPE: tl.constexpr = V.float_type
    CODEC: tl.constexpr = V.codec
    group = _groups(V)
    live = group < n_groups
    if V.has_super_blocks:
        step, shift = scale_and_offset(scale_ptr, group, live, CODEC)
    else:
        step = tl.div_rn(widen(tl.load(scale_ptr + group, live), SCALE_TYPE), global_scale)
        shift = tl.zeros_like(step)
        if not CODEC.symmetric:
            shift = tl.load(zero_ptr + group, live).to(tl.float32)
    chunk = tl.program_id(1)
    offsets, inside = _code_offsets(group, live, columns, chunk, V)
    values = unpack(tl.load(codes_ptr + offsets, inside, other=0), CODEC)
    offsets, inside = _offsets(group, live, columns, chunk, V, 1)
    tl.store(weight_ptr + offsets, narrow(_scaled(values, step, shift, CODEC), FLOAT_TYPE), inside)


@triton.jit
def _groups(V: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * V.tile_groups + tl.arange(0, V.tile_groups)[:, None]


@triton.jit
def _offsets(group, live, columns, chunk, V: tl.constexpr, PER_ITEM: tl.constexpr):
    """Where a chunk lies in an array that holds `PER_ITEM` weights an item, and which of it exists."""
    size: tl.constexpr = V.codec.group_size // PER_ITEM
    index = chunk * (V.tile_width // PER_ITEM) + tl.arange(0, V.tile_width // PER_ITEM)[None, :]
    if V.codec.block_rows == 1:
        offsets = group * size + index
    else:
        per_row = columns // V.codec.group_size
        row = group // per_row * V.codec.block_rows + index // size
        offsets = (row * per_row + group % per_row) * size + index % size
    return offsets, live & (index < size * V.codec.block_rows)


@triton.jit
def _code_offsets(group, live, columns, chunk, V: tl.constexpr):
    """Where the bytes of `pack` go."""
    BITS: tl.constexpr = V.codec.code_bits
    if BITS % 4 == 0:
        offsets, inside = _offsets(group, live, columns, chunk, V, 8 // BITS)
    else:
        offsets, inside = _offsets(group, live, columns, chunk, V, 1)
        offsets, inside = offsets // 8 * BITS + offsets % 8, inside & (offsets % 8 < BITS)
    return offsets, inside


@triton.jit
def _read(weight_ptr, group, live, columns, chunk, V: tl.constexpr):
    FLOAT_TYPE: tl.constexpr = V.float_type
    offsets, inside = _offsets(group, live, columns, chunk, V, 1)
    return widen(tl.load(weight_ptr + offsets, inside, other=0), FLOAT_TYPE)


@triton.jit
def _chunk(source, chunk, V: tl.constexpr):
    """A chunk of the weights in fp32. Groups that fit in one stay in registers."""
    weight_ptr, group, live, columns, x = source
    if V.n_chunks > 1:
        x = _read(weight_ptr, group, live, columns, chunk, V)
    return x


@triton.jit
def _importance(importance_ptr, source, chunk, V: tl.constexpr):
    _, group, _, columns, _ = source
    index = chunk * V.tile_width + tl.arange(0, V.tile_width)[None, :]
    first = group.to(tl.int32) % (columns // V.codec.group_size) * V.codec.group_size
    return tl.load(importance_ptr + first + index % V.codec.group_size)


@triton.jit
def _bounds(source, V: tl.constexpr):
    GROUPS: tl.constexpr = V.tile_groups
    low = tl.zeros((GROUPS, 1), tl.float32)
    high = low
    for chunk in range(V.n_chunks):
        x = _chunk(source, chunk, V)
        if V.codec.symmetric and not V.codec.signed_scales:  # only the largest magnitude matters
            x = tl.abs(x)
        else:
            low = tl.minimum(low, tl.min(x, 1, keep_dims=True))
        high = tl.maximum(high, tl.max(x, 1, keep_dims=True))
    return low, high


@triton.jit
def _signed(magnitude, low, high, CODEC: tl.constexpr):
    """Negative for the groups whose largest weight is positive, if the codec allows."""
    if CODEC.signed_scales:
        magnitude = tl.where(high > -low, -magnitude, magnitude)
    return magnitude


@triton.jit
def _round(target, zero, CODEC: tl.constexpr):
    GRID: tl.constexpr = CODEC.grid
    if CODEC.has_offsets or not CODEC.symmetric:
        target += zero
    return round_to_grid(target, GRID)


@triton.jit
def _scaled(values, step, shift, CODEC: tl.constexpr):
    """`shift` is the zero point, or the offset."""
    if not CODEC.symmetric:
        values -= shift
    values *= step
    if CODEC.has_offsets:
        values -= shift  # the product is exact, so fusing the two changes nothing
    return values


@triton.jit
def _plain_scale(low, high, global_scale, CODEC: tl.constexpr):
    GRID: tl.constexpr = CODEC.grid
    extent = tl.maximum(high, -low) if CODEC.symmetric else high * 0.5 - low * 0.5
    if CODEC.scale_type == "e8m0":
        exact = floor_power_of_two(from_bits(bits(extent) + (1 << 21))) * GRID.per_top_binade
    else:
        exact = tl.div_rn(extent, CODEC.qmax)
    scale = round_scale(exact * global_scale, CODEC)
    zero = tl.zeros_like(scale)
    if not CODEC.symmetric:
        zero = round_to_grid(GRID.lowest - tl.div_rn(low, tl.div_rn(scale, global_scale)), GRID)
    return scale, zero


@triton.jit
def _search(source, importance_ptr, moves_ptr, low, high, plain, plain_zero, global_scale, V: tl.constexpr):
    """The table of moves starts with a placeholder, in whose turn the plain scale is tried."""
    GRID: tl.constexpr = V.codec.grid
    CODEC: tl.constexpr = V.codec
    best_scale, best_zero, best_error = plain, plain_zero, tl.full(plain.shape, float("inf"), tl.float32)
    for turn in range(V.n_moves + 1):
        move = tl.load(moves_ptr + turn)
        moved = from_bits(bits(plain) + move) if V.search.stepped else plain * move
        scale = tl.where(turn > 0, round_scale(moved, CODEC), plain)
        inverse = _signed(global_scale / scale, low, high, CODEC)
        zero = plain_zero
        if not CODEC.symmetric:
            zero = tl.where(turn > 0, round_to_grid(-0.5 - (low + high) * 0.5 * inverse, GRID), zero)

        fitted, error = _attempt(source, importance_ptr, scale, inverse, zero, V)
        error *= (scale / plain) * (scale / plain)
        better = error < best_error
        best_scale = tl.where(better, fitted, best_scale)
        best_error = tl.where(better, error, best_error)
        if not CODEC.symmetric:
            best_zero = tl.where(better, zero, best_zero)
    return best_scale, best_zero


@triton.jit
def _attempt(source, importance_ptr, scale, inverse, zero, V: tl.constexpr):
    """The scale, refitted or not, and its error in squared steps."""
    CODEC: tl.constexpr = V.codec
    error, overlap, norm_of_values = tl.zeros_like(scale), tl.zeros_like(scale), tl.zeros_like(scale)
    for chunk in range(V.n_chunks):
        target = _chunk(source, chunk, V) * inverse
        values = _round(target, zero, CODEC) - zero
        residual = target - values
        weights = _importance(importance_ptr, source, chunk, V) if V.weighted else 1.0
        error += tl.sum(weights * residual * residual, 1, keep_dims=True)
        if V.search.refit:
            overlap += tl.sum(weights * values * residual, 1, keep_dims=True)
            norm_of_values += tl.sum(weights * values * values, 1, keep_dims=True)
    fitted = scale
    if V.search.refit:
        fitted = round_scale(scale + scale * (overlap / tl.maximum(norm_of_values, 2.0**-126)), CODEC)
        change = (fitted - scale) / scale
        error += change * (change * norm_of_values - 2 * overlap)  # Σ (residual − change × values)²
    return fitted, error
