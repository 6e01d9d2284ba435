"""Work that goes on behind a screen."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from mqtui.checkpoint.background import BackgroundPool

Result = TypeVar("Result")


async def in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Like `asyncio.to_thread`, but quitting does not wait for it: the Hub may take minutes to answer."""
    return await asyncio.wrap_future(BackgroundPool().submit(function, *arguments))
