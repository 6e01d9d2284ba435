"""Error against size: the axes that the reports and the app share, and the reports' picture."""

import math
from html import escape
from typing import NamedTuple, Self

from mqtui.comparison.result import Comparison
from mqtui.text import one_line

_WIDTH, _HEIGHT = 760, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 24, 28, 44
_LOGARITHMIC_FROM = 20  # the ratio of the largest error to the smallest
_LABEL_CHARACTERS, _CHARACTER_WIDTH, _LINE_HEIGHT = 32, 7, 12
_INK, _GRID, _MARK = "#333b49", "#dde3ee", "#2560c9"


class Axis(NamedTuple):
    ticks: dict[float, str]
    """The first and the last are its ends."""
    is_logarithmic: bool = False

    @classmethod
    def of_sizes(cls, comparison: Comparison) -> Self:
        sizes = [candidate.size_bytes for candidate in comparison.candidates]
        units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
        unit, unit_bytes = next((unit for unit in units if max(sizes) >= 2 * unit[1]), units[-1])
        margin = max(0.08 * (max(sizes) - min(sizes)), 0.02 * max(sizes))
        ticks = _round_steps(max(min(sizes) - margin, 0), max(sizes) + margin)
        return cls({size: f"{size / unit_bytes:g} {unit}" for size in ticks})

    @classmethod
    def of_errors(cls, comparison: Comparison) -> Self:
        least = min(candidate.error_low or candidate.error for candidate in comparison.candidates)
        most = max(candidate.error_high or candidate.error for candidate in comparison.candidates)
        if 0 < least * _LOGARITHMIC_FROM < most:
            powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
            return cls({10.0**power: f"{10.0**power:.{max(0, -power)}f}" for power in powers}, True)
        return cls({error: f"{error:g}" for error in _round_steps(0, most or 1)})

    def place(self, value: float) -> float:
        """From 0 at the first tick to 1 at the last."""
        first, *_, last = self.ticks
        value = max(value, first)
        if self.is_logarithmic:
            return math.log(value / first) / math.log(last / first)
        return (value - first) / (last - first)


def plot_svg(comparison: Comparison) -> str:
    sizes, errors = Axis.of_sizes(comparison), Axis.of_errors(comparison)

    def x(size: float) -> float:
        return round(_LEFT + sizes.place(size) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(error: float) -> float:
        return round(_HEIGHT - _BOTTOM - errors.place(error) * (_HEIGHT - _TOP - _BOTTOM), 1)

    title = f"{comparison.measure.error} against size"
    parts = [
        f"<title>{title}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        _text(8, 16, f"{comparison.measure.error}, with its 95% interval (lower is closer to the original)"),
    ]
    for error, label in errors.ticks.items():
        parts += [
            _line(_LEFT, y(error), _WIDTH - _RIGHT, y(error)),
            _text(_LEFT - 8, y(error) + 4, label, "end"),
        ]
    for size, label in sizes.ticks.items():
        parts += [
            _line(x(size), _TOP, x(size), _HEIGHT - _BOTTOM),
            _text(x(size), _HEIGHT - 22, label, "middle"),
        ]
    taken: list[tuple[float, float, float]] = []
    for candidate in comparison.ranked:
        across, up = x(candidate.size_bytes), y(candidate.error)
        if candidate.error_low is not None and candidate.error_high is not None:
            parts.append(_line(across, y(candidate.error_low), across, y(candidate.error_high), _MARK, 2))
        parts.append(f'<circle cx="{across}" cy="{up}" r="4.5" fill="{_MARK}"/>')
        name = candidate.name
        name = name if len(name) <= _LABEL_CHARACTERS else f"…{name[1 - _LABEL_CHARACTERS :]}"
        length = len(name) * _CHARACTER_WIDTH
        on_right = across + 10 + length < _WIDTH
        start, line = across + 10 if on_right else across - 10 - length, up + 4
        while any(
            start < end and begin < start + length and abs(line - at) < _LINE_HEIGHT
            for begin, end, at in taken
        ):
            line -= _LINE_HEIGHT
        taken.append((start, start + length, line))
        parts.append(_text(start, line, name) if on_right else _text(across - 10, line, name, "end"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="12" fill="{_INK}">{"".join(parts)}</svg>'
    )


def _round_steps(least: float, most: float) -> list[float]:
    """About five round numbers, from at most `least` to at least `most`."""
    rough = (most - least) / 5
    step = next(
        step for digit in (1, 2, 5, 10) if (step := digit * 10.0 ** math.floor(math.log10(rough))) >= rough
    )
    return [index * step for index in range(math.floor(least / step), math.ceil(most / step) + 1)]


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = _GRID, width: int = 1) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(one_line(text))}</text>'
