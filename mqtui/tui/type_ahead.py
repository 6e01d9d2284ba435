"""Keys that arrive together, as over a slow connection, act as if typed one by one."""

import asyncio
from contextlib import suppress

from textual import events
from textual.app import App

# A widget that the key removed may never answer.
_PATIENCE_S = 0.25


class TypeAheadApp(App[None]):
    """Textual inserts a character at once, but runs a key's binding only after it has bubbled up to the app.

    Left alone, a later key overtakes that: Backspace deletes the wrong letter, or Enter accepts a form early.
    """

    def __init__(self) -> None:
        super().__init__()
        self._turn = asyncio.Lock()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.run_worker(self._deliver(event), group="keys")
        else:
            await super().on_event(event)

    async def _deliver(self, event: events.Event) -> None:
        async with self._turn:
            path = (self.focused or self.screen).ancestors_with_self
            await super().on_event(event)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    for node in path * 2:  # behind the key, then behind the messages that its action posted
                        drained = asyncio.Event()
                        if node.call_later(drained.set):
                            await drained.wait()
