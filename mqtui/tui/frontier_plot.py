"""Size against predicted KL: the best that each size allows, the budget, and the preset being edited."""

from collections.abc import Sequence
from math import log10

from textual.color import Color
from textual_plotext import PlotextPlot

from mqtui.plan.fit.fitter import Point

_FLOOR = 1e-12  # a logarithmic axis has no zero


class FrontierPlot(PlotextPlot, can_focus=True):
    def draw(self, frontier: Sequence[Point], chosen: Point, current: Point | None) -> None:
        plot, colours = self.plt, self.app.theme_variables
        points = [*frontier, chosen, *filter(None, [current])]
        unit, unit_bytes = ("GB", 1e9) if max(each.size_bytes for each in points) >= 2e9 else ("MB", 1e6)
        least = min((each.cost for each in points if each.cost > 0), default=_FLOOR)

        def axes(own: Sequence[Point]) -> tuple[list[float], list[float]]:
            return [each.size_bytes / unit_bytes for each in own], [
                log10(max(each.cost, least)) for each in own
            ]

        def rgb(name: str) -> tuple[int, int, int]:
            return Color.parse(colours[name]).rgb

        plot.clear_data()
        plot.plot(*axes(frontier), marker="braille", color=rgb("primary"))
        if current:
            plot.scatter(*axes([current]), marker="◆", color=rgb("secondary"))
        plot.scatter(*axes([chosen]), marker="●", color=rgb("accent"))
        sizes, costs = map(_ticks, axes(points))
        plot.xticks(sizes, [f"{size:.3g} {unit}" if size < 999 else f"{size:.0f} {unit}" for size in sizes])
        plot.yticks(costs, [f"{10**cost:.2g}" for cost in costs])
        self.refresh()


def _ticks(values: Sequence[float], count: int = 4) -> list[float]:
    least, most = min(values), max(values)
    return sorted({least + (most - least) * step / count for step in range(count + 1)})
