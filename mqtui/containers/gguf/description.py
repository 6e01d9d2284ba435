"""A file's name and its `general.*` keys, by which the Hub, Ollama and LM Studio describe it."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod
from pathlib import PurePosixPath
from typing import Any

from mqtui.checkpoint.cards import hub_id, read_metadata
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import CARD
from mqtui.containers.container import WeightSet
from mqtui.containers.gguf.contents import contents_of
from mqtui.errors import MqtuiError
from mqtui.text import one_line

_LICENCE_KEYS = {
    "license": ("general.license", r"[\w .+-]{1,100}"),
    "license_name": ("general.license.name", r"[\w .+-]{1,100}"),
    "license_link": ("general.license.link", r"https?://\S{1,500}"),
}


def describe(source: Checkpoint, modules: Sequence[WeightSet]) -> dict[str, Any]:
    """The file's name without its ending, and its keys."""
    import gguf

    contents = contents_of(source)
    weights, in_layers = 0, Counter[str]()
    for own in modules:
        if spec := own.tensors.get("weight"):
            count = prod(spec.shape) * len(own.modules)
            weights += count
            in_layers[spec.dtype] += count if own.module.layer is not None else 0
    usual = max(in_layers, key=in_layers.__getitem__, default="F32")
    file_types = gguf.LlamaFileType.__members__
    file_type = file_types.get(f"MOSTLY_{usual}") or file_types.get(f"MOSTLY_{usual}_M") or 0
    origin = (source.adapter or source).source
    name = one_line(PurePosixPath(hub_id(origin) or source.short_name).name)
    keys = {
        "general.architecture": contents.settings.family.architecture,
        "general.type": "model",
        "general.name": contents.vocabulary.model_name(name),
        "general.size_label": gguf.model_weight_count_rounded_notation(weights),
        "general.file_type": int(file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **_provenance(source),
    }
    stem = re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "model"
    return {"stem": f"{stem}-{usual}", "keys": keys}


@lru_cache(maxsize=4)
def _provenance(checkpoint: Checkpoint) -> dict[str, Any]:
    """The base model's licence, and the models on the Hub that it is made from. No local path is named."""
    base, keys = checkpoint.source, dict[str, Any]()
    with suppress(MqtuiError):  # the card is not worth a failure
        card = read_metadata(base.fetch(CARD)) if CARD in base.files else {}
        for field, (key, form) in _LICENCE_KEYS.items():
            if isinstance(value := card.get(field), str) and re.fullmatch(form, value):
                keys[key] = value
    origins = (base, *([checkpoint.adapter.source] if checkpoint.adapter else []))
    for index, repository in enumerate(filter(None, map(hub_id, origins))):
        owner, _, name = repository.rpartition("/")
        keys["general.base_model.count"] = index + 1
        fields = {"name": name, "organization": owner, "repo_url": f"https://huggingface.co/{repository}"}
        keys |= {f"general.base_model.{index}.{field}": value for field, value in fields.items() if value}
    return keys
