"""Size against predicted KL: the best that each size allows, the budget, and the preset being edited."""

from collections.abc import Sequence

from textual.color import Color
from textual_plotext import PlotextPlot

from mqtui.fit.fitter import Point

# Past 8 bits the curve lies flat on the axis, for over half its length.
_FLAT = 0.005
_TICKS = 4


class FrontierPlot(PlotextPlot, can_focus=True):
    def draw(self, frontier: Sequence[Point], chosen: Point, current: Point | None) -> None:
        marks = [chosen, *filter(None, [current])]
        reach = max(mark.size_bytes for mark in marks)
        curve = [
            point for point in frontier if point.cost >= _FLAT * frontier[0].cost or point.size_bytes <= reach
        ]
        unit, unit_bytes = ("GB", 1e9) if reach >= 2e9 else ("MB", 1e6)

        def axes(points: Sequence[Point]) -> tuple[list[float], list[float]]:
            return [point.size_bytes / unit_bytes for point in points], [point.cost for point in points]

        def rgb(name: str) -> tuple[int, int, int]:
            return Color.parse(self.app.theme_variables[name]).rgb

        plot = self.plt
        plot.clear_data()
        plot.frame(False)
        plot.plot(*axes(curve), marker="braille", color=rgb("primary"))
        if current:
            plot.scatter(*axes([current]), marker="◆", color=rgb("secondary"))
        plot.scatter(*axes([chosen]), marker="●", color=rgb("accent"))
        sizes, costs = axes([*curve, *marks])
        sizes, costs = _ticks(min(sizes), max(sizes)), _ticks(0, max(costs) or 1)
        plot.ylim(0, costs[-1])
        plot.xticks(sizes, [f"{size:.{3 if size < 999 else 4}g} {unit}" for size in sizes])
        plot.yticks(costs, [f"{cost:.2g} " for cost in costs])
        self.refresh()


def _ticks(least: float, most: float) -> list[float]:
    return sorted({least + (most - least) * step / _TICKS for step in range(_TICKS + 1)})
