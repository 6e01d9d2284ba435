"""Other tools' layouts and descriptions, and what a module's tensors imply by themselves."""

from mqtui.formats import compressed_tensors
from mqtui.formats.bitsandbytes import BITSANDBYTES, BITSANDBYTES_DIALECT
from mqtui.formats.deepseek import DEEPSEEK, FP8_DIALECT
from mqtui.formats.ggml import GGML_TYPES, GGUF
from mqtui.formats.gpt_oss import GPT_OSS, GPT_OSS_DIALECT
from mqtui.formats.gptq import AWQ_DIALECT, GPTQ, GPTQ_DIALECT
from mqtui.formats.modelopt import MODELOPT, MODELOPT_DIALECT
from mqtui.formats.schemes import ggml_scheme
from mqtui.formats.tensors import FLOAT_DTYPES, UNREADABLE, Layout, Misfit, Settings, Specs, Stored

_GGUF = Layout(
    (GGUF,),
    frozenset({"weight"}),
    lambda specs, _: "weight" in specs and specs["weight"].dtype in GGML_TYPES,
    lambda specs, _: Stored(specs["weight"].shape, ggml_scheme(specs["weight"].dtype), GGUF),
)
LAYOUTS = (_GGUF, BITSANDBYTES, GPTQ, GPT_OSS, DEEPSEEK, MODELOPT)
"""The first that claims a module reads it."""
DIALECTS = {
    method: dialect
    for dialect in (
        GPTQ_DIALECT,
        AWQ_DIALECT,
        FP8_DIALECT,
        MODELOPT_DIALECT,
        GPT_OSS_DIALECT,
        BITSANDBYTES_DIALECT,
    )
    for method in dialect.methods
}

FOREIGN_PARAMETERS = {name: layout.parameters for layout in LAYOUTS for name in layout.names}
FOREIGN_LAYOUTS = frozenset({UNREADABLE, *FOREIGN_PARAMETERS})
QUANTIZATION_PARAMETERS = compressed_tensors.PARAMETERS.union(*FOREIGN_PARAMETERS.values())
"""The tensors that hold a weight, or serve its quantization, in any layout."""


def as_stored(specs: Specs, settings: Settings) -> Stored:
    """The module as its tensors describe it, helped by another tool's settings."""
    codes = specs.get("weight_packed") or specs.get("qweight") or specs.get("blocks") or specs.get("weight")
    if codes is None:
        return Stored(())
    is_plain = codes.dtype in (*FLOAT_DTYPES, "F64") or len(codes.shape) < 2
    if codes is specs.get("weight") and is_plain and "weight.absmax" not in specs:
        return Stored(codes.shape)
    layout = next((layout for layout in LAYOUTS if layout.claims(specs, settings)), None)
    try:
        return layout.read(specs, settings) if layout else compressed_tensors.infer(specs)
    except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        fault = str(error) if isinstance(error, Misfit) else ""
        fault = fault or f"{codes.dtype} weights in a layout that mqtui does not know"
        return Stored(codes.shape, None, UNREADABLE, fault=fault)
