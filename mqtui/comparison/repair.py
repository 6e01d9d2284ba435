"""From the error of each layer to the group that would lessen it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import PRESET_AS_RUN
from mqtui.checkpoint.module import Module
from mqtui.comparison.result import LayerError, Repair
from mqtui.errors import InputError
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF
from mqtui.formats.tensors import tensor_bytes
from mqtui.preset.files import load_preset
from mqtui.preset.model import Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import ranges_text

EMBEDDING, HEAD = "embedding", "lm_head"
_WORST_SHARE = 0.1  # of the blocks
_EIGHT_BITS: dict[str, tuple[dict[str, Any], str]] = {
    COMPRESSED_TENSORS: ({"format": "int8", "activation_bits": 16, "strategy": "channel"}, "I8"),
    GGUF: ({"scheme": "Q8_0"}, "Q8_0"),
}
"""For each container, a group's settings that suit any quantized module's width, and the dtype they give."""


def describe_layers(checkpoint: Checkpoint, errors: Mapping[str, float]) -> list[LayerError]:
    quantized, total = _quantized(checkpoint), sum(error**2 for error in errors.values())
    return [
        LayerError(
            name=name,
            error=error,
            share=error**2 / total if total else 0.0,
            schemes=sorted({module.label for module in quantized.get(name, ())}),
        )
        for name, error in errors.items()
        if error or name.isdecimal()
    ]


def repairs_of(checkpoint: Checkpoint, layers: Sequence[LayerError]) -> list[Repair]:
    """A repair for the worst tenth of the blocks (or a worse embedding or head), then one for each layer."""
    quantized = _quantized(checkpoint)
    worst_first = sorted(
        (layer for layer in layers if layer.error and layer.name in quantized), key=lambda layer: -layer.error
    )
    if not worst_first:
        return []
    blocks = [layer for layer in worst_first if layer.name.isdecimal()]
    worst = blocks[: ceil(_WORST_SHARE * len(blocks))]
    if worst_first[0].share > sum(layer.share for layer in worst):
        worst = worst_first[:1]
    choices = [worst, *([layer] for layer in worst_first if [layer] != worst)]
    return [_repair(checkpoint, chosen, quantized) for chosen in choices]


def preset_of(checkpoint: Checkpoint) -> Preset | None:
    """The preset that one of mqtui's outputs was made with."""
    if PRESET_AS_RUN not in checkpoint.source.files:
        return None
    try:
        return load_preset(checkpoint.source.fetch(PRESET_AS_RUN))
    except InputError:
        return None


def _quantized(checkpoint: Checkpoint) -> dict[str, list[Module]]:
    found = defaultdict(list)
    for module in checkpoint.selectable.values():
        if module.scheme and not module.place.mtp:
            if module.role in (EMBEDDING, HEAD):
                found[str(module.role)].append(module)
            elif module.role in ROLES["linear"] and module.layer is not None:
                found[str(module.layer)].append(module)
    return dict(found)


def _repair(
    checkpoint: Checkpoint, layers: list[LayerError], quantized: Mapping[str, list[Module]]
) -> Repair:
    modules = [module for layer in layers for module in quantized[layer.name]]
    narrow = [module for module in modules if module.scheme and module.scheme.bits < 8]
    group: dict[str, Any] = {"select": [layers[0].name]}
    if layers[0].name.isdecimal():
        roles = sorted({str(module.role) for module in narrow or modules})
        modules = [module for module in modules if module.role in roles]
        group = {"select": roles, "layers": ranges_text(int(layer.name) for layer in layers)}
    eight_bits, dtype = _EIGHT_BITS[checkpoint.container]
    weights = sum(prod(module.shape) for module in modules)
    size_bytes = tensor_bytes(dtype if narrow else checkpoint.float_dtype, [weights])
    return Repair(
        layers=[layer.name for layer in layers],
        group=group | (eight_bits if narrow else {"format": "keep"}),
        share=sum(layer.share for layer in layers),
        added_bytes=size_bytes - sum(module.size_bytes for module in modules),
    )
