"""DeepSeek: FP8 in blocks with `weight_scale_inv`, which multiplies despite its name, and V4's MXFP4."""

from dataclasses import replace

from mqtui.formats.compressed_tensors import CACHE_PARAMETERS
from mqtui.formats.dialects import Dialect
from mqtui.formats.schemes import BLOCK_SIZE, Activations, Scheme, make_scheme
from mqtui.formats.tensors import FLOAT_DTYPES, Layout, Settings, Specs, Stored, ceil_div, require

FP8_DIALECT = Dialect(
    ("fp8", "fbgemm_fp8"),
    "weight_block_size dequantize activation_scale_ub",
    {
        "activation_scheme": ("dynamic", "static"),
        "fmt": ("e4m3",),
        "scale_fmt": ("ue8m0", "float"),
        "expert_dtype": ("fp4", "fp8"),
        "kv_cache_scheme": ("static",),
    },
)

_EXPONENTS = ("F8_E8M0", "U8")


def _read(specs: Specs, settings: Settings) -> Stored:
    codes, scale = specs["weight"], specs.get("weight_scale_inv") or specs["scale"]
    rows, width = codes.shape
    if codes.dtype in ("I8", "U8"):
        require(scale.shape == (rows, width / 16) and scale.dtype in _EXPONENTS)
        return Stored((rows, 2 * width), make_scheme("mxfp4", 16, "group"), "deepseek")
    require(codes.dtype == "F8_E4M3" and scale.dtype in (*FLOAT_DTYPES, *_EXPONENTS))
    if scale.shape in ((), (1,)):
        scheme = make_scheme("fp8", 8, "tensor", dynamic="input_scale" not in specs)
    elif scale.shape == (rows, width / 32) and scale.dtype in _EXPONENTS:
        scheme = make_scheme("mxfp8", 8, "group")
    else:
        size = settings.get("weight_block_size") or [BLOCK_SIZE, BLOCK_SIZE]
        require(isinstance(size, list) and all(type(side) is int and side > 0 for side in size))
        tile_rows, tile_columns = size
        require(scale.shape == (ceil_div(rows, tile_rows), ceil_div(width, tile_columns)))
        scheme = _in_blocks(tile_rows, tile_columns)
    return Stored(codes.shape, scheme, "deepseek")


def _in_blocks(tile_rows: int, tile_columns: int) -> Scheme:
    activations = Activations(8, "float", "group", True, tile_columns)
    return replace(make_scheme("fp8", 8, "block"), block=(tile_rows, tile_columns), activations=activations)


DEEPSEEK = Layout(
    ("deepseek",),
    frozenset({"weight", "weight_scale_inv", "scale", "input_scale", *CACHE_PARAMETERS}),
    lambda specs, _: "weight" in specs and ("weight_scale_inv" in specs or "scale" in specs),
    _read,
)
