"""gpt-oss: stacked experts in MXFP4, as `_blocks` of 32 codes and their `_scales`."""

from mqtui.formats.dialects import Dialect
from mqtui.formats.schemes import make_scheme
from mqtui.formats.tensors import Layout, Settings, Spec, Specs, Stored, require

GPT_OSS_DIALECT = Dialect(("mxfp4",), "dequantize")


def _read(specs: Specs, _: Settings) -> Stored:
    experts, rows, groups = specs["scales"].shape
    require(specs["blocks"] == Spec("U8", (experts, rows, groups, 16)))
    require(specs["scales"].dtype in ("U8", "F8_E8M0"))
    return Stored((experts, groups * 32, rows), make_scheme("mxfp4", 16, "group"), "gpt-oss")


GPT_OSS = Layout(("gpt-oss",), frozenset({"blocks", "scales"}), lambda specs, _: "blocks" in specs, _read)
