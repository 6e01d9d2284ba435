"""The tensors that compressed-tensors stores for a scheme, and the scheme that stored tensors imply."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from mqtui.checkpoint.headers import FLOAT_DTYPES, tensor_bytes
from mqtui.checkpoint.module import UNREADABLE, Stored
from mqtui.formats.schemes import FORMATS, Activations, Scheme, make_scheme

QUANTIZATION_PARAMETERS = frozenset(
    {"weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}
    | {"weight_global_scale", "input_scale", "input_zero_point", "input_global_scale", "output_scale"}
    | {"output_zero_point", "weight_scale_inv", "weight_scale_2", "scale", "scales", "blocks"}
    | {"qweight", "qzeros", "g_idx", "k_scale", "v_scale"}
)
"""What a module loses when it is written in a new scheme. Anything else, such as a bias, stays."""

SCALE_DTYPES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "e4m3": "F8_E4M3", "e8m0": "U8"}


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


Specs = Mapping[str, Spec]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // max(divisor, 1))


@lru_cache(maxsize=4096)
def layout_specs(scheme: Scheme, storage: str, shape: tuple[int, ...], scale_dtype: str) -> Specs:
    """The tensors of one [out, in] module. `scale_dtype` applies where the format leaves it open."""
    rows, columns = shape
    tile_rows, tile_columns = scheme.tile(rows, columns)
    grid = (ceil_div(rows, tile_rows), ceil_div(columns, tile_columns))
    scale_shape = (1,) if scheme.strategy == "tensor" else grid
    known = FORMATS.get(scheme.format)
    fixed_dtype = SCALE_DTYPES[known.scale_type] if known and known.scale_type else None
    specs = {"weight_scale": Spec(fixed_dtype or scale_dtype, scale_shape)}
    if storage == "pack-quantized":
        specs["weight_packed"] = Spec("I32", (rows, ceil_div(columns * scheme.bits, 32)))
        specs["weight_shape"] = Spec("I64", (2,))
    elif scheme.is_integer or scheme.bits == 8:
        specs["weight"] = Spec("I8" if scheme.is_integer else "F8_E4M3", shape)
    else:
        specs["weight_packed"] = Spec("U8", (rows, columns // 2))
    if not scheme.symmetric:
        packed = storage == "pack-quantized" and scheme.strategy != "tensor"
        words = (ceil_div(rows * scheme.bits, 32), grid[1])
        specs["weight_zero_point"] = Spec("I32", words) if packed else Spec("I8", scale_shape)
    if scheme.format == "nvfp4":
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
    for parameter, wanted in expected.items():
        found = specs.get(parameter)
        if found is None:
            return f"{parameter} is missing"
        same_dtype = found.dtype == wanted.dtype or {found.dtype, wanted.dtype} <= FLOAT_DTYPES.keys()
        if not same_dtype or (found.shape or (1,)) != wanted.shape:
            return (
                f"{parameter} is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
            )
    spare = {"weight", "weight_packed", "weight_global_scale"} & specs.keys() - expected.keys()
    if stored.layout == "pack-quantized" and stored.scheme.symmetric:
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
        storage = "int-quantized" if unpacked else "pack-quantized" if scheme.is_integer else scheme.storage
    return Stored((rows, int(width * per_code)), scheme, storage)


def as_stored(specs: Specs, method: str | None, settings: Mapping[str, Any]) -> Stored:
    """The module as its tensors alone describe it; `settings` is another tool's config."""
    codes = specs.get("weight_packed") or specs.get("qweight") or specs.get("blocks") or specs.get("weight")
    if codes is None:
        return Stored(())
    if codes is specs.get("weight") and (codes.dtype in (*FLOAT_DTYPES, "F64") or len(codes.shape) < 2):
        return Stored(codes.shape)
    try:
        if "qweight" in specs:
            return _gptq_or_awq(specs, method, settings)
        if "blocks" in specs:
            return _gpt_oss(specs)
        if "weight_scale_inv" in specs or "scale" in specs:
            return _deepseek(specs, settings)
        stored = _scaled(specs, codes)
    except (KeyError, ValueError, ZeroDivisionError):
        return Stored(codes.shape, None, UNREADABLE)
    foreign = "weight_scale_2" in specs or method in ("modelopt", "fp8", "fbgemm_fp8")
    return stored._replace(layout="modelopt") if foreign else stored


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the tensors do not fit the layout")


