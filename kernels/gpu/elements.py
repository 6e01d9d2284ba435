"""Number formats in Triton: all that the GPU kernels know about elements and scales.

bf16 and 8-bit floats are converted with integer arithmetic. Triton's own casts are missing on some GPUs
(e4m3 before sm_89) and round wrongly in its interpreter, and these give the same bits everywhere.
"""

# Triton gives annotations its own meaning, and checks these functions' types when it compiles them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from mqtui_kernels.codec import GRIDS

E4M3 = tl.constexpr(GRIDS["e4m3"])


@triton.jit
def bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x):
    return x.to(tl.float32, bitcast=True)


@triton.jit
def floor_power_of_two(x):
    return from_bits(bits(x) & 0x7F800000)


@triton.jit
def clamp(x, lowest, highest):
    return tl.minimum(tl.maximum(x, lowest), highest)


@triton.jit
def clamp_magnitude(x, least, most):
    magnitude = clamp(tl.abs(x), least, most)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def round_to_grid(x, GRID: tl.constexpr):
    """The nearest value of the grid, clamped, ties to even. A zero loses its sign."""
    if GRID.is_table:
        nearest = tl.full(x.shape, GRID.lowest, tl.float32)
        for index in tl.static_range(1, 1 << GRID.bits):
            nearest = tl.where(x > GRID.midpoints[index - 1], GRID.levels[index], nearest)
    else:
        x = clamp(x, GRID.lowest, GRID.highest)
        # Beside a number 2^23 grid spacings large, fp32 addition itself does the rounding.
        magic = 1.5 * 2.0 ** (23 - GRID.mantissa_bits)
        if not GRID.is_integer:
            magic *= tl.maximum(floor_power_of_two(x), 2.0**GRID.min_exponent)
        nearest = (x + magic) - magic
    return nearest


@triton.jit
def integer_bits(x, OFFSET: tl.constexpr):
    """Whole numbers plus `OFFSET`, in the low 16 bits of an int32."""
    return bits(x + (1.5 * 2.0**23 + OFFSET))


@triton.jit
def to_minifloat(values, signs, GRID: tl.constexpr):
    magnitude = tl.abs(values)
    normal = (bits(magnitude) >> (23 - GRID.mantissa_bits)) - GRID.bias_difference
    subnormal = integer_bits(magnitude * (1 / GRID.smallest), 0) & 0xFF
    sign = (bits(signs) >> 31) & (1 << (GRID.bits - 1))
    return tl.where(magnitude < 2.0**GRID.min_exponent, subnormal, normal) | sign


@triton.jit
def from_minifloat(fields, GRID: tl.constexpr):
    code = fields & ((1 << (GRID.bits - 1)) - 1)
    normal = from_bits((code + GRID.bias_difference) << (23 - GRID.mantissa_bits))
    magnitude = tl.where(code < (1 << GRID.mantissa_bits), code.to(tl.float32) * GRID.smallest, normal)
    result = bits(magnitude) | ((fields >> (GRID.bits - 1)) << 31)
    if GRID.has_nan:
        result = tl.where(magnitude > GRID.highest, 0x7FC00000, result)
    return from_bits(result)


@triton.jit
def widen(stored, KIND: tl.constexpr):
    """Weights or scales as fp32. bf16 arrives as int16, and 8-bit floats as uint8."""
    GRID: tl.constexpr = E4M3.value
    if KIND == "bf16":
        x = from_bits(stored.to(tl.int32) << 16)
    elif KIND == "e4m3":
        x = from_minifloat(stored.to(tl.int32), GRID)
    elif KIND == "e8m0":
        x = from_bits(tl.maximum(stored.to(tl.int32) << 23, 1 << 22))  # byte 0 is the subnormal 2^-127
    else:
        x = stored.to(tl.float32)
    return x


