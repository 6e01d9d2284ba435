"""The whole model at a glance: a column for each layer and a row for each projection."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import log
from typing import ClassVar, Literal, NamedTuple

from rich.segment import Segment
from rich.style import Style
from textual import events, on
from textual.binding import Binding
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan
from mqtui.text import one_line, template
from mqtui.tui.looks import HEAT, cell, dotted, muted, plain, scheme_colour
from mqtui.tui.state.measures import ModuleMetric, percent
from mqtui.tui.state.outline import Branch, shares

SCHEME = "scheme"
_MOST_LABEL_WIDTH = 20
_MOST_CELL_WIDTH = 6
_SHADES = 30
_TINT = 0.28
Spot = tuple[int, int]
"""A row and a column."""
Shade = Scheme | int | Literal["", "·", "±"]
"""What a cell shows: a scheme, a grade up to `_SHADES`, or that it is absent, unquantized or mixed."""


class Cells(NamedTuple):
    rows: list[str]
    layers: list[int]
    module_sets: dict[Spot, list[ModuleSet]]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Cells":
        found: dict[tuple[str, int], list[ModuleSet]] = defaultdict(list)
        for module_set in checkpoint.module_sets:
            module = module_set[0]
            if module.layer is not None and module.role not in (None, "vision"):
                found[template(module.name).partition(".*.")[2], module.layer].append(module_set)
        names = {name: index for index, name in enumerate(sorted({name for name, _ in found}))}
        layers = {layer: index for index, layer in enumerate(sorted({layer for _, layer in found}))}
        leaves = [name.rpartition(".")[2] for name in names]
        rows = [
            leaf if leaves.count(leaf) == 1 else ".".join(name.replace(".*", "").split(".")[-2:])
            for name, leaf in zip(names, leaves, strict=True)
        ]
        return cls(rows, list(layers), {(names[name], layers[at]): own for (name, at), own in found.items()})


class LayerMap(ScrollView, can_focus=True):
    HELP = (
        "Layers run across and projections down. By scheme, a cell shows its format and bits; by "
        "measured error or sensitivity, a grade from 0 (least) to 9 (most)."
    )
    BINDINGS: ClassVar = [
        Binding("up,k", "move(-1, 0)", show=False),
        Binding("down,j", "move(1, 0)", show=False),
        Binding("left,h", "move(0, -1)", show=False),
        Binding("right,l", "move(0, 1)", show=False),
        Binding("enter", "choose", "Show", False, tooltip="Go to this module in the tree"),
        Binding("m", "next_mode", "Colour", tooltip="Colour by scheme, measured error or sensitivity"),
    ]

    class Moved(Message):
        pass

    @dataclass
    class Chosen(Message):
        module: str

    def __init__(self, plan: Plan) -> None:
        super().__init__(id="layers")
        self._plan, self.grid = plan, Cells.of(plan.checkpoint)
        self._measures: Mapping[str, ModuleMetric] = {}
        self._figures: dict[Spot, float] = {}
        self._span = (0.0, 0.0)
        self._painted: dict[Shade, Strip] = {}
        self.mode, self._cursor = SCHEME, (0, 0)

    @property
    def branch(self) -> Branch | None:
        if not (module_sets := self.grid.module_sets.get(self._cursor)):
            return None
        first, last = module_sets[0][0].name.split("."), module_sets[-1][-1].name.split(".")
        path = tuple(one if one == other else None for one, other in zip(first, last, strict=False))
        return Branch("", path, module_sets, is_leaf=True)

    def show(self, plan: Plan, measures: Mapping[str, ModuleMetric]) -> None:
        if plan.checkpoint is not self._plan.checkpoint:
            self.grid, self._cursor = Cells.of(plan.checkpoint), (0, 0)
        self._plan = plan
        if measures != self._measures:
            self._measures = dict(measures)
            self.set_mode(self.mode if self.mode in measures else SCHEME)
        self._redraw()

    def set_mode(self, mode: str) -> None:
        self.mode, self._figures = mode, {}
        if measure := self._measures.get(mode):
            figures = ((spot, measure.of(module_sets)) for spot, module_sets in self.grid.module_sets.items())
            self._figures = {spot: figure for spot, figure in figures if figure}
        self._span = min(self._figures.values(), default=0), max(self._figures.values(), default=0)
        self._redraw()

    def action_next_mode(self) -> None:
        if not self._measures:
            self.notify("Run a job to colour by measured error, or Fit to colour by sensitivity.")
        modes = [SCHEME, *sorted(self._measures)]
        self.set_mode(modes[(modes.index(self.mode) + 1) % len(modes)])

    def action_move(self, down: int, right: int) -> None:
        self._go(self._cursor[0] + down, self._cursor[1] + right)

    def action_choose(self) -> None:
        if self.branch:
            self.post_message(self.Chosen(self.branch.module_sets[0][0].name))

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) and at.y and at.x >= self._label_width:
            x, y = at + self.scroll_offset
            self._go(y - 1, (x - self._label_width) // self._cell_width)

    def _go(self, row: int, column: int) -> None:
        if 0 <= row < len(self.grid.rows) and 0 <= column < len(self.grid.layers):
            self._cursor = row, column
            # The labels and the axis stay in place, so the region allows for them.
            region = Region(column * self._cell_width, row, self._label_width + self._cell_width, 2)
            self.scroll_to_region(region, animate=False)
            self._redraw()
            self.post_message(self.Moved())

    @property
    def _label_width(self) -> int:
        return min(max(map(len, self.grid.rows), default=0), _MOST_LABEL_WIDTH) + 2

    @property
    def _cell_width(self) -> int:
        room = (self.size.width - self._label_width - 1) // max(1, len(self.grid.layers))
        return max(1, min(room, _MOST_CELL_WIDTH))

    @on(events.Resize)
    @on(events.Focus)
    @on(events.Blur)
    def _redraw(self) -> None:
        self._painted.clear()
        width = self._label_width + self._cell_width * len(self.grid.layers)
        self.virtual_size = Size(width, len(self.grid.rows) + 1)
        self.border_subtitle = dotted([self._reading() if self.has_focus else Content(), self._legend()])
        self.refresh()

    def _schemes(self, spot: Spot) -> list[Scheme | None]:
        return list({share.entry.scheme: None for share in shares(self._plan, self.grid.module_sets[spot])})

    def _reading(self) -> Content:
        if self._cursor not in self.grid.module_sets:
            return Content()
        row, column = self._cursor
        value = " + ".join(
            scheme.label if scheme else "unquantized" for scheme in self._schemes(self._cursor)
        )
        if self._cursor in self._figures:
            value = percent(self._figures[self._cursor])
        return plain(
            one_line(f"{self.grid.layers[column]} {self.grid.rows[row]}: {value}"), "bold $foreground"
        )

    def _legend(self) -> Content:
        if self._figures:
            least, most = map(percent, self._span)
            ramp = (("■", HEAT.get_color(step / 4).hex) for step in range(5))
            return Content.assemble(muted(f"{self.mode} {least} "), *ramp, muted(f" {most}"))
        dark = self.app.current_theme.dark
        schemes = {entry.scheme: None for entry in self._plan.entries if entry.module.layer is not None}
        return Content(" ").join(
            plain(f"■ {scheme.label}", scheme_colour(scheme, dark).hex) for scheme in schemes if scheme
        )

    def _shade(self, spot: Spot) -> Shade:
        if spot not in self.grid.module_sets:
            return ""
        if spot in self._figures:
            least, most = self._span
            return int(
                _SHADES * (log(self._figures[spot] / least) / log(most / least) if most > least else 0.5)
            )
        scheme, *others = self._schemes(spot)
        return "·" if self._figures else "±" if others else scheme or "·"

    def _paint(self, shade: Shade) -> Strip:
        step, paper = self._cell_width, self.background_colors[1]
        if isinstance(shade, int):
            ground = HEAT.get_color(shade / _SHADES)
            spellings, ink = [str(min(9, shade * 10 // _SHADES))], ground.get_contrast_text(1.0)
        elif isinstance(shade, str):
            spellings, ink = [shade], scheme_colour(None, self.app.current_theme.dark)
            ground = paper.blend(ink, {"": 0, "·": 0.1}.get(shade, _TINT))
        else:
            spellings = [shade.format, f"{shade.format[0]}{shade.bits}", str(shade.bits)]
            ink = scheme_colour(shade, self.app.current_theme.dark)
            ground = paper.blend(ink, _TINT)
        gap = int(step in (3, 5))  # the spellings are mostly of even length
        text = next(spelling for spelling in spellings if len(spelling) < max(2, step)).center(step - gap)
        return Strip(
            [Segment(text, Style(color=ink.hex6, bgcolor=ground.hex6)), Segment(" " * gap, self.rich_style)]
        )

    def _cells(self, row: int) -> Strip:
        shades = [self._shade((row, column)) for column in range(len(self.grid.layers))]
        for shade in set(shades) - self._painted.keys():
            self._painted[shade] = self._paint(shade)
        cells = [self._painted[shade] for shade in shades]
        if self.has_focus and row == self._cursor[0]:
            text, gap = cells[self._cursor[1]]
            cells[self._cursor[1]] = Strip([Segment(text.text, self.rich_style + Style(reverse=True)), gap])
        return Strip.join(cells)

    def render_line(self, y: int) -> Strip:
        base, width, step = self.rich_style, self.size.width, self._cell_width
        dim, row = base + Style(dim=True), y - 1 + self.scroll_offset.y
        if not self.grid.rows and y == 0:
            return Strip([Segment(" This checkpoint has no numbered layers.", dim)])
        if y == 0:
            every = next(stride for stride in (1, 2, 5) if stride * step >= 4)
            ticks = (str(layer).ljust(every * step) for layer in self.grid.layers[::every])
            label, cells = "layer", Strip([Segment("".join(ticks), dim)])
        elif row < len(self.grid.rows):
            label, cells = self.grid.rows[row], self._cells(row)
        else:
            return Strip.blank(width, base)
        heading = Segment(f" {cell(label, self._label_width - 2).plain} ", base if y else dim)
        start = self.scroll_offset.x
        body = cells.crop_extend(start, start + max(0, width - self._label_width), base)
        return Strip.join([Strip([heading]), body])
