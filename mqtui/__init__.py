"""mqtui's Python API: what this module exports. Everything in its sub-packages is internal."""

import importlib
import sys
from typing import TYPE_CHECKING

from mqtui.errors import WINDOWS, InputError, JobError, MqtuiError

__all__ = [
    "InputError",
    "JobError",
    "MqtuiError",
    "__version__",
    "compare",
    "fit",
    "load_preset",
    "open_checkpoint",
    "resolve",
    "run",
    "smoke",
    "verify",
]

if TYPE_CHECKING:
    from mqtui.api import __version__, compare, fit, load_preset, open_checkpoint, resolve, run, smoke, verify
else:
    # A sub-package's first import binds its name here. With that done and undone, `fit` stays the function.
    importlib.import_module("mqtui.fit")
    del globals()["fit"]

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
