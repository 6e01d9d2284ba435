"""Tensors that may change what a weight means, and that no layout accounts for."""

import re
from collections.abc import Iterator, Sequence

from mqtui.checkpoint.declared import Declared
from mqtui.checkpoint.module import Module
from mqtui.errors import Problem
from mqtui.formats.layouts import QUANTIZATION_PARAMETERS
from mqtui.formats.tensors import UNREADABLE
from mqtui.text import names_text

_ACTS_ON_WEIGHT = re.compile(
    r"^(weight|input|output)[_.]|scale|zero|smooth|quant|amax|lora|perm", re.IGNORECASE
)
_QUANT_ONLY = QUANTIZATION_PARAMETERS - {"scale", "blocks"} | {"pre_quant_scale", "smooth_scale", "_amax"}
"""Names that no unquantized architecture gives a parameter."""


def modifiers(module: Module) -> list[str]:
    """The tensors that may modify a weight: in a linear layer all but the bias, elsewhere judged by name."""
    is_plain = module.kind == "linear" or module.is_foreign
    others = (parameter for parameter in module.other_parameters if parameter != "bias")
    return [parameter for parameter in others if is_plain or _ACTS_ON_WEIGHT.search(parameter)]


def check_strays(alike: Sequence[tuple[Module, ...]], declared: Declared) -> Iterator[Problem]:
    quantized = {
        module.name for own in alike if own[0].scheme and own[0].kind != "embedding" for module in own
    }
    strays: list[str] = []
    for own in alike:
        # Any one of several unquantized modules may lie below a quantized one.
        for like in [(module,) for module in own] if quantized and not own[0].scheme else [own]:
            parent = like[0].name.rpartition(".")[0]
            is_below = parent in quantized or parent.rpartition(".")[0] in quantized
            for parameter in _strays(like[0], is_below, bool(quantized), declared):
                strays += (module.tensors[parameter].name for module in like)
    if strays:
        yield Problem(
            "error",
            f"The source holds {names_text(strays, 5)}, which may change what its weights mean, "
            "and which mqtui cannot apply.",
            "Use the unquantized release of the model.",
            code="stray-tensors",
            module=strays[0].rpartition(".")[0],
        )


def _strays(module: Module, is_below_quantized: bool, any_quantized: bool, declared: Declared) -> list[str]:
    if module.layout == UNREADABLE:
        return []
    if is_below_quantized:
        # The matrices of declared transforms lie here. A plan refuses those by their own name.
        return [] if module.scheme or declared.online_transforms else list(module.tensors)
    if module.scheme:
        return modifiers(module)
    if "weight_scale" in module.tensors and not declared.is_foreign and declared.is_compressed:
        return ["weight_scale"]
    if any_quantized or module.kind != "other":
        return [parameter for parameter in module.other_parameters if parameter in _QUANT_ONLY]
    return []
