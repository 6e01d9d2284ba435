"""compressed-tensors, which mqtui writes: a scheme's tensors and its declaration, and the way back."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from mqtui.formats.format import PACKED, Format
from mqtui.formats.registry import FORMATS, find_format
from mqtui.formats.schemes import BLOCK_SIZE, Activations, Scheme, make_scheme
from mqtui.formats.tensors import (
    FLOAT_DTYPES,
    Misfit,
    Spec,
    Specs,
    Stored,
    ceil_div,
    require,
    stored_scale_dtype,
)

CACHE_PARAMETERS = frozenset(
    {"kv_scale", *(f"{part}_{what}" for part in "qkv" for what in ("scale", "zero_point"))}
)
SHAPE_PARAMETER = "weight_shape"
"""The one tensor whose values a loader needs before it can build a module."""
CACHE_SCALES = ("k_scale", "v_scale")
ACTIVATION_PARAMETERS = frozenset(
    {"input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point"}
)
STRAY_SCALES = frozenset({"weight_scale", "weight_zero_point", *ACTIVATION_PARAMETERS, *CACHE_PARAMETERS})
"""What a calibration can leave beside a weight that stays dense."""
PARAMETERS = frozenset(
    {"weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}
    | {"weight_global_scale", *ACTIVATION_PARAMETERS, *CACHE_PARAMETERS}
)

_ELEMENTS = {"U8": ("float", 4), "F8_E4M3": ("float", 8), "I8": ("int", 8)}
"""What the codes of each dtype are. int32 words do not tell."""
_SMALL_SCALES = {"F8_E4M3": "e4m3", "U8": "e8m0", "F8_E8M0": "e8m0"}


def declare_weights(scheme: Scheme) -> dict[str, Any]:
    """The `weights` of a config group, with only the keys that the scheme needs."""
    return _given(
        num_bits=scheme.bits,
        type=scheme.definition.type,
        symmetric=scheme.symmetric,
        strategy="tensor_group" if scheme.has_global_scale else scheme.strategy,
        group_size=scheme.group_size,
        block_structure=list(scheme.block) if scheme.block else None,
        dynamic=False,
        scale_dtype=scheme.definition.declared_scale_dtype,
    )


def declare_activations(activations: Activations, weights: Scheme | None = None) -> dict[str, Any]:
    """A group's `input_activations` or, without weights, a `kv_cache_scheme`."""
    return _given(
        num_bits=activations.bits,
        type=activations.type,
        symmetric=activations.symmetric,
        strategy=activations.strategy,
        group_size=activations.group_size,
        dynamic=activations.dynamic,
        scale_dtype=weights.definition.declared_scale_dtype if weights else None,
    )


def _given(**arguments: Any) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None}


def declared_format(type: str, bits: int, group_size: int | None, scale_dtype: str | None) -> Format | None:
    """The format that a group's `weights` mean. Older configs leave `scale_dtype` out."""
    for format in FORMATS.values():
        alike = (format.type, format.bits, format.group_size) == (type, bits, group_size)
        if alike and format.declared_scale_dtype and scale_dtype in (None, format.declared_scale_dtype):
            return format
    return find_format(type, bits)


