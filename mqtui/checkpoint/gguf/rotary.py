"""Rotary embeddings: transformers' `rope_parameters` as GGUF's keys and tables, and back.

The keys here lack the architecture's name that they start with in a file.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from mqtui.checkpoint.gguf.families import GgufFamily, unsupported
from mqtui.checkpoint.gguf.settings import Numbers, Settings

DIVISORS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
ROTARY_TABLES = (DIVISORS, LONG, SHORT)
"""F32 tensors with a divisor for each frequency. They stand for settings, not for weights."""

_ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_SECTIONS = [11, 11, 10]


class Rotary(NamedTuple):
    keys: dict[str, Any]
    tables: dict[str, list[float]]


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise unsupported(name, value)
    return value or {}


def _parameters(settings: Settings) -> tuple[Numbers, Numbers]:
    """Those of full attention and of sliding attention, from the present form of a config or the old one."""
    given = _table(settings.get("rope_parameters"), "rope_parameters")
    full = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    full |= _table(given.get("full_attention", given), "rope_parameters")
    full |= _table(settings.get("rope_scaling"), "rope_scaling")
    full[_ORIGINAL] = settings.get(_ORIGINAL) or full.get(_ORIGINAL) or settings["max_position_embeddings"]
    sliding = {"rope_theta": settings.get("rope_local_base_freq")}
    return Numbers(full), Numbers(sliding | _table(given.get("sliding_attention"), "rope_parameters"))


def _kind(parameters: Numbers) -> str:
    kind = str(parameters.get("rope_type") or parameters.get("type") or "default")
    # Dynamic scaling begins only beyond the context that the file declares.
    return "longrope" if "long_factor" in parameters else "default" if kind == "dynamic" else kind


def _yarn_magnitude(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def rotary_of(settings: Settings) -> Rotary:
    family, (rope, sliding) = settings.family, _parameters(settings)
    share, kind = rope.real("partial_rotary_factor", 1.0), _kind(rope)
    if share > 1 or (share < 1 and "partial_rotary_factor" not in family.defaults):
        raise unsupported("partial_rotary_factor", share)
    if kind not in ("default", *family.rotary):
        raise unsupported("rope_type", kind)
    width = int(settings.count("head_dim", 2**16) * share)
    keys: dict[str, Any] = {"rope.freq_base": rope.real("rope_theta"), "rope.dimension_count": width}
    tables = {}
    if "rope_local_base_freq" in family.defaults:
        if _kind(sliding) != "default":
            raise unsupported("rope_type of sliding attention", _kind(sliding))
        keys["rope.freq_base_swa"] = sliding.real("rope_theta")
    if family.linear_attention:
        sections = rope.get("mrope_section") or _SECTIONS
        if not isinstance(sections, list) or not all(
            type(size) is int and 0 <= size < 2**16 for size in sections
        ):
            raise unsupported("mrope_section", sections)
        keys["rope.dimension_sections"] = [*sections, 0, 0, 0][:4]
    stretch = settings.count("max_position_embeddings") / rope.count(_ORIGINAL)
    if kind == "linear":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    elif kind == "yarn":
        keys |= _yarn_keys(rope, rope.real("factor", stretch), family)
    elif kind == "llama3":
        tables[DIVISORS] = [_llama3_divisor(rope, 2 * pair / width) for pair in range(width // 2)]
    elif kind == "longrope":
        factor, original = max(rope.real("factor", stretch), 1), max(rope.count(_ORIGINAL), 2)
        magnitude = rope.real("attention_factor", math.sqrt(1 + math.log(factor) / math.log(original)))
        keys |= {"rope.scaling.type": kind, _ORIGINAL_KEY: original, "rope.scaling.attn_factor": magnitude}
        tables = {LONG: _divisors(rope, "long_factor", width), SHORT: _divisors(rope, "short_factor", width)}
    if family.architecture == "mistral3":
        if kind != "yarn":  # its temperature needs YaRN's original context
            raise unsupported("rope_type", kind)
        if rope.get("llama_4_scaling_beta"):
            keys["attention.temperature_scale"] = rope.real("llama_4_scaling_beta")
    return Rotary(keys, tables)


def _yarn_keys(rope: Numbers, factor: float, family: GgufFamily) -> dict[str, Any]:
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, _ORIGINAL_KEY: rope.count(_ORIGINAL)}
    for name, usual in (_BETAS | {"truncate": True}).items():
        if rope.get(name) not in (None, usual):
            raise unsupported(name, rope[name])
    magnitude = _yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        slopes = rope.real("mscale"), rope.real("mscale_all_dim")
        magnitude = _yarn_magnitude(factor, slopes[0]) / _yarn_magnitude(factor, slopes[1])
        if family.architecture == "mistral3":
            keys["rope.scaling.yarn_log_multiplier"] = slopes[1]
    # llama.cpp multiplies the magnitude that it derives itself by this key.
    correction = rope.real("attention_factor", magnitude) / _derived_magnitude(Numbers(keys))
    return keys if math.isclose(correction, 1) else keys | {"rope.scaling.attn_factor": correction}


def _derived_magnitude(keys: Numbers) -> float:
    factor, slope = keys.real("rope.scaling.factor"), "rope.scaling.yarn_log_multiplier"
    return _yarn_magnitude(factor) / _yarn_magnitude(factor, keys.real(slope) if keys.get(slope) else 0)


def _llama3_divisor(rope: Numbers, exponent: float) -> float:
    """Slow frequencies are divided by the factor, fast ones are kept, and those between are blended."""
    turns = rope.count(_ORIGINAL) / (2 * math.pi * rope.real("rope_theta") ** exponent)
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
    return 1 / (kept + (1 - kept) / rope.real("factor"))


def _divisors(rope: Numbers, name: str, width: int) -> list[float]:
    values = rope.get(name)
    if not isinstance(values, list) or len(values) != width // 2:
        raise unsupported(name, values)
    return [Numbers({name: value}).real(name) for value in values]


def rope_parameters(
    family: GgufFamily,
    keys: Numbers,
    head_dim: int,
    tensors: Collection[str],
    read: Callable[[str], Sequence[float]],
) -> dict[str, Any]:
    """What transformers needs in order to rotate as llama.cpp does."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base", 1e4)}
    if (share := keys.real("rope.dimension_count", head_dim) / head_dim) != 1:
        rope["partial_rotary_factor"] = share
    elif "partial_rotary_factor" in family.defaults:
        rope["partial_rotary_factor"] = 1.0
    context, kind = keys.count("context_length"), keys.get("rope.scaling.type", "linear")
    original = keys.count(_ORIGINAL_KEY) if keys.get(_ORIGINAL_KEY) else context
    magnitude = keys.real("rope.scaling.attn_factor", 1.0)
    if DIVISORS in tensors or LONG in tensors:
        # LongRoPE with one table for every length is also exactly Llama 3's scaling.
        long, short = (
            (DIVISORS, DIVISORS) if DIVISORS in tensors else (LONG, SHORT if SHORT in tensors else LONG)
        )
        rope |= {"rope_type": "longrope", "long_factor": [*read(long)], "short_factor": [*read(short)]}
        rope |= {_ORIGINAL: original, "factor": context / original, "attention_factor": magnitude}
    elif kind == "yarn":
        rope |= {"rope_type": kind, "factor": keys.real("rope.scaling.factor"), _ORIGINAL: original}
        rope["attention_factor"] = magnitude * _derived_magnitude(keys)
    elif kind == "linear" and keys.get("rope.scaling.factor") not in (None, 0, 1):
        rope |= {"rope_type": kind, "factor": keys.real("rope.scaling.factor")}
    if family.linear_attention:
        sections = keys.get("rope.dimension_sections")
        rope |= {"mrope_section": sections[:3] if isinstance(sections, list) else _SECTIONS}
        rope["mrope_interleaved"] = True
    if family.architecture == "mistral3":
        beta = "attention.temperature_scale"
        rope |= {"llama_4_scaling_beta": keys.real(beta) if keys.get(beta) else 0.0, _ORIGINAL: original}
    if "rope_local_base_freq" not in family.defaults:
        return rope
    sliding = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 1e4)}
    return {"full_attention": rope, "sliding_attention": sliding}
