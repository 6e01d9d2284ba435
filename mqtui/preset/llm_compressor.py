"""Read an llm-compressor recipe: stages of groups of modifiers, in YAML or JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mqtui.errors import InputError
from mqtui.preset.files import MAX_PRESET_BYTES
from mqtui.text import excerpt, one_line

RECIPE_FILE = "recipe.yaml"
"""llm-compressor saves it in each output."""

_STAGE = re.compile(r".*_stage(_\d+)?")
_SHAPE = "A recipe holds NAME_stage, in that NAME_modifiers, and in that each modifier with its settings."


class Modifier(NamedTuple):
    name: str
    settings: dict[str, Any]
    """Without those that are null."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would keep the last of two like keys, and so lose a whole modifier without a word."""
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise yaml.MarkedYAMLError(problem=f"{repeated[0]} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)

    def python_object(self, kind: str, node: yaml.Node) -> Any:
        """Saved recipes have Python's tags on tuples, enums and devices. Only their data is read."""
        if not isinstance(node, yaml.SequenceNode):
            return None
        values = self.construct_sequence(node)
        return values[0] if kind != "tuple" and len(values) == 1 else values


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.python_object)


def names_recipe(text: str) -> bool:
    """Whether it names a recipe's file. A checkpoint can be named by its config.json or its index."""
    name = text.lower()
    is_json = name.endswith(".json") and not name.endswith(("config.json", ".index.json"))
    return (is_json or name.endswith((".yaml", ".yml"))) and "://" not in name


def read_modifiers(path: Path, origin: str) -> list[Modifier]:
    """The modifiers of all stages, in the order in which they apply."""
    try:
        if path.stat().st_size > MAX_PRESET_BYTES:
            raise _unreadable(origin, f"is over the {MAX_PRESET_BYTES:,}-byte limit", "Is it a recipe?")
        with path.open("rb") as stream:
            recipe = yaml.load(stream, _Loader)
    except OSError as error:
        raise _unreadable(origin, f"cannot be read: {error.strerror}", "Check its path.") from None
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise _unreadable(origin, f"is not valid YAML{line}: {error.problem}", "Correct it.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise _unreadable(origin, "is not YAML text", "Save it as UTF-8.") from None
    if not (modifiers := list(_modifiers(recipe, origin))):
        raise _unreadable(origin, "holds no modifier", _SHAPE)
    return modifiers


def _modifiers(recipe: object, origin: str) -> Iterator[Modifier]:
    for name, stage in _table(recipe, "its top", origin).items():
        if name == "version":
            continue
        if not _STAGE.fullmatch(name):
            raise _unreadable(origin, f"has the unknown key {excerpt(name)}", _SHAPE)
        for key, group in _table(stage, name, origin).items():
            if (key, group) == ("run_type", "oneshot"):
                continue
            if not key.endswith("_modifiers"):
                raise _unreadable(origin, f"has {key} = {excerpt(group)} in {name}", _SHAPE)
            for modifier, settings in _table(group, key, origin, keeps_null=True).items():
                yield Modifier(modifier, _table(settings, modifier, origin))


def _table(value: object, place: str, origin: str, keeps_null: bool = False) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise _unreadable(origin, f"has {excerpt(value)} at {place}, where keys are needed", _SHAPE)
    return {str(key): own for key, own in (value or {}).items() if keeps_null or own not in (None, {})}


def _unreadable(origin: str, fault: str, remedy: str) -> InputError:
    return InputError(one_line(f"{origin} {fault[:400]}."), remedy, code="recipe-unreadable", where=origin)
