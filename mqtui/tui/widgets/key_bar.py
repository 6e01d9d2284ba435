"""The footer: the keys that work here and now, as many as the terminal has room for."""

from textual.binding import Binding
from textual.content import Content
from textual.geometry import Size
from textual.style import Style
from textual.widget import Widget

_ONE_ROW_COLUMNS = 140
_ALWAYS_SHOWN = ("help", "quit")
_GAP = "  "


class KeyBar(Widget):
    """A binding is listed if it has a tooltip. Those with `show` come first, and help lists any left out."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.auto_links = False  # a link's colour would replace the key's
        self._bindings_shown: list[Binding] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, self._update)

    def _update(self, _: object) -> None:
        if not self.screen.is_active:  # its keys would be looked up on the screen above
            return
        by_action: dict[str, Binding] = {}
        for active in self.screen.active_bindings.values():
            if active.binding.tooltip and active.binding.description:
                by_action.setdefault(active.binding.action, active.binding)
        bindings = sorted(by_action.values(), key=lambda binding: not binding.show)
        if bindings != self._bindings_shown:
            self._bindings_shown = bindings
            self.on_resize()

    def on_resize(self) -> None:
        """With `height: auto`, Textual can keep a stale height when the keys change during a layout."""
        self.styles.height = self.get_content_height(self.container_size, self.screen.size, self.size.width)
        self.refresh()

    def _rows(self, width: int) -> list[list[Binding]]:
        lengths = {
            own: len(f"{self.app.get_key_display(own)} {own.description}") for own in self._bindings_shown
        }
        last = [own for own in lengths if own.action in _ALWAYS_SHOWN]
        keys = [own for own in lengths if own.action not in _ALWAYS_SHOWN]
        most_rows = 1 if width >= _ONE_ROW_COLUMNS else 2
        while len(rows := _wrapped([*keys, *last], lengths, width)) > most_rows and keys:
            keys.pop()
        return rows

    def _key(self, binding: Binding) -> Content:
        text = Content.assemble(
            (self.app.get_key_display(binding), "bold $text-accent"), f" {binding.description}"
        )
        return text.stylize_before(Style.from_meta({"@click": f"app.simulate_key({binding.key!r})"}))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(1, len(self._rows(width)))

    def render(self) -> Content:
        rows = self._rows(self.size.width)
        return Content("\n").join(Content(_GAP).join(map(self._key, row)) for row in rows)


def _wrapped(keys: list[Binding], lengths: dict[Binding, int], width: int) -> list[list[Binding]]:
    rows: list[list[Binding]] = []
    room = 0
    for key in keys:
        if lengths[key] > room:
            rows.append([])
            room = width
        rows[-1].append(key)
        room -= lengths[key] + len(_GAP)
    return rows
