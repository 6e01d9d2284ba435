"""Presets as TOML files: find, read, explain mistakes, write."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mqtui.atomic import write_atomically
from mqtui.errors import InputError
from mqtui.locations import presets_folder
from mqtui.preset.model import Preset, expand
from mqtui.text import did_you_mean

MAX_PRESET_BYTES = 4_000_000
CALIBRATION_SUFFIXES = (".txt", ".json", ".jsonl")
_ADVICE = {
    "missing": "this key is required",
    "tuple_type": "a list is needed here (for groups, write [[group]] with double brackets)",
    "model_type": "a table of keys is needed here",
    "too_short": "the list is empty. Add an entry or remove the key",
}


def bundled_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("mqtui_presets"))).glob("*.toml"))}


def user_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(presets_folder().glob("*.toml"))}


def load_preset(name: str | Path) -> Preset:
    """Read a preset file, or one of the user's or the bundled presets by its name."""
    path = expand(name)
    if not path.is_file():
        named = bundled_presets() | user_presets()
        if str(name).lower() not in named and str(name) not in named:
            raise InputError(
                f"{name} is neither a preset file nor a preset's name.{did_you_mean(path.stem, named)} "
                f"The names are: {', '.join(named)}."
            )
        path = named.get(str(name)) or named[str(name).lower()]
    try:
        if path.stat().st_size > MAX_PRESET_BYTES:
            raise InputError(f"{path} is over the {MAX_PRESET_BYTES:,}-byte limit. Is it a preset?")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    return parse_preset(text, str(path)).model_copy(update={"label": path.stem, "folder": path.parent})


def parse_preset(text: str, origin: str = "preset") -> Preset:
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip()[:200] if found else ""
        raise InputError(
            f"{origin} is not valid TOML: {error}.\n  {line}\n"
            "Text needs straight quotes, text with backslashes 'single quotes', and each group [[group]]."
        ) from None
    return build_preset(table, origin)


def build_preset(table: dict[str, Any], origin: str = "preset") -> Preset:
    """Validate a table shaped like the TOML file; every mistake is reported at once."""
    try:
        return Preset.model_validate(table)
    except ValidationError as error:
        details = error.errors()
        # A list whose only entry is faulty is also reported as too short, which would mislead.
        details = [each for each in details if each["type"] != "too_short" or not each["input"]]
        raise InputError("\n".join(f"{origin}: {explain(each)}" for each in details)) from None


def explain(mistake: ErrorDetails) -> str:
    """One validation error as `group 2: key = value: what to do`."""
    location = list(mistake["loc"])
    where = []
    if len(location) > 1 and location[0] == "group":
        where.append(f"group {int(location[1]) + 1}")
        location = location[2:]
    if key := ".".join(part for part in location if isinstance(part, str)):
        where.append(key if isinstance(mistake["input"], dict) else f"{key} = {mistake['input']!r}")
    advice = _ADVICE.get(mistake["type"], mistake["msg"].removeprefix("Value error, "))
    return ": ".join([*where, advice if advice.endswith("?") else f"{advice}."])


def preset_table(preset: Preset) -> dict[str, Any]:
    """The preset as `build_preset` takes it, without the keys that are at their defaults."""
    return {"version": preset.version} | preset.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def preset_text(preset: Preset) -> str:
    table = preset_table(preset)
    groups = table.pop("group", [])
    tables = {key: table.pop(key) for key in ("calibration", "smoke") if key in table}
    sections = [tomli_w.dumps(table), *(f"[[group]]\n{tomli_w.dumps(group)}" for group in groups)]
    sections += [tomli_w.dumps({key: value}) for key, value in tables.items() if value]
    return re.sub(r"= \[\n((?:    .*,\n)+)\]", _on_one_line, "\n".join(sections))


def _on_one_line(found: re.Match[str]) -> str:
    """tomli-w spreads every list over several lines, however short."""
    line = " ".join(entry.strip() for entry in found[1].split("\n")).strip().removesuffix(",")
    return f"= [{line}]" if len(line) < 90 else found[0]


def rebased(preset: Preset, folder: Path) -> Preset:
    """The same preset for a file in another folder: its relative paths become absolute."""
    if expand(folder) == expand(preset.folder):
        return preset
    update: dict[str, Any] = {"folder": folder}
    if preset.model and preset.locate(preset.model).exists():
        update["model"] = str(preset.locate(preset.model))
    if preset.output:
        update["output"] = str(preset.locate(preset.output))
    if preset.calibration.data.lower().endswith(CALIBRATION_SUFFIXES):
        data = str(preset.locate(preset.calibration.data))
        update["calibration"] = preset.calibration.model_copy(update={"data": data})
    return preset.model_copy(update=update)


def save_preset(preset: Preset, path: Path) -> None:
    """Write the file in one step, so that a failure leaves any earlier one whole."""
    path = path.resolve()
    try:
        write_atomically(path, preset_text(rebased(preset, path.parent)))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
