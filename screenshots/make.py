"""Make every picture in this folder, by pressing keys in the running app.

    python screenshots/make.py [--in FOLDER] [SCENE...]

It quantizes, compares and measures SmolLM2-135M-Instruct for real, which takes ten minutes on a CPU.
With a folder of its own, the results stay there, and later scenes can be taken again alone.
The pictures are set in DejaVu Sans Mono.
"""

import argparse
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
from textual.widgets import Input

from mqtui.tui.app import MqtuiApp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent.absolute()
SMALL, LARGE = (80, 24), (160, 40)
PATIENCE_S = 1800


class Camera:
    def __init__(self, pilot: Pilot[None]) -> None:
        self._pilot, self._app = pilot, pilot.app

    async def press(self, keys: str, then: str = "") -> None:
        await self._pilot.press(*keys.split())
        await self._until(lambda: then in self._words())

    async def type(self, text: str) -> None:
        await self._pilot.press(*text)

    async def open_model(self, target: str = MODEL) -> None:
        self._app.screen.query_one(Input).value = target
        await self.press("enter", "Modules")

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
                await asyncio.sleep(1)


async def starting(camera: Camera) -> None:
    await camera.shoot("open", SMALL)
    await camera.open_model()
    await camera.press("r", "processor")
    await camera.shoot("run", SMALL)
    await camera.press("enter", "Done in")


async def editing(camera: Camera) -> None:
    await camera.open_model()
    await camera.press("w 4 0 9 0 down down 8 k", "Longest context")
    await camera.shoot("fits", SMALL)
    await camera.press("escape j j j a", "90 modules")
    await camera.press("down down right right enter j j j j a right down right", "120 modules")
    await camera.shoot("group", SMALL)
    await camera.press("enter ctrl+s m i x e d enter", "mixed.toml")
    await camera.press("r", "processor")
    await camera.press("enter", "Done in")


async def choosing(camera: Camera) -> None:
    await camera.press("ctrl+l space space", "2 marked")
    await camera.shoot("library", SMALL)
    await camera.press("2 G", "Done in")
    await camera.shoot("jobs", SMALL)
    await camera.press("1 C down 1 5 0 0 enter", "Plot")
    await camera.shoot("compare", SMALL)
    await camera.press("P down down down right", "once verified")
    await camera.shoot("publish", SMALL)


async def chatting(camera: Camera) -> None:
    await camera.press("ctrl+l j t", "Beside the original")
    await camera.press("ctrl+o")
    for message in ("What is the capital of France?", "Name one river there."):
        await camera.press("", "New chat")
        await camera.type(message)
        await camera.press("enter")
    await camera.press("", "New chat")
    await camera.shoot("chat", SMALL)


async def fitting(camera: Camera) -> None:
    await camera.open_model("mixed.toml")
    await camera.press("f", "Measure")
    await camera.press("enter", "this fit")
    await camera.shoot("fit", LARGE)
    await camera.press("enter", "Groups")
    await camera.press("1 G k k l g j j j j 4 1")
    await camera.shoot("main", LARGE)
    await camera.press("ctrl+t 3 m m")
    await camera.shoot("sensitivity", SMALL)
    await camera.press("ctrl+t")


SCENES = {scene.__name__: scene for scene in (starting, editing, choosing, chatting, fitting)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"default: {' '.join(SCENES)}")
    parser.add_argument("--in", dest="folder", type=Path, help="default: a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, chdir(arguments.folder or temporary):
        os.environ["XDG_DATA_HOME"] = str(Path(".data").absolute())  # not your own history
        for name in arguments.scenes or SCENES:
            async with MqtuiApp().run_test(size=SMALL) as pilot:
                await SCENES[name](Camera(pilot))


if __name__ == "__main__":
    asyncio.run(main())
