"""GPTQ and AWQ: integer codes in int32 words, stored [in, out], with packed zero points."""

from collections.abc import Mapping
from typing import Any

from mqtui.formats.schemes import make_scheme
from mqtui.formats.tensors import FLOAT_DTYPES, Layout, Specs, Stored, require


def _read(specs: Specs, settings: Mapping[str, Any]) -> Stored:
    (height, width), (groups, rows) = specs["qweight"].shape, specs["scales"].shape
    bits = specs["qzeros"].shape[-1] * 32 // rows
    require(bits in (4, 8) and specs["qweight"].dtype == "I32" and specs["scales"].dtype in FLOAT_DTYPES)
    if width == rows:
        require(str(settings.get("quant_method", "gptq")).lower() in ("gptq", "auto-round"))
        form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        require(form in ("gptq", "gptq_v2"))
        layout, columns, symmetric = str(form), height * 32 // bits, bool(settings.get("sym", True))
    else:
        require(bits == 4 and width * 8 == rows and str(settings.get("version", "gemm")).lower() == "gemm")
        layout, columns, symmetric = "awq", height, False
    require(columns % groups == 0 and specs["qzeros"].shape[0] == groups)
    strategy = "channel" if groups == 1 and settings.get("group_size") != columns else "group"
    scheme = make_scheme(f"int{bits}", 16, strategy, columns // groups, symmetric)
    return Stored((rows, columns), scheme, layout)


GPTQ = Layout(("gptq", "gptq_v2", "awq"), lambda specs, _: "qweight" in specs, _read)
