"""Where a checkpoint describes its quantization: anywhere in `config.json`, or in a file of its own."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from mqtui.checkpoint.files import QUANTIZATION_FILES, read_json
from mqtui.checkpoint.sources import Source
from mqtui.errors import Problem

CONFIG_KEYS = ("quantization_config", "compression_config")
_DROPPED_KEYS = (*CONFIG_KEYS, "expert_dtype")
_FILE_METHODS = dict(zip(QUANTIZATION_FILES, ("modelopt", "gptq", "awq"), strict=True))
_MODULE_LISTS = ("ignore", "modules_to_not_convert", "llm_int8_skip_modules", "targets")


def nested_descriptions(table: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Each description in a config with its dotted path, outer ones first."""
    yield from ((path + key, table[key]) for key in CONFIG_KEYS if table.get(key))
    for key, value in table.items():
        if isinstance(value, dict) and key not in CONFIG_KEYS:
            yield from nested_descriptions(value, f"{path}{key}.")


def without_descriptions(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config and of all its tables, for the same model unquantized."""
    return {
        key: without_descriptions(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if key not in _DROPPED_KEYS
    }


def find_description(source: Source, config: dict[str, Any]) -> tuple[Any, list[Problem]]:
    """The outermost description, completed from the same tool's own file, and any conflicts with it."""
    found = list(nested_descriptions(config))
    first_path, description = found[0] if found else ("", None)
    problems = [
        Problem(
            "error",
            f"config.json describes the quantization in two ways, at {first_path} and at {path}.",
            "Remove the one that does not hold.",
            code="descriptions-disagree",
            where="config.json",
        )
        for path, other in found[1:]
        if _contradicts(description, other)
    ]
    for file, method in _FILE_METHODS.items():
        is_same_tool = isinstance(description, dict) and description.get("quant_method") == method
        if (is_same_tool or not description) and (settings := read_json(source, file)):
            nested = settings.pop("quantization", None) if method == "modelopt" else None
            settings |= nested if isinstance(nested, dict) else {}
            return {"quant_method": method} | settings | (description or {}), problems
    return description, problems


def _contradicts(first: Any, second: Any) -> bool:
    """Whether the second has a value that the first lacks. Module lists are skipped, as prefixes differ."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return bool(first != second and second)
    return any(_contradicts(first.get(key), second[key]) for key in second if key not in _MODULE_LISTS)
