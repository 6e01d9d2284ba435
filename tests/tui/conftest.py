import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from support import twins
from textual._compositor import Compositor
from textual.css.stylesheet import Stylesheet
from textual.scroll_view import ScrollView
from textual.widgets import Button, Input, Static

from mqtui.checkpoint.background import BackgroundPool
from mqtui.jobs.devices import Devices
from mqtui.tui import app as app_module
from mqtui.tui.app import MqtuiApp
from mqtui.tui.widgets.controls import Choice, Page
from mqtui.tui.widgets.key_bar import KeyBar


def clipped(screen):
    """What is cut off. Only lists and pages may scroll."""
    for widget in screen.query("*"):
        if not all(node.display for node in widget.ancestors_with_self[:-1]) or not widget.visible:
            continue
        width, height = widget.size
        if not any(isinstance(parent, Page) for parent in widget.ancestors):
            if widget.region.area and not widget.parent.content_region.contains_region(widget.region):
                yield f"{widget} is not within {widget.parent}"
            if widget.children and widget.max_scroll_y and not isinstance(widget, Page | ScrollView):
                yield f"{widget} has {widget.max_scroll_y} rows too many"
        if isinstance(widget, Button) and widget.label.plain not in widget.render_line(0).text:
            yield f"{widget} hides its label"
        if isinstance(widget, Input) and len(widget.placeholder) > width:
            yield f"{widget} cuts {widget.placeholder!r}"
        if isinstance(widget, Static | Choice | KeyBar) and width:
            lines = [widget.render_line(y).text for y in range(height)]
            widget._content_height_cache = None, 0
            needed = widget.get_content_height(widget.container_size, screen.size, width)
            if needed > max(1, height) or (widget.styles.text_wrap == "nowrap" and "…" in "".join(lines)):
                yield f"{widget} shows only {lines}"
        for title in filter(None, (widget._border_title, widget._border_subtitle)):
            if title.cell_length > widget.region.width - 4:
                yield f"{widget} cuts {title.plain!r}"


class User:
    """Presses keys and reads the screen."""

    def __init__(self, app, pilot, thread_work):
        self.app, self.pilot, self._thread_work = app, pilot, thread_work

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def preset(self):
        return self.app.main.draft.preset

    @property
    def notices(self):
        return "\n".join(each.message for each in self.app._notifications)

    async def press(self, keys):
        for key in keys.split():
            await self.pilot.press(key)
            await self.settle()
        await self.until(lambda: self.text)  # whatever the keys led to can be drawn

    async def fill(self, text):
        """Paste over the focused input: typing a long path key by key is slow."""
        self.app.focused.value = str(text)
        await self.settle()

    async def settle(self):
        """Wait until the app has had nothing to do for several turns of the event loop.

        This replaces the pilot's own wait, which sleeps in steps of 20 ms until the process looks idle.
        Like that, it gives up after a while, since a test may hold a thread back on purpose.
        """
        deadline, quiet_turns = time.monotonic() + 2, 0
        while quiet_turns < 10 and time.monotonic() < deadline and self.app.is_running:
            quiet_turns = 0 if self._is_busy() else quiet_turns + 1
            await asyncio.sleep(0 if quiet_turns else 0.002)

    def _is_busy(self):
        app, screen = self.app, self.app.screen
        return (
            any(worker.group == "keys" and not worker.is_finished for worker in app.workers)
            or any(not future.done() for future in self._thread_work)
            or any(node.message_queue_size for node in (app, *app._registry))
            or not screen.is_mounted
            or screen._layout_required
            or screen._callbacks
        )

    async def until(self, condition):
        """It looks often at first and then seldom, which leaves the processor to a running job."""
        for attempt in range(500):
            if condition():
                return
            await asyncio.sleep(min(0.02 * (attempt + 1), 0.25))
        pytest.fail(f"Still waiting, with this on screen:\n{self.text}")

    async def sees(self, *texts):
        await self.until(lambda: all(map(self.text.__contains__, texts)))

    async def sees_whole(self, *texts):
        """As `sees`, and nothing on the screen is cut off."""
        await self.sees(*texts)
        await self.settle()
        assert not list(clipped(self.app.screen)), self.text


_PARSED_RULES, _parse_rules = {}, Stylesheet._parse_rules


def parse_rules_once(stylesheet, *arguments, **options):
    """Every app would parse the same style sheets again."""
    key = arguments, tuple(options.items()), tuple(stylesheet._variables.items())
    if key not in _PARSED_RULES:
        _PARSED_RULES[key] = _parse_rules(stylesheet, *arguments, **options)
    return _PARSED_RULES[key]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A test's app has no terminal. `User.text` draws the screen, so the frames in between need not be drawn.
    monkeypatch.setattr(Compositor, "render_update", lambda *arguments, **options: None)
    monkeypatch.setattr(Stylesheet, "_parse_rules", parse_rules_once)
    monkeypatch.setattr("textual.screen.UPDATE_PERIOD", 0.002)
    monkeypatch.setattr("textual.app.wait_for_idle", asyncio.sleep)  # see `User.settle`
    thread_work, submit = [], BackgroundPool.submit

    def submit_and_watch(*arguments, **options):
        thread_work.append(future := submit(*arguments, **options))
        return future

    monkeypatch.setattr(BackgroundPool, "submit", submit_and_watch)

    @asynccontextmanager
    async def started(target=None, size=(80, 24), wait="Modules", notifications=False):
        app = MqtuiApp(target and str(target))
        app.animation_level = "none"
        async with app.run_test(size=size, notifications=notifications) as pilot:
            user = User(app, pilot, thread_work)
            await user.sees(wait if target else "Open")
            await user.settle()
            try:
                yield user
            finally:
                # An app that quits cancels its workers before it takes its screens apart. `run_test` does
                # not, so a worker that ended at that moment would look for a widget that is gone.
                app.workers.cancel_all()

    return started


@pytest.fixture
def no_device_search(monkeypatch):
    """Spares the seconds that a worker takes to import torch."""

    async def answer(request):
        return Devices({"cpu": "this machine's processor"})

    monkeypatch.setattr(app_module, "run_worker", answer)


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins") / "deepseek"
    return twins.write_twin(folder, twins.deepseek_v4_config(layers=11), twins.deepseek_v4_shards(layers=11))
