"""gpt-oss: whole banks of experts in MXFP4, as `_blocks` of 32 codes and their `_scales`."""

from collections.abc import Mapping
from typing import Any

from mqtui.formats.schemes import make_scheme
from mqtui.formats.tensors import Layout, Spec, Specs, Stored, require


def _read(specs: Specs, _: Mapping[str, Any]) -> Stored:
    experts, rows, groups = specs["scales"].shape
    require(specs["blocks"] == Spec("U8", (experts, rows, groups, 16)))
    return Stored((experts, groups * 32, rows), make_scheme("mxfp4", 16, "group"), "gpt-oss")


GPT_OSS = Layout(("gpt-oss",), lambda specs, _: "blocks" in specs, _read)
