"""Make every picture in this folder, by pressing keys in the running app.

    python screenshots/make.py

It quantizes, tries, compares and measures SmolLM2-135M-Instruct for real, which takes ten minutes on a CPU.
The pictures are set in DejaVu Sans Mono.
"""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import chdir
from html import unescape
from pathlib import Path

import resvg_py
from textual.pilot import Pilot

from mqtui.tui.app import MqtuiApp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent.absolute()
SMALL, LARGE = (80, 24), (160, 40)
PATIENCE_S = 900


class Camera:
    def __init__(self, pilot: Pilot[None]) -> None:
        self._pilot, self._app = pilot, pilot.app

    async def press(self, keys: str, then: str = "") -> None:
        await self._pilot.press(*keys.split())
        await self._until(lambda: then in self._words())

    async def type(self, text: str) -> None:
        await self._pilot.press(*text)

    async def shoot(self, name: str, size: tuple[int, int], settling_s: float = 1) -> None:
        await self._pilot.resize_terminal(*size)
        self._app.clear_notifications()
        await self._pilot.pause(settling_s)
        svg = self._app.export_screenshot().replace("Fira Code", "DejaVu Sans Mono")
        (FOLDER / f"{name}.png").write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg)))

    def _words(self) -> str:
        return unescape(re.sub("<[^>]*>", "", self._app.export_screenshot())).replace("\xa0", " ")

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while not condition():
                await asyncio.sleep(0.3)


async def tour(camera: Camera) -> None:
    await camera.shoot("open", SMALL)
    await camera.type(MODEL)
    await camera.press("enter", "Modules")
    await camera.press("w 4 0 9 0 down down 8 k", "tokens fit")
    await camera.press("enter", "unsaved")
    await camera.press("j j j a", "90 modules")
    await camera.press("enter j j j j a right down right", "120 modules")
    await camera.shoot("group", SMALL)
    await camera.press("enter ctrl+s m i x e d enter", "mixed.toml")
    await camera.shoot("small", SMALL)
    await camera.press("ctrl+r", "processor")
    await camera.press("enter", "Done in")
    await camera.press("t")
    await camera.type("Why is the sky blue?")
    await camera.press("enter", "top-1 agreement")
    await camera.shoot("smoke", SMALL)
    await camera.press("escape p G k k k k k enter", "Replace the open preset")
    await camera.press("enter ctrl+r", "processor")
    await camera.press("enter p G k k enter", "W8A16")
    await camera.press("ctrl+r", "processor")
    await camera.press("enter ctrl+l 2", "Quantizing with")
    await camera.shoot("jobs", SMALL, settling_s=0.3)
    await camera.press("1", "3 results")
    await camera.press("a", "3 marked")
    await camera.shoot("library", SMALL)
    await camera.press("C", "Candidates")
    await camera.press("enter", "is better than")
    await camera.shoot("compare", SMALL)
    await camera.press("escape a G P down down down right", "once verified")
    await camera.shoot("publish", SMALL)
    await camera.press("escape escape u u", "mixed.toml")
    await camera.press("f", "Fit a size")
    await camera.press("enter", "this fit")
    await camera.shoot("fit", LARGE)
    await camera.press("enter", "Groups")
    await camera.press("1 G k k l g j j j j 4 1")
    await camera.shoot("main", LARGE)
    await camera.press("ctrl+t 3 m m")
    await camera.shoot("sensitivity", SMALL)


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["XDG_DATA_HOME"] = str(Path(folder, ".data"))  # none of your own history in the pictures
        async with MqtuiApp().run_test(size=SMALL) as pilot:
            await tour(Camera(pilot))


if __name__ == "__main__":
    asyncio.run(main())
