import asyncio
from contextlib import asynccontextmanager

import pytest
from support import twins
from textual._compositor import Compositor

from mqtui.jobs.devices import Devices
from mqtui.tui import app as app_module
from mqtui.tui.app import MqtuiApp


class User:
    """Presses keys and reads the screen."""

    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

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
        await self.pilot.press(*keys.split())
        assert self.text  # whatever the keys led to can be drawn

    async def fill(self, text):
        """Paste over the focused input: typing a long path key by key is slow."""
        self.app.focused.value = str(text)
        await self.pilot.pause()

    async def until(self, condition):
        """It looks often at first and then seldom, which leaves the processor to a running job."""
        for attempt in range(500):
            if condition():
                return
            await asyncio.sleep(min(0.02 * (attempt + 1), 0.25))
        pytest.fail(f"Still waiting, with this on screen:\n{self.text}")

    async def sees(self, *texts):
        await self.until(lambda: all(map(self.text.__contains__, texts)))


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A test's app has no terminal. `User.text` draws the screen, so the frames in between need not be drawn.
    monkeypatch.setattr(Compositor, "render_update", lambda *arguments, **options: None)

    @asynccontextmanager
    async def started(target=None, size=(80, 24), wait="Modules"):
        app = MqtuiApp(target and str(target))
        app.animation_level = "none"
        async with app.run_test(size=size) as pilot:
            user = User(app, pilot)
            await user.sees(wait if target else "Open")
            await pilot.pause()
            yield user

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
