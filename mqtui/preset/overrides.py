"""Change single keys of a preset, as `KEY=VALUE`, and leave its file as it is."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from pydantic import BaseModel

from mqtui.errors import InputError
from mqtui.preset.fields import respelled
from mqtui.preset.files import build_preset, parse_toml, preset_table
from mqtui.preset.model import UNQUANTIZED, Calibration, Group, Preset, Serve, Smoke, expand, typed_data
from mqtui.text import did_you_mean, excerpt

Table = dict[str, Any]

_TABLES: dict[str, type[BaseModel]] = {
    "calibration": Calibration,
    "smoke": Smoke,
    "serve": Serve,
    "group": Group,
}
_bad_setting = partial(InputError, code="bad-setting", options=("set",))


def overridden(preset: Preset, settings: Iterable[str], exclude: Iterable[str] = ()) -> Preset:
    """The settings apply in order; an empty value removes its key. Paths start at the current folder."""
    table = preset_table(preset)
    # Another model drops the preset's revision, and must not drop one that is set with it.
    for setting in sorted(settings, key=lambda setting: key_of(setting) == "revision"):
        _apply(table, setting)
    changed = build_preset(table, "The preset as changed")
    exclude = build_preset({"exclude": list(exclude)}, "The preset as changed").exclude
    own = {"label": preset.label, "folder": preset.folder}
    return changed.model_copy(update=own | {"exclude": tuple(dict.fromkeys((*changed.exclude, *exclude)))})


def key_of(setting: str) -> str:
    return respelled(setting.partition("=")[0].strip())


def _apply(table: Table, setting: str) -> None:
    path, equals, text = (part.strip() for part in setting.partition("="))
    if not (path and equals):
        raise _bad_setting(f"{excerpt(setting)} is not KEY=VALUE.", "Write it like calibration.samples=64.")
    parent, _, key = path.rpartition(".")
    key = respelled(key)
    if not parent and key == "model" and text != table.get("model"):
        table.pop("revision", None)  # it belongs to the other model
    for owner in _owners(table, parent, key):
        if text:
            owner[key] = _value(key, text)
        else:
            owner.pop(key, None)


def _owners(table: Table, parent: str, key: str) -> list[Table]:
    """The tables that hold the key. It is checked here, since removing a misspelt one would pass."""
    name, _, which = parent.partition(".")
    name = name.lower()
    keys = [
        *(field.alias or own for own, field in Preset.model_fields.items() if not field.exclude),
        *(f"{heading}.{own}" for heading, model in _TABLES.items() for own in model.model_fields),
    ]
    wanted = f"{name}.{key}" if name else key
    if wanted not in keys or (which and name != "group"):
        elsewhere = [full for full in keys if full.endswith(f".{key}")]
        hint = f"Write {' or '.join(elsewhere)}." if elsewhere else did_you_mean(wanted, keys).lstrip()
        typed = ".".join(filter(None, (parent, key)))
        raise _bad_setting(f"A preset has no key {excerpt(typed)}.", hint or "See the manual on presets.")
    if wanted in _TABLES:
        example = f"{wanted}.{list(_TABLES[wanted].model_fields)[1]}"
        raise _bad_setting(f"{wanted} is a table of keys.", f"Set one of them, such as {example}.")
    if name == "group":
        return _groups(table.get("group", []), which)
    return [table.setdefault(name, {})] if name else [table]


def _groups(groups: list[Table], which: str) -> list[Table]:
    """The groups with this number or name. Without either, all the groups that quantize."""
    if which in ("", "*"):
        found = [group for group in groups if group.get("format") not in UNQUANTIZED]
    else:
        found = [group for number, group in enumerate(groups, 1) if which == str(number)]
        found = found or [group for group in groups if group.get("name", "").lower() == which.lower()]
    if not found:
        names = (f"{number} {group.get('name', '')}".strip() for number, group in enumerate(groups, 1))
        cause = f"The preset has no group {excerpt(which) if which.strip('*') else 'that quantizes'}."
        raise _bad_setting(cause, f"Its groups are: {', '.join(names) or 'none'}.")
    return found


def _value(key: str, text: str) -> object:
    """Lists and quoted text are TOML. The rest stays text, which the preset reads as each key's type."""
    if text[0] in "[\"'":
        try:
            value = parse_toml(f"value = {text}", key)["value"]
        except InputError:
            remedy = """Write a list like ["mlp", "attention"], and quote it for the shell."""
            raise _bad_setting(f"{excerpt(text)} is not a TOML value.", remedy) from None
        if not isinstance(value, str):
            return value
        text = value
    elif key in ("runtimes", "select", "exclude", "extra_files") and not text.startswith("re:"):
        return text.split(",")
    is_local = key in ("model", "adapter") and expand(text).exists()
    if is_local or key == "output":
        return str(expand(text))
    return typed_data(text) if key == "data" else text
