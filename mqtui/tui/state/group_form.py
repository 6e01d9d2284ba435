"""What the group editor may offer. Each choice narrows the next, so no invalid group can be composed."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF
from mqtui.formats.registry import FORMATS, written_formats
from mqtui.formats.schemes import GROUP_SIZES, Scheme, ggml_scheme
from mqtui.plan.derive import scheme_keys
from mqtui.plan.selection import choose
from mqtui.preset.methods import AUTO, METHODS, TRANSFORMS
from mqtui.preset.model import SCALE_DTYPES, Group, Preset

SCHEME_KEYS = ("format", "activation_bits", "strategy", "group_size", "symmetric", "dynamic")
_TUNING_KEYS = ("signed_scales", "method", "transform", "scale_dtype")
CHOICE_KEYS = (*SCHEME_KEYS, *_TUNING_KEYS)
_OTHER_SHOWN_KEYS = ("select", "layers", "name", "scheme", "n_candidates")
UNQUANTIZED = {
    "bf16": "decode to plain BF16 weights",
    "keep": "leave these modules as they are stored, whatever earlier groups say",
}
_MEANINGS: dict[tuple[str, object], str] = {
    ("activation_bits", 16): "only the weights are quantized: saves memory, and speeds up small batches",
    ("activation_bits", 8): "inputs are quantized too: faster on large batches, slightly less exact",
    ("activation_bits", 4): "inputs in 4 bits too: the fastest on Blackwell, and the least exact",
    ("strategy", "tensor"): "one scale for the whole matrix: the simplest and the coarsest",
    ("strategy", "channel"): "one scale for each output row",
    ("strategy", "group"): "one scale for every few weights of a row: the most exact",
    ("strategy", "block"): "one scale for each 128×128 block, as DeepSeek does",
    ("symmetric", True): "the grid is centred on zero, which every runtime supports",
    ("symmetric", False): "a zero point shifts each grid: a little more exact, a little larger",
    ("group_size", None): "the size that suits the model, and divides its rows",
    ("method", AUTO): "the most accurate method that the model allows and this machine can afford",
    ("signed_scales", None): "signed wherever the chosen runtimes are known to compute that",
    ("signed_scales", False): "every scale is positive",
    ("signed_scales", True): "a scale may be negative: more exact at the same size",
    ("dynamic", True): "input scales are worked out as the model runs",
    ("dynamic", False): "input scales are measured once, by calibration",
    ("scale_dtype", None): "scales are stored in the model's own dtype",
    **{("scale_dtype", dtype): f"scales are stored as {dtype}" for dtype in SCALE_DTYPES},
    ("transform", None): "the weights are rounded as they are",
    **{("transform", name): transform.summary for name, transform in TRANSFORMS.items()},
    **{("format", name): summary for name, summary in UNQUANTIZED.items()},
    **{("method", name): method.summary for name, method in METHODS.items()},
}

Values = dict[str, Any]


class Settled(NamedTuple):
    values: Values
    """A valid value for each choice that applies."""
    offers: dict[str, list[Any]]
    scheme: Scheme | None

    @property
    def table(self) -> Values:
        """The keys to write into the group."""
        if self.scheme is None:
            return {"format": self.values["format"]}
        keys = scheme_keys(self.scheme)
        if None in self.offers.get("group_size", ()) and self.values["group_size"] is None:
            usual = Group(select=("linear",), format=self.scheme.format).target()
            defaults = scheme_values(usual) if usual else {}
            keys = {key: self.values[key] for key in SCHEME_KEYS if self.values[key] != defaults[key]}
            keys["format"] = self.scheme.format
        return keys | {key: self.values.get(key) for key in _TUNING_KEYS}


def meaning(key: str, value: Any) -> str:
    if key == "group_size" and value:
        return f"{value} weights share a scale: smaller groups are more exact and a little larger"
    if key == "format" and value in FORMATS:
        return FORMATS[str(value)].summary
    calibrates = (
        METHODS[value].needs if key == "method" and value in METHODS else key == "transform" and value
    )
    return _MEANINGS.get((key, value), "") + ("; calibrates" if calibrates else "")


def scheme_values(scheme: Scheme) -> Values:
    static = scheme.input_scale_name == "input_scale"
    found = (scheme.format, scheme.activation_bits, scheme.strategy, scheme.group_size, scheme.symmetric)
    return dict(zip(SCHEME_KEYS, (*found, not static), strict=True))


def group_values(group: Group) -> Values:
    scheme = group.target()
    own = scheme_values(scheme) if scheme else {"format": group.format}
    if not (group.scheme or group.group_size):
        own["group_size"] = None
    return own | {
        "signed_scales": group.signed_scales,
        "method": group.rounding,
        "transform": group.applied_transform,
        "scale_dtype": group.scale_dtype,
    }


def unshown_values(group: Group) -> Values:
    """The keys that the editor has no control for, and must not lose."""
    return group.model_dump(exclude_defaults=True, exclude={*CHOICE_KEYS, *_OTHER_SHOWN_KEYS})


@cache
def _valid_schemes(formats: tuple[str, ...], sizes: tuple[int, ...]) -> list[Scheme]:
    """Found by asking the preset model, which alone knows the rules."""
    schemes: dict[Scheme | None, None] = {}
    for name in formats:
        for bits, strategies in FORMATS[name].strategies.items():
            for strategy, symmetric, dynamic in product(strategies, (True, False), (True, False)):
                for size in sizes if strategy == "group" else (None,):
                    keys = zip(SCHEME_KEYS, (name, bits, strategy, size, symmetric, dynamic), strict=True)
                    with suppress(ValueError):
                        schemes[Group.model_validate({"select": "linear", **dict(keys)}).target()] = None
    return list(filter(None, schemes))


def _usable(widths: Collection[int], own_size: int | None, container: str) -> list[Scheme]:
    if container == GGUF:  # a plan gives other widths the nearest type that divides them
        return list(map(ggml_scheme, written_formats(GGUF)))
    sizes = tuple(sorted({*GROUP_SIZES, own_size or GROUP_SIZES[0]}))
    schemes = _valid_schemes(tuple(written_formats()), sizes)
    return [scheme for scheme in schemes if all(map(scheme.divides, widths))]


def settle(
    wanted: Mapping[str, Any], widths: Collection[int], container: str = COMPRESSED_TENSORS
) -> Settled:
    """The valid choices nearest to the wanted ones, for modules of these input widths."""
    left = {scheme: scheme_values(scheme) for scheme in _usable(widths, wanted.get("group_size"), container)}
    values: Values = {}
    offers: dict[str, list[Any]] = {}

    def decide(key: str, offered: list[Any]) -> None:
        offers[key], values[key] = offered, wanted.get(key)
        if values[key] not in offered:
            values[key] = offered[0]

    for key in SCHEME_KEYS:
        offered = list(dict.fromkeys(keys[key] for keys in left.values()))
        if key == "group_size" and None not in offered and not FORMATS[values["format"]].scale_type:
            offered.insert(0, None)  # the plan chooses
        decide(key, [*offered, *UNQUANTIZED] if key == "format" else offered)
        if values["format"] in UNQUANTIZED:
            return Settled(values, offers, None)
        left = {scheme: keys for scheme, keys in left.items() if values[key] in (None, keys[key])}
    scheme = next(iter(left))
    if scheme.admits_signed_scales:
        decide("signed_scales", [None, False, True])
    decide("method", [AUTO, *METHODS])
    decide("transform", [None, *TRANSFORMS])
    if not FORMATS[scheme.format].scale_type:
        decide("scale_dtype", [None, *SCALE_DTYPES])
    if scheme.group_size is None:
        del offers["group_size"]
    # Zero points go with unquantized inputs and input scales with the others, so one row serves both.
    del offers["symmetric" if scheme.activations else "dynamic"]
    if container == GGUF:  # the type settles the rest of the scheme
        offers = {key: offers[key] for key in ("format", "method", "transform")}
    return Settled(values, offers, scheme)


def input_widths(checkpoint: Checkpoint, preset: Preset, index: int) -> frozenset[int]:
    """The input widths of the matrices that the group decides."""
    choices, _ = choose(checkpoint, preset)
    own = (module_set[0] for module_set, choice in choices if choice.group == index)
    return frozenset(module.shape[1] for module in own if len(module.shape) == 2)


def split_selectors(text: str) -> list[str]:
    """At commas, except those inside a regex's braces or brackets."""
    return [piece.strip() for piece in re.split(r",(?![^{\[]*[}\]])", text) if piece.strip()]
