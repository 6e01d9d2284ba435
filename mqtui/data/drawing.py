"""Pictures that mqtui draws, for a vision tower when the user gives none."""

import io
import random
from collections.abc import Iterator
from functools import cache
from itertools import count

from PIL import Image as Picture
from PIL import ImageChops, ImageDraw, ImageFilter, ImageFont

from mqtui.data.chats import Chat
from mqtui.data.documents import DESCRIBE
from mqtui.data.images import Image

_SIDE = 512
_WHERE = "mqtui's own picture"
_DESCRIPTION = (
    "The image shows a red circle and a blue square on a white background. The circle is on the left, and "
    "the square is on the right. Below them, the word HELLO is written in black capital letters."
)
_WORDS = [
    "total",
    "price",
    "date",
    "name",
    "report",
    "figure",
    "table",
    "north",
    "river",
    "market",
    "station",
    "open",
    "exit",
    "sale",
    "12",
    "48",
    "2019",
    "3.5%",
    "$240",
    "the",
    "of",
    "and",
    "for",
    "with",
    "results",
    "annual",
    "growth",
    "energy",
    "water",
    "City",
    "Road",
    "School",
    "Chapter",
    "Menu",
    "Settings",
]


@cache
def smoke_chat(answered: bool = True) -> Chat:
    """The smoke test's picture, with a request and a true answer."""
    picture = Picture.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((50, 90, 230, 270), "red")
    pen.rectangle((290, 90, 470, 270), "blue")
    pen.text((_SIDE // 2, 390), "HELLO", "black", ImageFont.load_default(96), anchor="mm")
    return _chat(picture, {"role": "assistant", "content": _DESCRIPTION}) if answered else _chat(picture)


def drawn_chats(seed: int) -> Iterator[Chat]:
    """Endlessly many pictures, each with a request. Three in four are like photographs, and one a page."""
    draws = random.Random(seed)
    return (_chat(_page(draws) if number % 4 == 3 else _leaves(draws)) for number in count())


def _chat(picture: Picture.Image, *answers: dict[str, str]) -> Chat:
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    request = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DESCRIBE}]}
    return Chat(_WHERE, [request, *answers], {}, [Image(_WHERE, content.getvalue(), is_drawn=True)])


def _leaves(draws: random.Random) -> Picture.Image:
    """Shapes of all sizes that hide each other: "dead leaves", which have the statistics of photographs."""
    side, palette = 2 * _SIDE, [_colour(draws) for _ in range(draws.randint(3, 8))]
    picture = Picture.new("RGB", (side, side), palette[0])
    pen, smallest = ImageDraw.Draw(picture), draws.choice((3, 6, 12, 24))
    for _ in range(draws.choice((30, 200, 1000, 4000))):
        radius = min(side / 3, smallest / (1 - draws.random()) ** 0.8)
        x, y, light = draws.uniform(0, side), draws.uniform(0, side), draws.uniform(0.5, 1.4)
        colour = tuple(min(255, int(light * value)) for value in draws.choice(palette))
        corners = [
            (x + draws.gauss(0, radius), y + draws.gauss(0, radius)) for _ in range(draws.randint(3, 6))
        ]
        if (shape := draws.random()) < 0.5:
            pen.ellipse((x, y, x + 2 * radius, y + radius * draws.uniform(1, 3)), colour)
        elif shape < 0.85:
            pen.polygon(corners, colour)
        else:
            pen.line(corners, colour, draws.randint(1, 6), "curve")
    picture = picture.resize((_SIDE, _SIDE))
    out_of_focus = picture.filter(ImageFilter.GaussianBlur(draws.uniform(1, 8)))
    picture = Picture.composite(picture, out_of_focus, _noise(draws, 3, 1.0).point(lambda value: 2 * value))
    for cells, strength in ((4, 0.8), (24, 0.25), (128, 0.2), (_SIDE, 0.1)):  # light, texture and grain
        picture = ImageChops.overlay(picture, _noise(draws, cells, strength * draws.random()).convert("RGB"))
    return picture


def _page(draws: random.Random) -> Picture.Image:
    """Lines of words above a bar chart."""
    picture = Picture.new("RGB", (_SIDE, _SIDE), draws.choice(("white", "ivory", "whitesmoke")))
    pen, top = ImageDraw.Draw(picture), 12
    while top < 0.6 * _SIDE:
        size = draws.choice((11, 13, 16, 20, 36))
        pen.text((16, top), " ".join(draws.choices(_WORDS, k=12)), "black", ImageFont.load_default(size))
        top += int(1.5 * size)
    for left in range(24, _SIDE - 48, 56):
        pen.rectangle((left, draws.randint(top, _SIDE - 30), left + 36, _SIDE - 24), _colour(draws), "black")
        pen.text((left, _SIDE - 20), draws.choice(_WORDS), "black")
    return picture


def _colour(draws: random.Random) -> tuple[int, ...]:
    grey, saturation = draws.uniform(30, 230), draws.choice((10, 30, 70))
    return tuple(max(0, min(255, int(draws.gauss(grey, saturation)))) for _ in range(3))


def _noise(draws: random.Random, cells: int, strength: float) -> Picture.Image:
    """Smooth, around a middle grey."""
    noise = Picture.frombytes("L", (cells, cells), draws.randbytes(cells * cells)).resize((_SIDE, _SIDE))
    return noise.point(lambda value: 128 + strength * (value - 128))
