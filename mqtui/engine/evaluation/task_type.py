"""A model's task type, such as generator or embedder, which decides how its outputs are compared."""

import json

from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from mqtui.checkpoint.allowed import MODULE_LIST
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import read_json
from mqtui.comparison.result import TaskType
from mqtui.engine.model.architecture import architecture_name, named_class


def task_type_of(checkpoint: Checkpoint) -> TaskType:
    name, config = architecture_name(checkpoint), checkpoint.config
    if name.endswith("Classification"):
        labels = len(config.get("id2label") or ()) or config.get("num_labels")
        return "reranker" if labels == 1 and "Token" not in name else "classifier"
    return "generator" if generates_text(checkpoint) and not pooling_of(checkpoint) else "embedder"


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


def generates_text(checkpoint: Checkpoint) -> bool:
    if checkpoint.model_type not in CONFIG_MAPPING:
        return "AutoModelForCausalLM" in (checkpoint.config.get("auto_map") or ())
    if named := named_class(checkpoint):
        return bool(named.can_generate())
    return CONFIG_MAPPING[checkpoint.model_type] in AutoModelForCausalLM._model_mapping
