"""The user's directories."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("mqtui")


def data_folder() -> Path:
    return platformdirs.user_data_path("mqtui")


def presets_folder() -> Path:
    return platformdirs.user_config_path("mqtui") / "presets"