@lru_cache(maxsize=4096)
def layout_specs(scheme: Scheme, storage: str, shape: tuple[int, ...], scale_dtype: str) -> Specs:
    """The tensors of one [out, in] module. `scale_dtype` applies where the format leaves it open."""
    rows, columns = shape
    tile_rows, tile_columns = scheme.tile(rows, columns)
    grid = (ceil_div(rows, tile_rows), ceil_div(columns, tile_columns))
    scale_shape = (1,) if scheme.strategy == "tensor" else grid
    specs = {"weight_scale": Spec(stored_scale_dtype(scheme, scale_dtype), scale_shape)}
    if storage == PACKED:
        specs["weight_packed"] = Spec("I32", (rows, ceil_div(columns * scheme.bits, 32)))
        specs["weight_shape"] = Spec("I64", (2,))
    elif scheme.is_integer or scheme.bits == 8:
        specs["weight"] = Spec("I8" if scheme.is_integer else "F8_E4M3", shape)
    else:
        specs["weight_packed"] = Spec("U8", (rows, columns // 2))
    if not scheme.symmetric:
        packed = storage == PACKED and scheme.strategy != "tensor"
        words = (ceil_div(rows * scheme.bits, 32), grid[1])
        specs["weight_zero_point"] = Spec("I32", words) if packed else Spec("I8", scale_shape)
    if scheme.has_global_scale:
        specs["weight_global_scale"] = Spec("F32", (1,))
    if name := scheme.input_scale_name:
        specs[name] = Spec("F32" if name == "input_global_scale" else scale_dtype, (1,))
    return specs


def layout_fault(specs: Specs, stored: Stored) -> str | None:
    """How a module's tensors differ from what its scheme calls for."""
    assert stored.scheme
    scale = specs.get("weight_scale")
    scale_dtype = scale.dtype if scale and scale.dtype in FLOAT_DTYPES else "BF16"
    expected = layout_specs(stored.scheme, stored.layout, stored.shape, scale_dtype)
    if stored.layout == PACKED and 32 % stored.scheme.bits and stored.shape[1] % stored.scheme.group_width:
        return f"{stored.scheme.bits}-bit codes are padded to whole words, as early releases wrote them"
    for parameter, wanted in expected.items():
        found = specs.get(parameter)
        if found is None:
            return f"{parameter} is missing"
        same_dtype = found.dtype == wanted.dtype or {found.dtype, wanted.dtype} <= FLOAT_DTYPES.keys()
        same_dtype |= parameter == "weight_shape" and found.dtype == "I32"  # loaders take either width
        if not same_dtype or (found.shape or (1,)) != wanted.shape:
            return (
                f"{parameter} is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
            )
    spare = {"weight", "weight_packed", "weight_global_scale"} & specs.keys() - expected.keys()
    if stored.layout == PACKED and stored.scheme.symmetric:
        spare |= {"weight_zero_point"} & {name for name, spec in specs.items() if spec.dtype == "I32"}
    return f"{min(spare)} does not belong to it" if spare else None


def as_declared(specs: Specs, scheme: Scheme, storage: str | None) -> Stored | None:
    """The module read as the declared scheme, if it has quantized codes at all."""
    codes = specs.get("weight_packed") or specs.get("weight")
    if not codes or len(codes.shape) != 2 or codes.dtype in FLOAT_DTYPES:
        return None
    rows, width = codes.shape
    per_code = {"I32": 32 / scheme.bits, "U8": 2}.get(codes.dtype, 1)
    if storage is None:
        unpacked = scheme.is_integer and "weight" in specs
        storage = "int-quantized" if unpacked else PACKED if scheme.is_integer else scheme.storage
    return Stored((rows, int(width * per_code)), scheme, storage, reordered="weight_g_idx" in specs)


def infer(specs: Specs) -> Stored:
    """The module as its tensors alone describe it. Raises `ValueError` or `KeyError` if they do not."""
    codes, scale = specs.get("weight_packed") or specs["weight"], specs["weight_scale"]
    (type, bits), (rows, width) = _ELEMENTS[codes.dtype], codes.shape
    columns = width * 8 // bits
    if scale.shape in ((), (1,)):
        strategy, group_size = "tensor", 0
    elif scale.shape in ((rows, 1), (rows,)) and scale.dtype not in _SMALL_SCALES:
        strategy, group_size = "channel", 0
    elif scale.shape == (ceil_div(rows, BLOCK_SIZE), ceil_div(columns, BLOCK_SIZE)) and rows > 1:
        strategy, group_size = "block", 0
    else:
        require(len(scale.shape) == 2 and scale.shape[0] == rows and columns % scale.shape[1] == 0)
        strategy, group_size = "group", columns // scale.shape[1]
    format = find_format(type, bits, _SMALL_SCALES.get(scale.dtype), group_size)
    if format is None:
        raise Misfit(f"{codes.dtype} codes with {scale.dtype} scales {list(scale.shape)}")
    require("weight_zero_point" not in specs, "codes with zero points that no config describes")
    require(not format.has_global_scale or "weight_global_scale" in specs or "weight_scale_2" in specs)
    scheme = make_scheme(format.name, 16, strategy, group_size)
    if "input_scale" in specs or "input_global_scale" in specs:
        own = make_scheme(format.name, bits, strategy, group_size).activations
        scheme = replace(
            scheme, activations=own if format.scale_type else Activations(8, type, "tensor", False)
        )
    return Stored((rows, columns), scheme, "int-quantized" if format.is_integer else scheme.storage)