@triton.jit
def narrow(x, KIND: tl.constexpr):
    """The inverse of `widen`: to nearest even, but downwards for e8m0."""
    GRID: tl.constexpr = E4M3.value
    if KIND == "bf16":
        word = tl.where(x == x, bits(x), 0x7FC00000)
        stored = ((word + 0x7FFF + ((word >> 16) & 1)) >> 16).to(tl.int16)
    elif KIND == "e4m3":
        stored = to_minifloat(round_to_grid(x, GRID), x, GRID).to(tl.uint8)
    elif KIND == "e8m0":
        stored = (bits(x) >> 23).to(tl.uint8)
    elif KIND == "fp16":
        stored = x.to(tl.float16)
    else:
        stored = x
    return stored


@triton.jit
def round_scale(scale, CODEC: tl.constexpr):
    """A scale that the codec can store, still in fp32."""
    SCALE_TYPE: tl.constexpr = CODEC.scale_type
    GRID: tl.constexpr = E4M3.value
    if CODEC.grid.is_table:  # a search may turn a table over
        scale = clamp_magnitude(scale, CODEC.min_scale, CODEC.max_scale)
    else:
        scale = clamp(scale, CODEC.min_scale, CODEC.max_scale)
    if SCALE_TYPE == "e4m3":
        scale = round_to_grid(scale, GRID)
    else:
        scale = widen(narrow(scale, SCALE_TYPE), SCALE_TYPE)
    return scale


@triton.jit
def regroup(fields, FROM_BITS: tl.constexpr, TO_BITS: tl.constexpr):
    """Join each eight fields into one number, and cut that into eight of another width."""
    octets = tl.reshape(
        fields.to(tl.int32) & ((1 << FROM_BITS) - 1), (fields.shape[0], fields.shape[1] // 8, 8)
    )
    places = tl.arange(0, 8).to(tl.int64)[None, None, :]
    joined = tl.sum(octets.to(tl.int64) << (places * FROM_BITS), 2, keep_dims=True)
    return tl.reshape((joined >> (places * TO_BITS)).to(tl.int32) & ((1 << TO_BITS) - 1), fields.shape)


@triton.jit
def pack(values, signs, CODEC: tl.constexpr):
    """Grid values [groups, width] as bytes. Floats take the sign of `signs`.

    At widths other than 4 and 8, each eight values give `code_bits` bytes and then zeros.
    """
    GRID: tl.constexpr = CODEC.grid
    if GRID.is_table:
        fields = tl.zeros(values.shape, tl.int32)
        for index in tl.static_range(1, 1 << GRID.bits):
            fields = tl.where(values == GRID.levels[index], index, fields)
    elif GRID.is_integer:
        fields = integer_bits(values, CODEC.code_offset)
    else:
        fields = to_minifloat(values, signs, GRID)
    if CODEC.code_bits == 4:
        even, odd = tl.split(tl.reshape(fields, (values.shape[0], values.shape[1] // 2, 2)))
        fields = even | (odd << 4)
    elif CODEC.code_bits < 8:
        fields = regroup(fields, CODEC.code_bits, 8)
    return fields.to(tl.uint8)


@triton.jit
def unpack(data, CODEC: tl.constexpr):
    """The inverse of `pack`."""
    GRID: tl.constexpr = CODEC.grid
    if CODEC.code_bits == 4:
        data = tl.interleave(data & 0xF, data >> 4)
    elif CODEC.code_bits < 8:
        data = regroup(data, 8, CODEC.code_bits)
    if GRID.is_table:
        values = tl.zeros(data.shape, tl.float32)
        for index in tl.static_range(1 << GRID.bits):
            values = tl.where(data == index, GRID.levels[index], values)
    elif not GRID.is_integer:
        values = from_minifloat(data.to(tl.int32), GRID)
    elif CODEC.packed:
        values = (data.to(tl.int32) - CODEC.code_offset).to(tl.float32)
    else:
        values = data.to(tl.int8, bitcast=True).to(tl.float32)
    return values
