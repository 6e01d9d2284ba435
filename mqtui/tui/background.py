"""Work that goes on behind a screen."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from textual.screen import Screen

from mqtui.events import Emit, Event

Result = TypeVar("Result")


async def in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Like `asyncio.to_thread`, but quitting does not wait for it: the Hub may take minutes to answer."""
    future: Future[Result] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)


def while_open(screen: Screen[Any], emit: Emit) -> Emit:
    """A screen that is closing loses its widgets before its job is cancelled, and must hear no more."""

    def listen(event: Event) -> None:
        if screen in screen.app.screen_stack:
            emit(event)

    return listen
