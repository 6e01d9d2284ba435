"""Bring a preset of any version up to the current one. No code beyond this module knows a version."""

from typing import Any

from pydantic import ValidationError

from mqtui.errors import InputError
from mqtui.preset.fields import respelled
from mqtui.preset.model import PRESET_VERSION, Group
from mqtui.preset.selectors import is_bare_name
from mqtui.text import excerpt

Table = dict[str, Any]


def migrated(table: Table, origin: str) -> Table:
    """The table with the same meaning in today's keys, and without `version`."""
    version = str(_value("version", table, PRESET_VERSION))
    if version not in map(str, range(1, PRESET_VERSION + 1)):
        cause = (
            f"{origin} has version {excerpt(version)}, but this mqtui reads versions 1 to {PRESET_VERSION}."
        )
        raise InputError(cause, "Upgrade mqtui.", code="preset-invalid", where="version")
    table = _without("version", table)
    if version == str(PRESET_VERSION):
        return table
    table = _with_defaults(table, {"smoke": {}} | ({"decode_foreign": True} if version == "1" else {}))
    return {key: _entry(key, table[key]) for key in table}


def _entry(key: str, value: Any) -> Any:
    if respelled(key) == "group" and isinstance(value, list):
        return [_group(own) if isinstance(own, dict) else own for own in value]
    if respelled(key) == "smoke" and isinstance(value, dict):
        return _with_defaults(value, {"default_max_kl": 1.0})
    if respelled(key) == "exclude" and isinstance(value, list | str):
        return [_whole_name(own) for own in ([value] if isinstance(value, str) else value)]
    return value


def _whole_name(selector: Any) -> Any:
    """Before version 3 a bare name matched only a whole name, and so usually excluded nothing."""
    is_bare = isinstance(selector, str) and is_bare_name(selector.strip())
    return f"re:{selector.strip()}$" if is_bare else selector


def _group(table: Table) -> Table:
    """Spell out the old defaults, since version 3 chooses these keys for each model."""
    table = _without("chunk_size", table)  # it never changed the weights
    defaults: Table = {"method": "mse", "signed_scales": False}
    for key, default in defaults.items():
        if _value(key, table) == default:  # an unquantized group could hold them too
            table = _without(key, table)
    try:
        scheme = Group.model_validate(table).target()
    except ValidationError:  # it is reported with the rest of the preset's mistakes
        return table
    if scheme is None:
        return table
    if scheme.is_integer:
        defaults["group_size"] = scheme.group_size
    if not scheme.admits_signed_scales:
        del defaults["signed_scales"]
    return _with_defaults(table, defaults)


def _value(key: str, table: Table, default: Any = None) -> Any:
    return next((value for typed, value in table.items() if respelled(typed) == key), default)


def _with_defaults(table: Table, defaults: Table) -> Table:
    given = set(map(respelled, table))
    return table | {key: value for key, value in defaults.items() if key not in given}


def _without(key: str, table: Table) -> Table:
    return {typed: value for typed, value in table.items() if respelled(typed) != key}