def _gptq_or_awq(specs: Specs, method: str | None, settings: Mapping[str, Any]) -> Stored:
    (height, width), (groups, rows) = specs["qweight"].shape, specs["scales"].shape
    bits = specs["qzeros"].shape[-1] * 32 // rows
    _require(bits in (4, 8) and specs["qweight"].dtype == "I32" and specs["scales"].dtype in FLOAT_DTYPES)
    if width == rows:
        _require(method in (None, "gptq", "auto-round"))
        form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        _require(form in ("gptq", "gptq_v2"))
        layout, columns, symmetric = str(form), height * 32 // bits, bool(settings.get("sym", True))
    else:
        _require(bits == 4 and width * 8 == rows and str(settings.get("version", "gemm")).lower() == "gemm")
        layout, columns, symmetric = "awq", height, False
    _require(columns % groups == 0 and specs["qzeros"].shape[0] == groups)
    strategy = "channel" if groups == 1 and settings.get("group_size") != columns else "group"
    return Stored(
        (rows, columns), make_scheme(f"int{bits}", 16, strategy, columns // groups, symmetric), layout
    )


def _gpt_oss(specs: Specs) -> Stored:
    experts, rows, groups, _ = specs["blocks"].shape
    _require(specs["blocks"] == Spec("U8", (*specs["scales"].shape, 16)))
    return Stored((experts, groups * 32, rows), make_scheme("mxfp4", 16, "group"), "gpt-oss")


def _deepseek(specs: Specs, settings: Mapping[str, Any]) -> Stored:
    codes, scale = specs["weight"], specs.get("weight_scale_inv") or specs["scale"]
    rows, width = codes.shape
    if codes.dtype in ("I8", "U8"):
        _require(scale.shape == (rows, width / 16) and scale.dtype in ("F8_E8M0", "U8"))
        return Stored((rows, 2 * width), make_scheme("mxfp4", 16, "group"), "deepseek")
    _require(codes.dtype == "F8_E4M3")
    if scale.shape in ((), (1,)):
        return Stored(codes.shape, make_scheme("fp8", 8, "tensor"), "deepseek")
    size = settings.get("weight_block_size") or [128, 128]
    _require(isinstance(size, list) and all(isinstance(side, int) and side > 0 for side in size))
    tile_rows, tile_columns = size
    _require(scale.shape == (ceil_div(rows, tile_rows), ceil_div(width, tile_columns)))
    return Stored(
        codes.shape, replace(make_scheme("fp8", 8, "block"), block=(tile_rows, tile_columns)), "deepseek"
    )


def _scaled(specs: Specs, codes: Spec) -> Stored:
    """compressed-tensors' layouts and ModelOpt's, which share their tensor names."""
    scale, (rows, width) = specs["weight_scale"], codes.shape
    measured = "input_scale" in specs or "input_global_scale" in specs
    if codes.dtype == "U8":
        format = "nvfp4" if scale.dtype == "F8_E4M3" else "mxfp4"
        scheme = make_scheme(format, 4 if measured else 16, "group")
        _require(scale.shape == (rows, 2 * width / FORMATS[format].group_size))
        _require(format == "mxfp4" or "weight_global_scale" in specs or "weight_scale_2" in specs)
        return Stored((rows, 2 * width), scheme, scheme.storage)
    _require(codes.dtype in ("I8", "F8_E4M3"))  # int32 words do not tell their bit width
    format = "int8" if codes.dtype == "I8" else "mxfp8" if scale.dtype == "U8" else "fp8"
    if scale.shape in ((), (1,)):
        scheme = make_scheme(format, 16, "tensor")
    elif scale.shape in ((rows, 1), (rows,)):
        scheme = make_scheme(format, 16, "channel")
    elif scale.shape == (ceil_div(rows, 128), ceil_div(width, 128)):
        scheme = make_scheme(format, 16, "block")
    else:
        _require(len(scale.shape) == 2 and scale.shape[0] == rows and width % scale.shape[1] == 0)
        scheme = make_scheme(format, 16, "group", width // scale.shape[1])
    if measured:
        scheme = replace(
            scheme, activations=Activations(8, "int" if format == "int8" else "float", "tensor", False)
        )
    return Stored(codes.shape, scheme, "int-quantized" if format == "int8" else scheme.storage)
