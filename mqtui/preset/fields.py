"""The types of a preset's fields, which forgive spelling where it is unambiguous."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from mqtui.formats.ggml import GGML_TYPES, GGUF
from mqtui.formats.registry import written_formats
from mqtui.formats.schemes import SHORTHANDS
from mqtui.preset.selectors import clean_selector, parse_layers
from mqtui.text import did_you_mean

_SYNONYMS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_SYNONYMS |= dict.fromkeys(("llama_cpp", "llamacpp", "ollama", "lm_studio", "lmstudio"), "llama.cpp")


def one_of(choices: Iterable[str] | Callable[[], Iterable[str]]) -> AfterValidator:
    """The choices are looked up for each value, so that a table may grow."""

    def choose(value: str) -> str:
        names = choices() if callable(choices) else choices
        spellings = {respelled(choice): choice for choice in names}
        spelling = respelled(value.strip())
        if choice := spellings.get(_SYNONYMS.get(spelling, spelling)):
            return choice
        hint = did_you_mean(value, spellings.values())
        raise ValueError(f"unknown value.{hint} Choose from {', '.join(spellings.values())}")

    return AfterValidator(choose)


def ggml_type(value: object) -> object:
    """People know llama-quantize's recipes better than the types that those mix."""
    name = respelled(value.strip()).upper() if isinstance(value, str) else ""
    if name == GGUF.upper():
        raise ValueError('this is a container. Name one of its types, such as "Q4_K"')
    if found := re.fullmatch(r"(?:UD_)?(Q[2-6]_K)_(?:S|M|L|XL)", name):
        raise ValueError(
            f'this is a mix of types, and a group has one. Write "{found[1]}", or start from a gguf preset'
        )
    if name in GGML_TYPES.keys() - written_formats(GGUF).keys() - SHORTHANDS.keys():
        raise ValueError(f"mqtui only reads this type. Choose from {', '.join(written_formats(GGUF))}")
    return value


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def layers_text(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    parse_layers(text)
    return text


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


def token_count(value: object) -> object:
    """`32k` is 32,768, as model cards mean it."""
    if not isinstance(value, str):
        return value
    found = re.fullmatch(
        r"(\d{1,3}(?:[,_]\d{3}){1,3}|\d{1,10}(?:\.\d{1,3}(?= ?[km]))?) ?([km]?)", value.strip().lower()
    )
    if not found:
        raise ValueError("this is not a number of tokens. Write it like 32768 or 32k")
    return round(float(found[1].replace(",", "")) * {"": 1, "k": 2**10, "m": 2**20}[found[2]])


def name_text(value: object) -> object:
    """`gpu = 4090` needs no quotes."""
    return str(value) if type(value) is int else value


def container_name(value: str) -> str:
    return value.strip().lower().replace("_", "-")


def respelled(key: str) -> str:
    """Letter case does not matter in a key, and a hyphen is an underscore."""
    return key.lower().replace("-", "_")


Count = Annotated[int, BeforeValidator(_no_boolean), Field(gt=0, le=2**31)]
Selectors = Annotated[tuple[Annotated[str, AfterValidator(clean_selector)], ...], BeforeValidator(listed)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
