"""Work that goes on behind a screen."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from textual.screen import Screen

from mqtui.checkpoint.background import BackgroundPool
from mqtui.events import Emit, Event

Result = TypeVar("Result")


async def in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Like `asyncio.to_thread`, but quitting does not wait for it: the Hub may take minutes to answer."""
    return await asyncio.wrap_future(BackgroundPool().submit(function, *arguments))


def while_open(screen: Screen[Any], emit: Emit) -> Emit:
    """Pass events on only until the screen is closed."""

    def listen(event: Event) -> None:
        if screen in screen.app.screen_stack:
            emit(event)

    return listen
