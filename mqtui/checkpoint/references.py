"""The files that a model's settings, its code and its card refer to. Code is parsed, and never run."""

import ast
import json
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from mqtui.checkpoint.local_paths import PROVENANCE_KEYS, TEXT_KEYS

_CLASS_KEYS = {"auto_map", "impl", "type"}
_PICTURE = re.compile(r".*\.(png|jpe?g|gif|svg|webp|avif)", re.IGNORECASE)
_LINK = re.compile(
    r"""(?:\]\( *|\]: *|(?:src|srcset|href) *= *)(?:<([^>]+)>|"([^"]+)"|'([^']+)'|([^\s)>]+))"""
)


def named_in_settings(file: str, content: bytes) -> set[str]:
    """Every path that a JSON file may refer to: its strings, and the .py files of the classes it names."""
    try:
        names = set(_names(json.loads(content), False))
    except (ValueError, RecursionError):
        return set()
    return {_beside(file, name) for name in names}


def named_in_code(file: str, content: bytes, files: Collection[str]) -> set[str]:
    """The code's relative imports, and each of `files` whose path components all occur in its strings."""
    try:
        body = ast.parse(content).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    nodes = [node for statement in body if not _is_main_guard(statement) for node in ast.walk(statement)]
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    parts = {part for text in texts if "\n" not in text for part in text.split("/")}
    named = {name for name in files if PurePosixPath(name).suffix and parts.issuperset(name.split("/"))}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            for alias in node.names:
                path = _beside(file, "../" * (node.level - 1))
                for part in filter(None, (*(node.module or "").split("."), alias.name)):
                    path = posixpath.normpath(f"{path}/{part}")
                    named |= {f"{path}.py", f"{path}/__init__.py"}
    return named


def pictures_in(card: bytes) -> set[str]:
    targets = ("".join(spellings) for spellings in _LINK.findall(card.decode(errors="replace")))
    paths = (posixpath.normpath(unquote(re.split("[?#]", target)[0])) for target in targets)
    return set(filter(_PICTURE.fullmatch, paths))


def _beside(file: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(file), name))


def _names(value: Any, names_class: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            names_no_file = PROVENANCE_KEYS.fullmatch(key) or TEXT_KEYS.fullmatch(key)
            if not names_no_file and key != "quantization_config":
                yield from _names(inner, names_class or key in _CLASS_KEYS)
    elif isinstance(value, list):
        for inner in value:
            yield from _names(inner, names_class)
    elif isinstance(value, str):
        yield value.rpartition(".")[0].replace(".", "/") + ".py" if names_class else value


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
