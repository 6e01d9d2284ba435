"""Remove local paths and Hub tokens from files that will be shared.

Trainers and transformers record paths in configs and cards. Only the last part of each is kept.
"""

import json
import re
import tomllib
from contextlib import suppress
from typing import Any

import tomli_w

from mqtui.checkpoint.files import KEPT_CARD, MANIFEST, PRESET_AS_RUN

PROVENANCE_KEYS = re.compile(
    r"_?name_or_path|cache_dir|(special_tokens_map|(full_)?tokenizer|vocab|merges)_file"
    r"|(.*_)?(train|training|eval|validation|calibration|datasets?|output|logging|resume)(_.*)?|data_(dir|files?|path)"
)
"""Keys that say how a model was made or loaded. Nothing opens what they name."""
TEXT_KEYS = re.compile(r"id2label|label2id|added_tokens_decoder|.*(tokens?|template)|prompts|select|exclude")
"""Keys whose text may look like a path but is not one."""
DATA_SUFFIX = r"\.(?:jsonl|csv|tsv|parquet|arrow)"

_NAME = r"""[^\s/\\"'`<>|()\[\]{}*:;,]++"""
_FOLDER = rf"(?:{_NAME}(?: (?![.~]+/){_NAME}){{0,2}}[/\\]++)"
# transformers' Trainer links to the base model even if it is local, which appends a path to the Hub's URL.
_URL = r"\b(?:https://huggingface\.co/(?=[/.~])|(?:data:\w+/|(?!file:)[a-z][a-z0-9]{1,9}://)[^\s)]+)"
_ON_ANY_MACHINE = r"/(?:v\d|api|dev|usr/bin|path/to)/|(?:~|/root)/\.cache/huggingface(?!/)"
_ABSOLUTE = rf"(?!{_ON_ANY_MACHINE})(?:(?:file://)?/|(?:\.\.|[A-Za-z]:)[/\\]++){_FOLDER}+|(?!{_ON_ANY_MACHINE})~/{_FOLDER}*"
# A card's links and pictures are relative to its own folder, and must stay whole.
_RELATIVE = (
    rf"""(?<!\]\()(?<!\]: )(?<!src=["'])\./{_FOLDER}+|(?<!:)(?:[\w.-]++/)+(?=[\w.-]+{DATA_SUFFIX}\b)"""
)
_IN_VALUE, _IN_PROSE = (
    re.compile(rf"(?P<url>{_URL})|(?:(?<![\w/\\.<~-])|(?<=huggingface\.co/))(?:{folders})(?P<last>{_NAME})/?")
    for folders in (_ABSOLUTE, f"{_ABSOLUTE}|{_RELATIVE}")
)
# Older transformers saved the caller's token in configs, and trainers paste their settings into cards.
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_WHOLE_PATH = re.compile(r"(?:[/~\\]|\.\.?/|\w:[/\\]|[^/:]+/[^/]+/)(?:.*[/\\])?([^/\\]+)[/\\]*")


def cut_paths(prose: str) -> str:
    return _IN_PROSE.sub(_kept, _HUB_TOKEN.sub("", prose))


def cut_paths_in(value: Any, noted_only: bool = False, is_noted: bool = False) -> Any:
    """Cut the paths in a JSON value. With `noted_only`, cut only those under `PROVENANCE_KEYS`.

    That is for a model with its own code, which may open a path under any other key.
    """
    if isinstance(value, dict):
        return {
            key: inner
            if TEXT_KEYS.fullmatch(key) and not _is_token(inner)
            else cut_paths_in(inner, noted_only, is_noted or bool(PROVENANCE_KEYS.fullmatch(key)))
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [cut_paths_in(inner, noted_only, is_noted) for inner in value]
    if _is_token(value):
        return None
    if not isinstance(value, str) or not ("/" in value or "\\" in value):
        return value
    if is_noted:
        return found[1] if (found := _WHOLE_PATH.fullmatch(value)) else cut_paths(value)
    return value if noted_only else _IN_VALUE.sub(_kept, value)


def may_hold_paths(file: str) -> bool:
    return (
        file.endswith("config.json") or file in (MANIFEST, PRESET_AS_RUN) or bool(KEPT_CARD.fullmatch(file))
    )


def without_local_paths(file: str, content: bytes, noted_only: bool = False) -> bytes:
    """Clean a file for which `may_hold_paths` is true. If nothing is cut, its bytes are unchanged."""
    with suppress(ValueError, RecursionError):
        if file.endswith(".json"):
            cut = cut_paths_in(table := json.loads(content), noted_only)
            return content if cut == table else (json.dumps(cut, indent=2) + "\n").encode()
        if file.endswith(".toml"):
            cut = cut_paths_in(table := tomllib.loads(content.decode("utf-8-sig")))
            return content if cut == table else tomli_w.dumps(cut).encode()
    return cut_paths(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _is_token(value: object) -> bool:
    return isinstance(value, str) and bool(_HUB_TOKEN.fullmatch(value))


def _kept(found: re.Match[str]) -> str:
    return found["url"] or found["last"]
