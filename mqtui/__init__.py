"""mqtui's Python API: what this module exports. Everything in its sub-packages is internal."""

import sys
from typing import TYPE_CHECKING

from mqtui.errors import WINDOWS, InputError, JobError, MqtuiError

__all__ = [
    "InputError",
    "JobError",
    "MqtuiError",
    "load_preset",
    "open_checkpoint",
    "resolve",
    "run",
    "verify",
]

if TYPE_CHECKING:
    from mqtui.api import load_preset, open_checkpoint, resolve, run, verify
else:
    # Every start of the program passes through here, so nothing is imported that Windows would fail on.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'mqtui' has no attribute {name!r}")
        if sys.platform == "win32":
            raise InputError.of([WINDOWS])
        from mqtui import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__
