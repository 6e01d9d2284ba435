"""Other tools' layouts, and what a module's tensors imply when no config describes them."""

from collections.abc import Mapping
from typing import Any

from mqtui.formats.compressed_tensors import infer
from mqtui.formats.deepseek import DEEPSEEK
from mqtui.formats.gpt_oss import GPT_OSS
from mqtui.formats.gptq import GPTQ
from mqtui.formats.modelopt import MODELOPT
from mqtui.formats.tensors import FLOAT_DTYPES, UNREADABLE, Specs, Stored

LAYOUTS = (GPTQ, GPT_OSS, DEEPSEEK, MODELOPT)
"""The first that claims a module reads it."""
FOREIGN_LAYOUTS = frozenset({UNREADABLE, *(name for layout in LAYOUTS for name in layout.names)})

QUANTIZATION_PARAMETERS = frozenset(
    {"weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}
    | {"weight_global_scale", "input_scale", "input_zero_point", "input_global_scale", "output_scale"}
    | {"output_zero_point", "weight_scale_inv", "weight_scale_2", "scale", "scales", "blocks"}
    | {"qweight", "qzeros", "g_idx", "k_scale", "v_scale"}
)
"""What a module loses when it is written in a new scheme. Anything else, such as a bias, stays."""


def as_stored(specs: Specs, method: str | None, settings: Mapping[str, Any]) -> Stored:
    """The module as its tensors alone describe it; `settings` is another tool's config."""
    codes = specs.get("weight_packed") or specs.get("qweight") or specs.get("blocks") or specs.get("weight")
    if codes is None:
        return Stored(())
    if codes is specs.get("weight") and (codes.dtype in (*FLOAT_DTYPES, "F64") or len(codes.shape) < 2):
        return Stored(codes.shape)
    layout = next((layout for layout in LAYOUTS if layout.claims(specs, method)), None)
    try:
        return layout.read(specs, settings) if layout else infer(specs)
    except (KeyError, ValueError, ZeroDivisionError):
        return Stored(codes.shape, None, UNREADABLE)
