"""bitsandbytes: 4-bit codes as one flat run with a scale per block, or int8 with a scale per row."""

import json
import re
from typing import NamedTuple

from mqtui.formats.dialects import Dialect
from mqtui.formats.schemes import Scheme, make_scheme
from mqtui.formats.tensors import Layout, Misfit, Settings, Spec, Specs, Stored, ceil_div, require

STATES = {f"weight.quant_state.bitsandbytes__{name}": name for name in ("nf4", "fp4")}
"""The tensor that holds a module's `State` as JSON, and the format that its name tells."""
MAX_STATE_BYTES = 4096
TENSOR_NAME = re.compile(r"(.*)\.(weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))")
"""These tensors are named `MODULE.weight.NAME`, but belong to MODULE like the weight itself."""

BITSANDBYTES_DIALECT = Dialect(
    ("bitsandbytes",),
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage "
    "bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight "
    "llm_int8_skip_modules llm_int8_threshold",
)


class State(NamedTuple):
    shape: tuple[int, ...]
    block_size: int
    nested_block_size: int
    """With double quantization, how many scales share a scale of their own."""
    nested_offset: float

    @classmethod
    def parse(cls, text: bytes) -> "State":
        try:
            table = json.loads(text)
            sizes = (*table["shape"], table["blocksize"], table.get("nested_blocksize", 1))
            require(len(sizes) == 4 and all(type(size) is int and size > 0 for size in sizes))
            return cls(sizes[:2], sizes[2], sizes[3], float(table.get("nested_offset", 0)))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise Misfit("bitsandbytes codes whose quant_state describes no matrix") from None


def _read(specs: Specs, settings: Settings) -> Stored:
    if "SCB" in specs:
        rows, _ = specs["weight"].shape
        require(specs["weight"].dtype == "I8" and specs["SCB"] == Spec("F32", (rows,)))
        return Stored(specs["weight"].shape, make_scheme("int8", 16, "channel"), "bitsandbytes")
    require("quant_state" in settings, "bitsandbytes codes without their quant_state")
    state = State.parse(settings["quant_state"])
    (name,) = (STATES[parameter] for parameter in specs if parameter in STATES)
    count = state.shape[0] * state.shape[1]
    blocks = ceil_div(count, state.block_size)
    expected = {"weight.quant_map": Spec("F32", (16,)), "weight.absmax": Spec("F32", (blocks,))}
    if "weight.nested_absmax" in specs:
        expected["weight.absmax"] = Spec("U8", (blocks,))
        expected["weight.nested_absmax"] = Spec("F32", (ceil_div(blocks, state.nested_block_size),))
        expected["weight.nested_quant_map"] = Spec("F32", (256,))
    fits = expected.items() <= specs.items() and specs["weight"].size_bytes == ceil_div(count, 2)
    require(fits, "bitsandbytes codes that do not fit their quant_state")
    return Stored(state.shape, Scheme(name, "group", state.block_size), "bitsandbytes")


BITSANDBYTES = Layout(
    ("bitsandbytes",),
    frozenset(
        {"weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"}
        | {"SCB", "weight_format", *STATES}
    ),
    lambda specs, _: "SCB" in specs or "weight.absmax" in specs,
    _read,
)
