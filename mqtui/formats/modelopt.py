"""ModelOpt, and the older FP8 writers whose tensors are named like its own and like compressed-tensors'."""

from collections.abc import Mapping
from typing import Any

from mqtui.formats.compressed_tensors import infer
from mqtui.formats.tensors import Layout, Specs, Stored


def _claims(specs: Specs, method: str | None) -> bool:
    return "weight_scale_2" in specs or method in ("modelopt", "fp8", "fbgemm_fp8")


def _read(specs: Specs, _: Mapping[str, Any]) -> Stored:
    return infer(specs)._replace(layout="modelopt")


MODELOPT = Layout(("modelopt",), _claims, _read)
