"""transformers notes in its configs where it loaded a model from. A published output must not tell."""

import re
import shutil
from pathlib import Path

# Nothing reads these keys back. A path under any other key may be one that the model's code opens.
_NOTED_FOLDER = re.compile(
    rb'("(?:_?name_or_path|special_tokens_map_file|(?:full_)?tokenizer_file|cache_dir)"\s*:\s*")'
    rb'(?:[/~]|\.\.?/|\w:|\\\\)(?:[^"\\]|\\\\|\\/|\\u)*?([^"/\\]*)/?"'
)


def without_local_paths(json_text: bytes) -> bytes:
    """Each noted path is cut to its last part, and every other byte stays."""
    return _NOTED_FOLDER.sub(rb'\1\2"', json_text)


def copy_without_local_paths(path: Path, copy: Path) -> None:
    if copy.name.endswith("config.json"):
        copy.write_bytes(without_local_paths(path.read_bytes()))
    else:
        shutil.copyfile(path, copy)
