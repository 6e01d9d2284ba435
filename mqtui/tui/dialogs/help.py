"""Help for what is on screen, gathered from the focused widget outwards."""

from typing import Any, ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.dom import DOMNode
from textual.screen import Screen
from textual.widgets import Static

from mqtui.tui.dialogs.base import Dialog
from mqtui.tui.looks import plain
from mqtui.tui.widgets.controls import Page


class HelpDialog(Dialog[None]):
    AUTO_FOCUS = "Page"
    BINDINGS: ClassVar = [Binding("f1,question_mark,q", "close", show=False)]

    def __init__(self, screen: Screen[Any]) -> None:
        super().__init__()
        self._explained = (screen.focused or screen).ancestors_with_self
        self._owners = {key: active.node for key, active in screen.active_bindings.items()}

    def compose(self) -> ComposeResult:
        with self.frame("Help", "[b]↑↓[/b] scroll  [b]esc[/b] close"), Page():
            for node in self._explained:
                if node.HELP and type(node).__module__.startswith("mqtui."):
                    yield Static(plain(node.HELP), classes="explanation")
                    yield Static(self._table(node))

    def _table(self, node: DOMNode) -> Table:
        table = Table.grid(padding=(0, 2))
        table.add_column(style=f"bold {self.app.theme_variables['text-accent']}", justify="right", width=8)
        for binding in _explained_keys(node):
            owner = self._owners.get(binding.key, node)  # a key of two panes is listed where it now acts
            if owner is node or all(own.key != binding.key for own in _explained_keys(owner)):
                table.add_row(Text(self.app.get_key_display(binding)), Text(binding.tooltip))
        return table


def _explained_keys(node: DOMNode) -> list[Binding]:
    """The first key of each binding that has a tooltip."""
    explained = (own for own in node.BINDINGS if isinstance(own, Binding) and own.tooltip)
    return [next(iter(Binding.make_bindings([binding]))) for binding in explained]
