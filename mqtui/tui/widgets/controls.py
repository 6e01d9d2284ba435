"""Lists, pages, and controls without borders, so that a whole form fits in 24 rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.suggester import Suggester
from textual.visual import VisualType
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, Static
from textual.widgets.option_list import Option

from mqtui.text import one_line
from mqtui.tui.looks import muted

Item = TypeVar("Item")


class Listing(OptionList):
    BINDINGS: ClassVar = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
        Binding("g", "first", show=False),
        Binding("G", "last", show=False),
    ]

    def replace(self, rows: Sequence[Content], cursor: int | None = None, empty: Content | str = "") -> None:
        """The cursor stays where it was, unless it is sent elsewhere. `empty` shows if there is no row."""
        wanted = (self.highlighted or 0) if cursor is None else cursor
        self.set_options(rows or [Option(empty, disabled=True)])
        if rows:
            self.highlighted = min(wanted, len(rows) - 1)

    def under_cursor(self, items: Sequence[Item]) -> Item | None:
        """`items` are what the rows stand for."""
        index = self.highlighted
        return None if index is None or index >= len(items) else items[index]


class Page(VerticalScroll):
    """A pane of text."""

    ALLOW_MAXIMIZE = True
    BINDINGS: ClassVar = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]

    def compose(self) -> ComposeResult:
        yield Static()

    def update(self, text: VisualType) -> None:
        self.query_one(Static).update(text)


class Field(Input):
    def __init__(
        self, value: object = None, placeholder: str = "", *, id: str, suggester: Suggester | None = None
    ) -> None:
        self._given = "" if value is None else str(value)
        super().__init__(one_line(self._given), placeholder, id=id, suggester=suggester, compact=True)

    @property
    def text(self) -> str:
        """What was typed. A value left alone comes back with the control characters that it showed spelt."""
        return self._given if self.value == one_line(self._given) else self.value.strip()

    @property
    def number(self) -> int | float | str | None:
        """Text that is not a number is passed on, for the preset's validation to explain."""
        for kind in (int, float):
            try:
                return kind(self.text)
            except ValueError:
                continue
        return self.text or None


class Choice(Widget, can_focus=True):
    """A few values side by side, one of them chosen. They wrap where one line is too short."""

    BINDINGS: ClassVar = [
        Binding("left,h", "step(-1)", show=False),
        Binding("right,l", "step(1)", show=False),
        Binding("space", "cycle", show=False),
    ]
    COMPONENT_CLASSES: ClassVar = {"choice--chosen"}

    @dataclass
    class Changed(Message):
        choice: "Choice"

    def __init__(self, labels: dict[Any, str] | None = None, value: Any = None, *, id: str) -> None:
        super().__init__(id=id)
        self.labels, self.value = labels or {}, value

    def offer(self, labels: dict[Any, str], value: Any) -> None:
        if (labels, value) != (self.labels, self.value):
            self.refresh(layout=labels != self.labels)
            self.labels, self.value = labels, value

    def _cell(self, value: Any) -> str:
        return f" {self.labels[value]} "

    def _lines(self, width: int) -> list[list[Any]]:
        lines: list[list[Any]] = []
        for value in self.labels:
            if not lines or sum(len(self._cell(own)) for own in (*lines[-1], value)) > width:
                lines.append([])
            lines[-1].append(value)
        return lines

    def get_content_width(self, container: Size, viewport: Size) -> int:
        return sum(len(self._cell(value)) for value in self.labels)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(1, len(self._lines(width)))

    def render(self) -> Content:
        chosen = self.get_visual_style("choice--chosen")
        return Content("\n").join(
            Content("").join(
                Content(self._cell(value)).stylize(chosen if value == self.value else "$foreground-muted")
                for value in line
            )
            for line in self._lines(self.size.width)
        )

    def on_click(self, event: events.Click) -> None:
        end = 0
        for value in chain(*self._lines(self.size.width)[event.y : event.y + 1]):
            end += len(self._cell(value))
            if event.x < end:
                self._choose(value)
                return

    def action_step(self, step: int) -> None:
        if values := list(self.labels):
            at = values.index(self.value) + step if self.value in values else 0
            self._choose(values[max(0, min(at, len(values) - 1))])

    def action_cycle(self) -> None:
        self.action_step(-len(self.labels) if [self.value] == list(self.labels)[-1:] else 1)

    def _choose(self, value: Any) -> None:
        if value != self.value:
            self.value = value
            self.refresh()
            self.post_message(self.Changed(self))


class Ticks(Choice):
    """Names side by side, any number of them ticked. The arrows move among them, and space ticks one."""

    def __init__(self, names: Sequence[str], ticked: Sequence[str], *, id: str) -> None:
        super().__init__({name: name for name in names}, next(iter(ticked or names)), id=id)
        self.ticked = list(ticked)

    def _cell(self, value: Any) -> str:
        return f" [{'✓' if value in self.ticked else ' '}] {value} "

    def on_click(self, event: events.Click) -> None:
        self.call_next(self.action_cycle)  # once `Choice` has moved to the name

    def action_cycle(self) -> None:
        (self.ticked.remove if self.value in self.ticked else self.ticked.append)(self.value)
        self.refresh()


def row(caption: str, *widgets: Widget, id: str | None = None) -> HorizontalGroup:
    """At most one of the widgets takes the focus, so that ↑ and ↓ always move by a row."""
    return HorizontalGroup(Label(caption, classes="caption"), *widgets, id=id, classes="row")


def switch_row(caption: str, meaning: str, *, id: str, value: bool = False) -> HorizontalGroup:
    switch = Choice({False: "no", True: "yes"}, value, id=id).add_class("-short")
    return row(caption, switch, Static(muted(meaning)))


def trust_row() -> HorizontalGroup:
    return row("Model's code", Choice({False: "never run it", True: "run it"}, False, id="trusted"))
