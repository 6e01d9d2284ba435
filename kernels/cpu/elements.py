"""Number formats on SIMD vectors: all that the CPU kernels know about elements and scales."""

import math
from collections.abc import Sequence

from mqtui_kernels.codec import GRIDS, Codec, Grid, ScaleType
from mqtui_kernels.cpu.simd import F16, F32, I8, I16, I32, I64, LANES, Array, Type, Value, full, lane_indices

STORAGE: dict[ScaleType, Type] = {"bf16": I16, "fp16": F16, "fp32": F32, "e4m3": I8, "e8m0": I8}

# Adding this to a small whole number leaves it, in two's complement, in the sum's low bits.
_INTEGER_MAGIC = 1.5 * 2.0**23


def floor_power_of_two(x: Value) -> Value:
    return (x.view(I32) & 0x7F800000).view(F32)


def add_to_bits(x: Value, amount: Value | int) -> Value:
    return (x.view(I32) + amount).view(F32)


def round_to_grid(x: Value, grid: Grid, *, is_magnitude: bool = False) -> Value:
    """The nearest value of the grid, clamped, ties to even. A zero may lose its sign."""
    if grid.is_table:
        return _look_up(x, grid.midpoints, grid.levels)
    x = x.min(grid.highest) if is_magnitude else x.clamp(grid.lowest, grid.highest)
    if grid.is_integer:
        return x.round()
    # Beside a number 2^23 grid spacings large, fp32 addition itself does the rounding.
    binade = floor_power_of_two(x).max(2.0**grid.min_exponent)
    magic = _INTEGER_MAGIC * 2.0**-grid.mantissa_bits
    return binade.multiply_add(-magic, binade.multiply_add(magic, x))


def clamp_magnitude(x: Value, least: float, most: float) -> Value:
    magnitude = abs(x).clamp(least, most)
    return (-magnitude).where(x < 0, magnitude)


def integer_bits(x: Value, offset: int = 0) -> Value:
    """Whole numbers plus `offset`, in the low 16 bits of int32 lanes."""
    return (x + (_INTEGER_MAGIC + offset)).view(I32)


def widen(stored: Value, kind: ScaleType) -> Value:
    """Weights or scales as fp32."""
    if kind == "bf16":
        return (stored.to(I32) << 16).view(F32)
    if kind == "e4m3":
        return _from_minifloat(stored.to(I32), GRIDS["e4m3"])
    if kind == "e8m0":
        return (stored.to(I32) << 23).view(F32).max(2.0**-127)
    return stored.to(F32)


def narrow(x: Value, kind: ScaleType) -> Value:
    """The inverse of `widen`: to nearest even, but downwards for e8m0."""
    if kind == "bf16":
        bits = x.view(I32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).where(x.equals(x), 0x7FC0).to(I16)
    if kind == "e4m3":
        return _to_minifloat(round_to_grid(x, GRIDS["e4m3"]), x, GRIDS["e4m3"]).to(I8)
    if kind == "e8m0":
        return (x.view(I32) >> 23).to(I8)
    return x.to(STORAGE[kind])


def round_scale(scale: Value, codec: Codec) -> Value:
    """A scale that the codec can store, still in fp32."""
    if codec.grid.is_table:  # a search may turn a table over
        scale = clamp_magnitude(scale, codec.min_scale, codec.max_scale)
    else:
        scale = scale.clamp(codec.min_scale, codec.max_scale)
    if codec.scale_type == "e4m3":
        return round_to_grid(scale, GRIDS["e4m3"])
    return widen(narrow(scale, codec.scale_type), codec.scale_type)


def store_codes(codes: Array, position: Value, values: Value, signs: Value, codec: Codec) -> None:
    """Pack grid values into bytes, starting at the `position`-th element. Floats take the sign of `signs`."""
    grid = codec.grid
    if grid.is_table:
        fields = integer_bits(_look_up(values, grid.midpoints, range(len(grid.levels))))
    elif grid.is_integer:
        fields = integer_bits(values, codec.code_offset)
    else:
        fields = _to_minifloat(values, signs, grid)
    if codec.code_bits == 8:
        codes.store(position, fields.to(I8))
    elif codec.code_bits == 4:
        pairs = (fields & 0xF).view(I64)  # the odd column's field moves from bit 32 to bit 4
        codes.store(position >> 1, (pairs | pairs >> 28).to(I8))
    else:
        codes.store((position >> 3) * codec.code_bits, _to_stream(fields, codec.code_bits))


def load_codes(codes: Array, position: Value, codec: Codec) -> Value:
    """The inverse of `store_codes`."""
    if codec.code_bits == 8:
        fields = codes.load(position).to(I32, signed=codec.grid.is_integer and not codec.packed)
    elif codec.code_bits == 4:
        pairs = codes.load(position >> 1, LANES // 2).to(I64)
        fields = (pairs | pairs << 28).view(I32) & 0xF
    else:
        stream = codes.load((position >> 3) * codec.code_bits, LANES // 8 * codec.code_bits)
        fields = _from_stream(stream, codec.code_bits)
    if levels := codec.grid.levels:
        return _look_up(fields.to(F32), [index + 0.5 for index in range(len(levels) - 1)], levels)
    return (
        (fields - codec.code_offset).to(F32) if codec.grid.is_integer else _from_minifloat(fields, codec.grid)
    )


def _look_up(x: Value, bounds: Sequence[float], results: Sequence[float]) -> Value:
    """The result for the interval in which `x` lies, by a tree of selections."""
    if not (half := len(results) // 2):
        return full(float(results[0]))
    lower, upper = _look_up(x, bounds[: half - 1], results[:half]), _look_up(x, bounds[half:], results[half:])
    return upper.where(x > bounds[half - 1], lower)


def _to_stream(fields: Value, bits: int) -> Value:
    """Neighbours are joined until each int64 holds eight fields, which are `bits` whole bytes."""
    joined = (fields & ((1 << bits) - 1)).to(I64)
    for count in (1, 2, 4):
        even, odd = (joined.shuffle(range(first, LANES // count, 2)) for first in (0, 1))
        joined = even | odd << (count * bits)
    return joined.view(I8).shuffle([byte for byte in range(LANES) if byte % 8 < bits])


def _from_stream(stream: Value, bits: int) -> Value:
    """Each lane takes the bytes in which its field lies, and shifts that down."""
    last = LANES // 8 * bits - 1
    windows = stream.shuffle([min(lane * bits // 8 + byte, last) for lane in range(LANES) for byte in (0, 1)])
    return windows.view(I16).to(I32) >> ((lane_indices() * bits) & 7) & ((1 << bits) - 1)


def _to_minifloat(values: Value, signs: Value, grid: Grid) -> Value:
    magnitude = abs(values)
    normal = (magnitude.view(I32) >> (23 - grid.mantissa_bits)) - grid.bias_difference
    subnormal = integer_bits(magnitude * (1 / grid.smallest)) & 0xFF
    sign = signs.view(I32) >> 31 << (grid.bits - 1)
    return subnormal.where(magnitude < 2.0**grid.min_exponent, normal) | sign


def _from_minifloat(fields: Value, grid: Grid) -> Value:
    code = fields & ((1 << (grid.bits - 1)) - 1)
    normal = ((code + grid.bias_difference) << (23 - grid.mantissa_bits)).view(F32)
    magnitude = (code.to(F32) * grid.smallest).where(code < (1 << grid.mantissa_bits), normal)
    if grid.has_nan:
        magnitude = full(math.nan).where(magnitude > grid.highest, magnitude)
    return (magnitude.view(I32) | fields >> (grid.bits - 1) << 31).view(F32)
