"""The YAML at the top of a model card, by which the Hub files a model."""

import re
from pathlib import Path
from typing import Any

import yaml

from mqtui.checkpoint.local_paths import DATA_SUFFIX
from mqtui.checkpoint.sources import Source
from mqtui.plan.plan import Plan

Metadata = dict[str, str | list[str]]

_LICENCE = ("license", "license_name", "license_link")
_INHERITED = ("language", "pipeline_tag", "datasets")
_MOST_BYTES = 200_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_DATA_SET = re.compile(rf"(?!.*(?:{DATA_SUFFIX}|\.json|\.txt)$)\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CACHED = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}", re.ASCII)


def hub_id(source: Source) -> str | None:
    """The id of a source on the Hub, or of a folder in the Hub's cache."""
    if source.revision:
        return source.name
    return "/".join(found.groups()) if (found := _CACHED.fullmatch(source.name)) else None


def parse_front_matter(card: str) -> object:
    """Every scalar is read as text, so Norwegian's `no` stays a language."""
    found = _FRONT_MATTER.match(card)
    return yaml.load(found[1], yaml.BaseLoader) if found else None


def read_metadata(card: Path) -> Metadata:
    """Read the values that are strings or lists of strings. A card that is absent or broken has none."""
    try:
        with card.open("rb") as stream:
            table = parse_front_matter(stream.read(_MOST_BYTES).decode("utf-8-sig", "replace"))
    except (OSError, yaml.YAMLError, RecursionError):
        return {}
    pairs = table.items() if isinstance(table, dict) else ()
    return {key: value for key, value in pairs if _is_text(value)}


def _is_text(value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(part, str) and part not in ("", "null", "~") for part in parts)


def front_matter(plan: Plan, source: Metadata, adapter: Metadata) -> str:
    """The Hub takes only its own ids for models and data sets, so local ones are left out."""
    checkpoint = plan.checkpoint
    origins = (checkpoint.source, *([checkpoint.adapter.source] if checkpoint.adapter else []))
    table: dict[str, Any] = {"base_model": list(filter(None, map(hub_id, origins)))}
    if checkpoint.adapter and not hub_id(checkpoint.adapter.source):
        table["base_model_relation"] = "finetune"  # of the only model that it can name
    elif plan.quantization_config:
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
    formats = sorted({entry.format for entry in plan.entries if entry.scheme})
    table["tags"] = ["mqtui", *(["compressed-tensors"] if plan.quantization_config else []), *formats]
    known = {key: value for key, value in table.items() if value}
    return f"---\n{yaml.safe_dump(known, sort_keys=False)}---"
