"""The `quantization_config` that a plan writes."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.stacked_experts import unstack
from mqtui.containers.compressed_tensors.targets import Names, TargetWriter
from mqtui.containers.container import WeightSet
from mqtui.formats.compressed_tensors import declare_activations, declare_weights
from mqtui.formats.format import COMPRESSED_TENSORS, PACKED
from mqtui.formats.schemes import Activations, Scheme


def quantization_config(
    checkpoint: Checkpoint, entries: Sequence[WeightSet], kv_cache: Activations | None
) -> dict[str, Any] | None:
    """One group for each distinct scheme, with disjoint targets; `None` if nothing is quantized."""
    dense: list[Names] = []
    members: dict[tuple[bool, Scheme, str, str], list[Names]] = defaultdict(list)
    for entry in entries:
        if entry.scheme:
            extras = json.dumps(kept) if (kept := _kept_extras(checkpoint, entry)) else "{}"
            members[not entry.is_routed, entry.scheme, entry.storage, extras].append(entry.names)
        elif entry.module.kind not in ("other", "embedding"):
            dense.append(entry.names)
            if entry.module.is_stacked:  # servers look these up under their experts' names
                projections = unstack(entry.module, checkpoint.modules, checkpoint.model_type)
                dense += (tuple(module.name for module in experts) for experts in projections)
    if not members and not kv_cache:
        return None
    embeddings = [entry.names for entry in entries if entry.module.kind == "embedding" and not entry.scheme]
    everything = [*dense, *embeddings, *(names for module_sets in members.values() for names in module_sets)]
    writer = _writer(checkpoint, frozenset(everything))

    # transformers decodes all experts by the first group that mentions them, so routed ones lead.
    ordered = sorted(members, key=lambda key: key[0])
    groups = {
        f"group_{index}": {"targets": writer.write_group(members[key])}
        | _declare(key[1], key[2], json.loads(key[3]))
        for index, key in enumerate(ordered)
    }
    formats = {group["format"] for group in groups.values()} or {"dense"}
    # Loaders go by each group's own format, but SGLang wants that of integer experts at the top as well.
    if any(entry.is_routed and entry.scheme and entry.storage == PACKED for entry in entries):
        formats = {PACKED}
    config = {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": writer.write_ignored(dense),
    }
    if kv_cache:
        config["kv_cache_scheme"] = declare_activations(kv_cache)
    if transforms := checkpoint.declared.raw.get("transform_config"):
        config["transform_config"] = transforms
    return config


@lru_cache(maxsize=4)
def _writer(checkpoint: Checkpoint, module_sets: frozenset[Names]) -> TargetWriter:
    return TargetWriter(module_sets, checkpoint.config)


def _kept_extras(checkpoint: Checkpoint, entry: WeightSet) -> dict[str, Any]:
    winner = checkpoint.matching.winner(entry.name) if entry.is_copied else None
    return winner.group.extras if winner else {}


def _declare(scheme: Scheme, storage: str, extras: dict[str, Any]) -> dict[str, Any]:
    weights = declare_weights(scheme)
    if "actorder" in extras:
        weights["actorder"] = extras.pop("actorder")
    activations = declare_activations(scheme.activations, scheme) if scheme.activations else None
    return {"format": storage, "weights": weights, "input_activations": activations} | extras
