"""The library's checkpoints as a table to sort, filter and mark, with the highlighted one in full."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from rich.cells import set_cell_size
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static

from mqtui.errors import InputError
from mqtui.jobs.library import ORDERS, LibraryEntry, matching
from mqtui.locations import short_path
from mqtui.text import counted, moment_text, one_line, size_text
from mqtui.tui import looks
from mqtui.tui.widgets.controls import Listing
from mqtui.verification.quality import KL_BANDS, KL_MEANING

_COLUMNS_FOR_TIMES = 100
_QUALITY_WIDTH, _FIGURE_WIDTH = 13, 11
_HEADINGS = {"name": "Result", "model": "Model", "preset": "Preset", "size": "Size", "quality": "Quality"}
_EMPTY = " Nothing has been made yet. Open a model, and [b]r[/b] runs its preset."


class ResultPane(Vertical):
    HELP = (
        "Every checkpoint that mqtui wrote for you, from the app, a command or a script. Quality is the "
        "smoke test's, and is ranked only among results of one model on one text. Compare them to choose. "
        f"{KL_BANDS} {KL_MEANING}"
    )
    BINDINGS: ClassVar = [
        Binding("enter,o", "screen.open", "Open", priority=True, tooltip="Open the checkpoint"),
        Binding("t", "screen.chat", "Chat", tooltip="Chat with it"),
        Binding("space", "mark", "Mark", tooltip="Mark it, to compare or delete several"),
        Binding("a", "mark_all", "Mark all", False, tooltip="Mark all that are listed, or none"),
        Binding("C", "screen.compare", "Compare", tooltip="Compare the marked ones with their original"),
        Binding("P", "screen.publish", "Publish", tooltip="Publish it to the Hub"),
        Binding("y", "screen.copy_command", "Copy command", tooltip="Copy the command that serves it"),
        Binding("r", "screen.run_again", "Run again", False, tooltip="Open its preset and run it again"),
        Binding("e", "screen.edit_preset", "Edit its preset", False, tooltip="Open its model and preset"),
        Binding("n,f2", "screen.rename", "Rename", False, tooltip="Rename its folder"),
        Binding("d,delete", "screen.delete", "Delete", tooltip="Delete the marked ones, after asking"),
        Binding("s", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("S", "reverse", "Reverse", False, tooltip="Reverse the order"),
        Binding("slash", "screen.filter", "Filter", tooltip="Filter by path, model or preset; try `gone`"),
    ]

    def __init__(self) -> None:
        super().__init__(id="results")
        self.listed: list[LibraryEntry] = []
        self.marked: set[Path] = set()
        self.words = ""
        self._entries: list[LibraryEntry] | None = None
        self._order, self._is_reversed = "date", False
        self._widths: dict[str, int] = {}

    def compose(self) -> ComposeResult:
        yield Static(id="headings")
        yield Listing()
        yield Static(id="about")

    @property
    def entry(self) -> LibraryEntry | None:
        return self.query_one(Listing).under_cursor(self.listed)

    @property
    def chosen(self) -> list[LibraryEntry]:
        """The marked ones among those listed, or else the highlighted one."""
        marked = [entry for entry in self.listed if entry.path in self.marked]
        return marked or list(filter(None, [self.entry]))

    def on_resize(self) -> None:
        if self._widths != self._fitting_widths():
            self.show()

    def show(self, entries: list[LibraryEntry] | None = None, cursor: Path | None = None) -> None:
        """The cursor goes to the given path, or stays with its own."""
        self._entries = self._entries if entries is None else entries
        if self._entries is None or not self.size.width:
            return
        listing, cursor = self.query_one(Listing), cursor or (self.entry.path if self.entry else None)
        found = matching(self._entries, self.words.split())
        self.listed = sorted(found, key=ORDERS[self._order], reverse=self._is_reversed)
        self._widths = self._fitting_widths()
        at = next((at for at, entry in enumerate(self.listed) if entry.path == cursor), None)
        nothing = looks.invitation(" No result matches." if self._entries else _EMPTY)
        listing.replace(list(map(self._row, self.listed)), at, nothing)
        self.query_one("#headings", Static).update(Content(" ").join(self._headings()))
        self._show_about()

    def _fitting_widths(self) -> dict[str, int]:
        is_wide = self.size.width >= _COLUMNS_FOR_TIMES
        fixed = {"size": 9, "quality": _QUALITY_WIDTH + _FIGURE_WIDTH * is_wide, "date": 12 if is_wide else 6}
        room = max(24, self.size.width - sum(fixed.values()) - 9)
        model, preset = room * 3 // 10, room * 5 // 22
        is_in_names = all(entry.model_name in entry.path.name for entry in self._entries or ())
        if is_in_names and not is_wide and self._order != "model":
            return {"name": room + 1 - preset, "preset": preset} | fixed
        return {"name": room - model - preset, "model": model, "preset": preset} | fixed

    def _headings(self) -> Iterator[Content]:
        yield Content(" ")
        for key, width in self._widths.items():
            is_sorted = key == self._order
            text = _HEADINGS.get(key, "Made") + ("▴" if self._is_reversed else "▾") * is_sorted
            style = "bold $text-primary" if is_sorted else "$foreground-muted"
            yield looks.cell(text.rjust(width - 1) if key == "size" else text, width, style)

    def _row(self, entry: LibraryEntry) -> Content:
        """One styled piece, since a thousand are made at once."""
        size = size_text(entry.outcome.size_bytes) if entry.exists else "gone"
        widths = self._widths
        cells = (
            _fitted(entry.path.name, widths["name"], kept_end=widths["name"] // 2),
            *([_fitted(entry.model_name, widths["model"])] if "model" in widths else []),
            _fitted(entry.recipe.label, widths["preset"]),
        )
        is_marked = entry.path in self.marked
        quality = f"{entry.outcome.quality or '':<{_QUALITY_WIDTH}} {entry.outcome.figure}"
        date = moment_text(entry.created_at)[: widths["date"]]
        figures = f"{size:>8}  {set_cell_size(quality, widths['quality'])} {date}"
        style = "bold $text-accent" if is_marked else "" if entry.exists else "$foreground-muted"
        return Content.styled(" ".join(["●" if is_marked else " ", *cells, figures]), style)

    def _show_about(self) -> None:
        entry = self.entry
        self.query_one("#about", Static).update(looks.lines(_about(entry)) if entry else "")
        there = [entry for entry in self.listed if entry.exists]
        marked = sum(entry.path in self.marked for entry in self.listed)
        facts = [counted(len(there), "result"), size_text(sum(entry.outcome.size_bytes for entry in there))]
        facts += [f"{len(self.listed) - len(there):,} gone"] * (len(there) < len(self.listed))
        facts += [f"{marked:,} marked"] * bool(marked)
        facts += ["ranked only within one model and text"] * (self._order == "quality")
        self.border_subtitle = looks.muted(" · ".join(facts))
        self.refresh_bindings()

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        event.stop()
        self._show_about()

    def action_mark(self) -> None:
        listing = self.query_one(Listing)
        if (entry := self.entry) and listing.highlighted is not None:
            self.marked ^= {entry.path}
            listing.replace_option_prompt_at_index(listing.highlighted, self._row(entry))
            listing.highlighted = min(listing.highlighted + 1, len(self.listed) - 1)
            self._show_about()

    def action_mark_all(self) -> None:
        paths = {entry.path for entry in self.listed}
        self.marked = set() if paths <= self.marked else paths
        self.show()

    def action_sort(self) -> None:
        orders = list(ORDERS)
        self._order, self._is_reversed = orders[(orders.index(self._order) + 1) % len(orders)], False
        self.show()

    def action_reverse(self) -> None:
        self._is_reversed = not self._is_reversed
        self.show()


def _fitted(name: str, width: int, kept_end: int = 0) -> str:
    """Exactly `width` columns. The results of one model differ at their ends."""
    text = one_line(name)
    if len(text) > width:
        text = f"{text[: width - kept_end - 1]}…{text[len(text) - kept_end :]}"
    return set_cell_size(text, width)


def _about(entry: LibraryEntry) -> Iterator[Content]:
    gone = looks.plain("" if entry.exists else "  gone", "$text-warning")
    yield looks.plain(one_line(short_path(entry.path)), "bold") + gone
    yield looks.muted(one_line(f"{moment_text(entry.created_at)}, from {short_path(entry.model)}"))
    try:
        yield looks.plain(one_line(looks.recipe_text(entry.recipe.preset)))
    except InputError:
        yield looks.muted("a preset that this mqtui cannot read")
    yield from looks.outcome_lines(entry.outcome)
