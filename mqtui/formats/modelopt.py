"""ModelOpt, and the older FP8 writers whose tensors are named like its own and like compressed-tensors'."""

from dataclasses import replace

from mqtui.formats.compressed_tensors import CACHE_PARAMETERS, infer
from mqtui.formats.deepseek import FP8_DIALECT
from mqtui.formats.dialects import Dialect
from mqtui.formats.schemes import make_scheme
from mqtui.formats.tensors import Layout, Settings, Specs, Stored, require

_WEIGHT_ONLY = ("w4a16_nvfp4", "w8a16", "fp8_pb_wo")
_DYNAMIC = ("fp8_per_channel_per_token", "mxfp8")
_ALGORITHMS = ("fp8", "nvfp4", "mixed_precision", *_WEIGHT_ONLY, *_DYNAMIC)

MODELOPT_DIALECT = Dialect(
    ("modelopt", "modelopt_fp4", "modelopt_fp8"),
    "producer config_groups quantized_layers group_size kv_cache_scheme kv_cache_quant_algo",
    {"quant_algo": _ALGORITHMS},
)


def _claims(specs: Specs, settings: Settings) -> bool:
    methods = (*MODELOPT_DIALECT.methods, *FP8_DIALECT.methods)
    return "weight_scale_2" in specs or settings.get("quant_method") in methods


def _read(specs: Specs, settings: Settings) -> Stored:
    algorithm = str(settings.get("quant_algo") or "fp8").lower()
    require(algorithm in _ALGORITHMS, f"ModelOpt's {algorithm.upper()}")
    stored = infer(specs)
    assert stored.scheme
    scheme = stored.scheme
    is_dynamic = algorithm in _DYNAMIC or settings.get("quant_method") in FP8_DIALECT.methods
    if algorithm in _WEIGHT_ONLY:
        scheme = scheme.weights_only
    elif is_dynamic and not scheme.activations and scheme.bits == 8:
        dynamic = make_scheme(scheme.format, 8, scheme.strategy, scheme.group_size)
        scheme = replace(scheme, activations=dynamic.activations)
    return Stored(stored.shape, scheme, "modelopt")


MODELOPT = Layout(
    ("modelopt",),
    frozenset(
        {"weight", "weight_scale", "weight_scale_2", "input_scale", "input_scale_ub", "output_scale"}
        | CACHE_PARAMETERS
    ),
    _claims,
    _read,
)
