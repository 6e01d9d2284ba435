"""The user's directories, and stand-ins for the user's paths in files that may be published."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

from mqtui.atomic import read_cache, write_cache

PATH_ALIAS = re.compile(r"local:([0-9a-f]{16})/[^/]*")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("mqtui")


def data_folder() -> Path:
    return platformdirs.user_data_path("mqtui")


def presets_folder() -> Path:
    return platformdirs.user_config_path("mqtui") / "presets"


def path_alias(path: Path) -> str:
    """`local:KEY/NAME`, which shows only the path's last part. `aliased_path` undoes it for this user."""
    key = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    write_cache(data_folder() / "paths" / key, os.fsencode(path))
    return f"local:{key}/{os.fsencode(path.name).decode(errors='replace')}"


def aliased_path(text: str) -> Path | None:
    """None for other text, and for an alias that was made by another user or machine."""
    found = PATH_ALIAS.fullmatch(text)
    stored = read_cache(data_folder() / "paths" / found[1]) if found else None
    return Path(os.fsdecode(stored)) if stored else None


def short_path(path: str | Path) -> str:
    """The path relative to the current folder or the home, where possible. A Hub id stays as it is."""
    path = Path(path)
    with suppress(OSError):  # the current folder may have been deleted
        if ".." in path.parts:
            path = path.resolve()
        for base, prefix in ((Path.cwd(), "./"), (Path.home(), "~/")):
            if path.is_relative_to(base) and path != base and base != base.parent:
                return prefix + str(path.relative_to(base))
    return str(path)
