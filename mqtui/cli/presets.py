"""List, show and copy presets, or take one from a recipe or a quantized checkpoint.

mqtui presets                         list yours and the bundled ones
mqtui presets show NAME               print one
mqtui presets copy NAME [FILE]        copy one to edit; default: NAME.toml here
mqtui presets from SOURCE [FILE]      import llm-compressor's recipe.yaml, or a quantized checkpoint's schemes
"""

import argparse
from pathlib import Path

from mqtui.checkpoint.addresses import open_source, split_adapter
from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.cli.console import print_file, print_json, print_table, report
from mqtui.cli.quantize import save_new_preset
from mqtui.errors import Problem
from mqtui.plan.llm_compressor import import_recipe, preset_of
from mqtui.plan.reports import problems_json
from mqtui.preset.files import (
    GOALS,
    bundled_presets,
    find_preset,
    load_preset,
    preset_description,
    preset_table,
    preset_text,
    rebased,
    user_presets,
)
from mqtui.preset.llm_compressor import RECIPE_FILE, names_recipe
from mqtui.preset.model import Preset, expand
from mqtui.text import did_you_mean

_WORD_COUNTS = {"list": (0,), "show": (1,), "copy": (1, 2), "from": (1, 2)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", metavar="list|show|copy|from")
    parser.add_argument("name", nargs="?", metavar="NAME|SOURCE", help="a preset, a recipe or a checkpoint")
    parser.add_argument("file", nargs="?", metavar="FILE", help="where to write the preset")
    parser.add_argument("--revision", help="of SOURCE: a branch, tag or commit on the Hub")
    parser.add_argument("--force", action="store_true", help="replace another preset in FILE")


def execute(arguments: argparse.Namespace) -> int:
    action, words = arguments.action, [word for word in (arguments.name, arguments.file) if word]
    if not words and action in bundled_presets() | user_presets() and action not in _WORD_COUNTS:
        action, words = "show", [action]
    if action not in _WORD_COUNTS:
        hint = did_you_mean(action, [*_WORD_COUNTS, *bundled_presets(), *user_presets()])
        arguments.parser.error(f"{action!r} is neither list, show, copy nor from{hint and '.'}{hint}")
    if len(words) not in _WORD_COUNTS[action]:
        wanted = {"list": "no name", "show": "one name"}.get(action, "a name, and optionally a file")
        arguments.parser.error(f"{action} takes {wanted}")
    if action == "list":
        _list(arguments.json)
    elif action == "from":
        preset, problems = _imported(words[0], arguments.revision)
        _deliver(preset, preset_text(preset), arguments.file, problems, arguments)
    else:
        preset = load_preset(words[0])
        text = find_preset(words[0]).read_text(encoding="utf-8-sig")
        file = (arguments.file or f"{preset.label}.toml") if action == "copy" else None
        _deliver(preset, text, file, [], arguments)
    return 0


def _imported(source: str, revision: str | None) -> tuple[Preset, list[Problem]]:
    if names_recipe(source):
        preset, problems = import_recipe(expand(source), source)
        return preset.model_copy(update={"label": Path(source).stem}), problems
    folder = open_source(split_adapter(source)[0], revision)
    if RECIPE_FILE in folder.files and not any(file.endswith(".safetensors") for file in folder.files):
        return import_recipe(folder.fetch(RECIPE_FILE), RECIPE_FILE)
    return preset_of(open_checkpoint(source, revision))


def _list(as_json: bool) -> None:
    yours, bundled = user_presets(), bundled_presets()
    listed = [("yours", "Yours", path) for path in yours.values()]
    listed += [
        ("bundled", goal, bundled[name]) for goal in GOALS for name in GOALS[goal] if name not in yours
    ]
    rows = [
        {"goal": goal, "name": path.stem, "description": preset_description(path)}
        | {"origin": origin, "path": str(path)}
        for origin, goal, path in listed
    ]
    if as_json:
        print_json({"presets": rows})
    else:
        print_table(("Goal", "Name", "Description"), [list(row.values())[:3] for row in rows])


def _deliver(
    preset: Preset, text: str, file: str | None, problems: list[Problem], arguments: argparse.Namespace
) -> None:
    """`text` has the file's comments, and is what is written unless paths in it must change."""
    report(problems)
    path: Path | None = None
    if file:
        path = expand(file) / f"{preset.label}.toml" if expand(file).is_dir() else expand(file)
        is_portable = preset_table(rebased(preset, path.parent)) == preset_table(preset)
        save_new_preset(preset, path, arguments.force, text if is_portable else None)
    if arguments.json:
        facts = {"preset": preset_table(preset), "toml": text, "path": path and str(path)}
        print_json(facts | {"problems": problems_json(problems)})
    elif not path:
        print_file(text)
