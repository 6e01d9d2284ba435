"""What a model is for, which decides how its outputs are compared."""

import json
from typing import NamedTuple

from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from mqtui.checkpoint.allowed import MODULE_LIST
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import read_json
from mqtui.comparison.result import Purpose
from mqtui.engine.model.architecture import architecture_name, named_class


class Obstacle(NamedTuple):
    """Why a model, or a comparison, cannot be run."""

    reason: str
    options: tuple[str, ...] = ()


def why_not_runnable(checkpoint: Checkpoint, trust_remote_code: bool) -> Obstacle | None:
    """On text, which is all that there is to feed it."""
    model_type = checkpoint.model_type
    if not model_type:
        return Obstacle("there is no config.json that names the architecture")
    if model_type not in CONFIG_MAPPING:
        if not isinstance(checkpoint.config.get("auto_map"), dict):
            return Obstacle(f"transformers does not know the model type {model_type!r}")
        untrusted = Obstacle(
            "the model comes with its own code, which is not trusted", ("trust_remote_code",)
        )
        return None if trust_remote_code else untrusted
    if named := named_class(checkpoint):
        return None if named.main_input_name == "input_ids" else Obstacle(f"{named.__name__} takes no text")
    return (
        None if _generates(checkpoint) else Obstacle(f"config.json names no class for the type {model_type}")
    )


def purpose_of(checkpoint: Checkpoint) -> Purpose:
    name, config = architecture_name(checkpoint), checkpoint.config
    if name.endswith("Classification"):
        labels = len(config.get("id2label") or ()) or config.get("num_labels")
        return "reranker" if labels == 1 and "Token" not in name else "classifier"
    return "generator" if _generates(checkpoint) and not pooling_of(checkpoint) else "embedder"


def pooling_of(checkpoint: Checkpoint) -> str | None:
    """How a sentence-transformers model makes one vector of a text's: cls, last, max or mean."""
    source = checkpoint.source
    if MODULE_LIST not in source.files:
        return None
    try:
        stages = json.loads(source.fetch(MODULE_LIST).read_bytes())
        folder = next(stage["path"] for stage in stages if stage["type"].endswith("Pooling"))
    except (ValueError, TypeError, KeyError, AttributeError, StopIteration):
        return None
    settings = read_json(source, f"{folder}/config.json")
    chosen = str(settings.get("pooling_mode") or [key for key, value in settings.items() if value is True])
    return next((mode for mode in ("cls", "last", "max") if mode in chosen), "mean")


def _generates(checkpoint: Checkpoint) -> bool:
    if checkpoint.model_type not in CONFIG_MAPPING:
        return "AutoModelForCausalLM" in (checkpoint.config.get("auto_map") or ())
    if named := named_class(checkpoint):
        return bool(named.can_generate())
    return CONFIG_MAPPING[checkpoint.model_type] in AutoModelForCausalLM._model_mapping
