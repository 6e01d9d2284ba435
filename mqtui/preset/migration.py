"""Bring a preset of any version up to the current one. No code beyond this module knows a version."""

from typing import Any

from mqtui.errors import InputError
from mqtui.preset.model import PRESET_VERSION, respelled
from mqtui.text import excerpt


def migrated(table: dict[str, Any], origin: str) -> dict[str, Any]:
    """The table with the same meaning in today's keys, and without `version`."""
    version = str(next((value for key, value in table.items() if respelled(key) == "version"), 1))
    if version not in map(str, range(1, PRESET_VERSION + 1)):
        cause = (
            f"{origin} has version {excerpt(version)}, but this mqtui reads versions 1 to {PRESET_VERSION}."
        )
        raise InputError(cause, "Upgrade mqtui.", code="preset-invalid", where="version")
    table = _without("version", table)
    if version == "1" and "decode_foreign" not in map(respelled, table):
        table["decode_foreign"] = True
    for key, groups in table.items():
        if respelled(key) == "group" and isinstance(groups, list):
            # chunk_size never changed the weights, and the engine now chooses its own.
            table[key] = [_without("chunk_size", own) if isinstance(own, dict) else own for own in groups]
    return table


def _without(key: str, table: dict[str, Any]) -> dict[str, Any]:
    return {typed: value for typed, value in table.items() if respelled(typed) != key}
