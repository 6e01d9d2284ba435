"""The YAML at the top of a model card, by which the Hub files a model."""

import re
from typing import Any

import yaml

from mqtui.checkpoint.cards import Metadata, hub_id
from mqtui.checkpoint.local_paths import DATA_SUFFIX
from mqtui.formats.ggml import GGUF
from mqtui.plan.plan import Plan

_LICENCE = ("license", "license_name", "license_link")
_INHERITED = ("language", "pipeline_tag", "datasets")
_DATA_SET = re.compile(rf"(?!.*(?:{DATA_SUFFIX}|\.json|\.txt)$)\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def front_matter(plan: Plan, source: Metadata, adapter: Metadata) -> str:
    """The Hub takes only its own ids for models and data sets, so local ones are left out."""
    checkpoint = plan.checkpoint
    origins = (checkpoint.source, *([checkpoint.adapter.source] if checkpoint.adapter else []))
    is_gguf = plan.preset.container == GGUF
    is_quantized = is_gguf or plan.quantization_config
    table: dict[str, Any] = {"base_model": list(filter(None, map(hub_id, origins)))}
    if checkpoint.adapter and not hub_id(checkpoint.adapter.source):
        table["base_model_relation"] = "finetune"  # of the only model that it can name
    elif is_quantized:
        table["base_model_relation"] = "quantized"
    if len(table["base_model"]) == 1:
        table["base_model"] = table["base_model"][0]
    licensed = source if "license" in source else adapter
    table |= {key: licensed.get(key) for key in _LICENCE}
    table |= {key: adapter.get(key) or source.get(key) for key in _INHERITED}
    named = table["datasets"] or []
    table["datasets"] = list(filter(_DATA_SET.fullmatch, [named] if isinstance(named, str) else named))
    if (verdict := plan.verdicts.get("transformers")) and verdict.status == "loads":
        is_staged = source.get("library_name") == "sentence-transformers"
        table["library_name"] = "sentence-transformers" if is_staged else "transformers"
    if is_gguf:  # it holds the text model alone
        table |= {"library_name": GGUF, "pipeline_tag": "text-generation"}
    formats = sorted({entry.format for entry in plan.entries if entry.scheme})
    table["tags"] = ["mqtui", *([plan.preset.container] if is_quantized else []), *formats]
    known = {key: value for key, value in table.items() if value}
    return f"---\n{yaml.safe_dump(known, sort_keys=False)}---"
