"""DeepSeek: FP8 in blocks with `weight_scale_inv`, which multiplies despite its name, and V4's MXFP4."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mqtui.formats.schemes import make_scheme
from mqtui.formats.tensors import Layout, Specs, Stored, ceil_div, require


def _read(specs: Specs, settings: Mapping[str, Any]) -> Stored:
    codes, scale = specs["weight"], specs.get("weight_scale_inv") or specs["scale"]
    rows, width = codes.shape
    if codes.dtype in ("I8", "U8"):
        require(scale.shape == (rows, width / 16) and scale.dtype in ("F8_E8M0", "U8"))
        return Stored((rows, 2 * width), make_scheme("mxfp4", 16, "group"), "deepseek")
    require(codes.dtype == "F8_E4M3")
    if scale.shape in ((), (1,)):
        return Stored(codes.shape, make_scheme("fp8", 8, "tensor"), "deepseek")
    size = settings.get("weight_block_size") or [128, 128]
    require(isinstance(size, list) and all(isinstance(side, int) and side > 0 for side in size))
    tile_rows, tile_columns = size
    require(scale.shape == (ceil_div(rows, tile_rows), ceil_div(width, tile_columns)))
    scheme = replace(make_scheme("fp8", 8, "block"), block=(tile_rows, tile_columns))
    return Stored(codes.shape, scheme, "deepseek")


DEEPSEEK = Layout(("deepseek",), lambda specs, _: "weight_scale_inv" in specs or "scale" in specs, _read)
