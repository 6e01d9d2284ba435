"""One input for a Hub id, a URL or a path. The list below completes it, and browses when it is empty."""

import asyncio
from collections.abc import Iterator
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer, Input, OptionList, Static
from textual.widgets.option_list import Option

from mqtui.errors import MqtuiError
from mqtui.jobs.history import Job
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.queue import JobQueue
from mqtui.preset.model import PRESET_VERSION, Preset
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.state import places
from mqtui.tui.state.draft import Draft, PresetFile, names_a_preset, open_for, read_preset
from mqtui.tui.state.places import Place

SEARCH_DELAY_S = 0.35
_FIRST_STEP = Place(
    "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "a small first try"
)


class OpenScreen(Screen[Draft | None]):
    HELP = (
        "Type a Hub id, a Hub URL, a checkpoint's folder or a preset file. Only headers are read: no "
        "weights are downloaded until you run a job."
    )
    AUTO_FOCUS = "#target"
    BINDINGS: ClassVar = [
        Binding("down", "move(1)", "Choose", key_display="↑↓", tooltip="Move in the list"),
        Binding("up", "move(-1)", show=False),
        Binding("tab", "complete", "Complete", priority=True, tooltip="Copy the row into the input"),
        Binding("enter", "submit", "Open", priority=True, tooltip="Open the row, or what is typed"),
        Binding("escape", "back", "Back", tooltip="Stop opening, clear the input, or go back"),
    ]

    def __init__(self, queue: JobQueue, target: str | None = None, can_go_back: bool = False) -> None:
        super().__init__()
        self._queue, self._target, self._can_go_back = queue, target, can_go_back
        self._preset: tuple[Preset, PresetFile | None] = (Preset(version=PRESET_VERSION), None)
        self._cached: list[Place] = []
        self._found: list[Place] | str = []
        """The Hub's results, or why there are none."""
        self._rows: list[Place | Job | None] = []

    def compose(self) -> ComposeResult:
        yield Static(
            Content.from_markup(
                "[b $text-primary]mqtui[/]  [$foreground-muted]quantize a model, module by module"
            ),
            id="banner",
        )
        field = Input(one_line(self._target or ""), "Hub id, URL, folder or preset", id="target")
        field.select_on_focus, field.border_title = False, "Open"
        yield field
        yield Static(id="status")
        listing = OptionList(id="places")
        listing.can_focus = False
        yield listing
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        if self._target:
            self.call_after_refresh(self._open, self._target)
        else:
            self.call_after_refresh(self._scan_cache)

    def on_resize(self) -> None:
        self._list()

    @property
    def _typed(self) -> str:
        return self.query_one(Input).value.strip()

    def on_input_changed(self) -> None:
        self.query_one(OptionList).highlighted = None
        if self._typed != self._target:
            self._say(Content())
            self._search(self._typed)
        self._list()

    @work
    async def _scan_cache(self) -> None:
        self._cached = await in_thread(places.cached_places)
        self._list()

    @work(exclusive=True, group="search")
    async def _search(self, query: str) -> None:
        is_name = len(query) > 1 and not query.startswith(("/", ".", "~")) and ":" not in query
        self._found = "Searching…" if is_name else []
        self._list()
        if is_name:
            await asyncio.sleep(SEARCH_DELAY_S)
            try:
                self._found = await in_thread(places.search_hub, query) or "No model on the Hub matches."
            except MqtuiError as error:
                self._found = str(error)
            self._list()

    def _sections(self) -> Iterator[tuple[str, list[Place] | list[Job] | str]]:
        typed = self._typed

        def matching(found: list[Place]) -> list[Place]:
            return [
                place
                for place in found
                if all(word in place.target.lower() for word in typed.lower().split())
            ]

        if not typed:
            yield "Interrupted jobs", self._queue.interrupted
        recent = places.recent_places()
        yield "Recent", matching(recent)
        yield "In the Hub cache", matching(self._cached)
        if not (recent or self._cached):
            yield "On the Hub", matching([_FIRST_STEP])
        yield (
            f"In {typed.rpartition('/')[0] + '/' if '/' in typed else 'this folder'}",
            places.folder_places(typed),
        )
        yield "Hub search", self._found

    def _list(self) -> None:
        listing, width = self.query_one(OptionList), self.size.width - 6
        chosen, options = self._chosen, list[Option]()
        self._rows = []
        for heading, found in self._sections():
            if found:
                title = looks.plain("\n" * bool(options) + one_line(heading), "bold $text-primary")
                note = looks.muted(f"\n  {found}" if isinstance(found, str) else "")
                options.append(Option(title + note, disabled=True))
                rows = [] if isinstance(found, str) else found
                options += (Option(_prompt(row, width)) for row in rows)
                self._rows += [None, *rows]
        listing.set_options(options)
        if chosen in self._rows and chosen:
            listing.highlighted = self._rows.index(chosen)

    @property
    def _chosen(self) -> Place | Job | None:
        index = self.query_one(OptionList).highlighted
        return None if index is None else self._rows[index]

    def action_move(self, step: int) -> None:
        listing = self.query_one(OptionList)
        (listing.action_cursor_down if step > 0 else listing.action_cursor_up)()

    def action_complete(self) -> None:
        place = self._chosen or next((row for row in self._rows if row), None)
        if isinstance(place, Place):
            self._type(place.target)

    def action_submit(self) -> None:
        if chosen := self._chosen:
            self._take(chosen)
        elif self._typed:
            self._open(self._typed)
        else:
            self.action_move(1)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if chosen := self._rows[event.option_index]:
            self._take(chosen)

    def action_back(self) -> None:
        if self.workers.cancel_group(self, "open"):
            self._say(Content())
        elif self._can_go_back:
            self.dismiss(None)
        else:
            self._type("")

    def _take(self, chosen: Place | Job) -> None:
        if isinstance(chosen, Place) and chosen.is_folder:
            self._type(chosen.target)
        else:
            self._open(chosen if isinstance(chosen, Job) else chosen.target)

    def _type(self, text: str) -> None:
        field = self.query_one(Input)
        if text == one_line(text):
            field.value, field.cursor_position = text, len(text)

    def _say(self, status: Content) -> None:
        self.query_one("#status", Static).update(status)

    @work(exclusive=True, group="open")
    async def _open(self, target: str | Job) -> None:
        self._say(looks.muted("Reading the headers…"))
        try:
            draft = await in_thread(self._read, target)
        except MqtuiError as error:
            self._say(looks.problem_lines(error.problems))
        except OSError as error:
            self._say(looks.marked("error", f"That cannot be opened: {error.strerror}. Check the path."))
        else:
            if draft:
                if isinstance(target, Job):
                    self._queue.retry(target)
                while not self.is_active:  # help or a question lies on top
                    await asyncio.sleep(0.05)
                self.dismiss(draft)
                return
            self._target = ""
            self._type("")
            self._say(looks.plain(f"The preset {self._preset[0].label} names no model. Choose one for it."))
        if not self._cached:
            self._scan_cache()

    def _read(self, target: str | Job) -> Draft | None:
        """`None` for a preset without a model, which is kept for whatever is opened next."""
        if isinstance(target, Job):
            request = target.request
            if isinstance(request, QuantizeRequest):
                return Draft(*open_for(request.recipe.preset))
            target = request.places[0]
        if names_a_preset(target):
            preset, file = read_preset(target)
            if preset.model is None:
                self._preset = preset, file
                return None
            draft = Draft(*open_for(preset), file)
            places.remember(str(file.path) if file else target)
        else:
            draft = Draft(*open_for(self._preset[0], target), self._preset[1])
            places.remember(draft.checkpoint.name)
        return draft


def _prompt(row: Place | Job, width: int) -> Content:
    title, remark = (row.request.title, "enter resumes it") if isinstance(row, Job) else row[1:3]
    return Content.assemble(
        "  ", looks.cell(title, max(8, width - len(remark) - 3)), " ", looks.muted(remark)
    )
