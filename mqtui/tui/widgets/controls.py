"""Lists, pages, and controls of one line each, so that a whole form fits in 24 rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.suggester import Suggester
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, Static

from mqtui.text import one_line
from mqtui.tui.looks import plain

LIST_KEYS: list[BindingType] = [
    Binding("j", "cursor_down", show=False),
    Binding("k", "cursor_up", show=False),
    Binding("g", "first", show=False),
    Binding("G", "last", show=False),
]


class Listing(OptionList):
    BINDINGS: ClassVar = LIST_KEYS

    def replace(self, options: Sequence[Any], highlighted: int | None = None) -> None:
        """The cursor stays where it was, unless it is sent elsewhere."""
        wanted = (self.highlighted or 0) if highlighted is None else highlighted
        self.set_options(options)
        if options and not self.get_option_at_index(index := min(wanted, len(options) - 1)).disabled:
            self.highlighted = index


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
    """A few values side by side, one of them chosen."""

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

    @classmethod
    def yes_no(cls, value: bool, *, id: str) -> "Choice":
        return cls({False: "no", True: "yes"}, value, id=id)

    def offer(self, labels: dict[Any, str], value: Any) -> None:
        if (labels, value) != (self.labels, self.value):
            self.labels, self.value = labels, value
            self.refresh(layout=self.styles.is_auto_width)

    def get_content_width(self, container: Size, viewport: Size) -> int:
        return sum(len(label) + 2 for label in self.labels.values()) + 1

    def _window(self) -> list[Any]:
        """The values that fit, with the chosen one among them."""
        values = list(self.labels)
        at = values.index(self.value) if self.value in values else 0
        while len(values) > 1 and sum(len(self.labels[value]) + 2 for value in values) > self.size.width - 1:
            if at > len(values) // 2:
                values, at = values[1:], at - 1
            else:
                values = values[:-1]
        return values

    def render(self) -> Content:
        chosen, window = self.get_visual_style("choice--chosen"), self._window()
        parts = [
            Content(f" {self.labels[value]} ").stylize(chosen if value == self.value else "$foreground-muted")
            for value in window
        ]
        return Content.assemble(
            *parts, plain("…" if len(window) < len(self.labels) else "", "$foreground-muted")
        )

    def on_click(self, event: events.Click) -> None:
        end = 0
        for value in self._window():
            end += len(self.labels[value]) + 2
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


def row(*parts: str | Widget, id: str | None = None) -> HorizontalGroup:
    """Labels and their controls on one line."""
    widgets = (Label(part, classes="caption") if isinstance(part, str) else part for part in parts)
    return HorizontalGroup(*widgets, id=id, classes="row")
