"""Where a source is on the Hub, and the YAML at the top of its card."""

import re
from pathlib import Path

import yaml

from mqtui.checkpoint.sources import Source

Metadata = dict[str, str | list[str]]

_MOST_BYTES = 200_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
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
