"""One input for a Hub id, a URL or a path. The list below completes it, and browses when it is empty."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.checkpoint.gguf.files import SeveralModels
from mqtui.errors import MqtuiError
from mqtui.jobs.history import Job
from mqtui.jobs.library import adopt
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.queue import JobQueue
from mqtui.preset.model import Preset, expand
from mqtui.text import one_line, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.messages import ShowJob
from mqtui.tui.state import places
from mqtui.tui.state.draft import Draft, PresetFile, names_a_preset, open_for, read_preset
from mqtui.tui.state.places import Suggestion
from mqtui.tui.widgets.key_bar import KeyBar

SEARCH_DELAY_S = 0.35
_BANNER = "[b $text-primary]mqtui[/]  [$foreground-muted]Open a model to make it smaller."
_FIRST_STEP = Suggestion(
    "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "a small first try"
)


class _Waiting(NamedTuple):
    """A preset that is kept for whatever is opened next."""

    preset: Preset
    file: PresetFile | None
    lacks: Literal["model", "adapter"] = "model"
    fault: MqtuiError | None = None
    """Why what it names would not open."""

    @property
    def question(self) -> Content:
        label, fault = self.preset.label, self.fault
        if fault is None:
            return looks.plain(f"The preset {label} names no model. Choose one for it.")
        asked = f"Where is the {self.lacks} of the preset {label} now? Choose it, or press esc."
        return looks.lines([looks.problem_lines(fault.problems[:1]), looks.plain(asked, "bold")])

    def completed(self, answer: str) -> Draft:
        if self.lacks == "model":
            draft = Draft(*open_for(self.preset, answer), self.file)
        else:
            adapter = str(expand(answer)) if os.path.exists(expand(answer)) else answer  # noqa: PTH110
            draft = Draft(*open_for(self.preset.model_copy(update={"adapter": adapter})), self.file)
        if self.fault and self.file:
            draft.mark_edited()
        return draft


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

    def __init__(
        self, queue: JobQueue, target: str | Preset | None = None, can_go_back: bool = False
    ) -> None:
        super().__init__()
        self._queue, self._first, self._can_go_back = queue, target, can_go_back
        self._target = target if isinstance(target, str) else ""
        self._waiting: _Waiting | None = None
        self._cached: list[Suggestion] = []
        self._found: list[Suggestion] | str = []
        """The Hub's results, or why there are none."""
        self._files: list[Suggestion] = []
        """The GGUF models of the folder or repository that was just opened."""
        self._rows: list[Suggestion | Job | None] = []

    def compose(self) -> ComposeResult:
        yield Static(_BANNER, id="banner")
        field = Input(one_line(self._target), "Hub id, URL, folder or preset", id="target")
        field.select_on_focus, field.border_title = False, "Open"
        yield field
        yield Static(id="status")
        listing = OptionList(id="places")
        listing.can_focus = False
        yield listing
        yield KeyBar()

    def on_mount(self) -> None:
        if self._first:
            self.call_after_refresh(self.open, self._first)
        else:
            self.call_after_refresh(self._scan_cache)

    def show_progress(self) -> None:
        if self.is_active and not self._typed:
            self._list()

    def job_changed(self, job: Job) -> None:
        self._list()

    @property
    def _typed(self) -> str:
        return self.query_one(Input).value.strip()

    def on_input_changed(self) -> None:
        self.query_one(OptionList).highlighted, self._files = None, []
        if self._typed != self._target:
            self._say(self._waiting.question if self._waiting else Content())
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

    def _sections(self) -> Iterator[tuple[str, list[Suggestion] | list[Job] | str]]:
        typed = self._typed
        words = typed.lower().split()

        def matching(found: list[Suggestion]) -> list[Suggestion]:
            return [place for place in found if all(word in place.target.lower() for word in words)]

        yield "GGUF files", self._files
        if not (typed or self._waiting):
            yield "Jobs", [*self._queue.active, *self._queue.interrupted]
        recent = places.recent_places()
        yield "Recent", matching(recent)
        yield "In the Hub cache", matching(self._cached)
        if not (recent or self._cached):
            yield "On the Hub", matching([_FIRST_STEP])
        folder, slash, _ = typed.rpartition("/")
        yield f"In {folder + slash or 'this folder'}", places.folder_places(typed)
        yield "Hub search", self._found

    @on(events.Resize)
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
    def _chosen(self) -> Suggestion | Job | None:
        index = self.query_one(OptionList).highlighted
        return None if index is None else self._rows[index]

    def action_move(self, step: int) -> None:
        listing = self.query_one(OptionList)
        (listing.action_cursor_down if step > 0 else listing.action_cursor_up)()

    def action_complete(self) -> None:
        place = self._chosen or next((row for row in self._rows if row), None)
        if isinstance(place, Suggestion):
            self._type(place.target)

    def action_submit(self) -> None:
        if chosen := self._chosen:
            self._take(chosen)
        elif self._typed:
            self.open(self._typed)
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
            self._waiting = None
            self._say(Content())
            self._type("")

    def _take(self, chosen: Suggestion | Job) -> None:
        if isinstance(chosen, Suggestion) and chosen.is_folder:
            self._type(chosen.target)
        elif isinstance(chosen, Job) and chosen.is_active:
            self.post_message(ShowJob(chosen))
        else:
            self.open(chosen if isinstance(chosen, Job) else chosen.target)

    def _type(self, text: str) -> None:
        field = self.query_one(Input)
        if text == one_line(text):
            field.value, field.cursor_position = text, len(text)

    def _say(self, status: Content) -> None:
        self.query_one("#status", Static).update(status)

    @work(exclusive=True, group="open")
    async def open(self, target: str | Preset | Job) -> None:
        self._say(looks.muted("Reading the headers…"))
        try:
            found = await in_thread(self._read, target)
            if isinstance(found, Draft) and isinstance(target, Job):
                self._queue.retry(target)
        except SeveralModels as error:
            sizes = error.choices.items()
            self._files = [Suggestion(name, Path(name).name, size_text(size)) for name, size in sizes]
            self._say(looks.plain(f"{one_line(error.problems[0].cause)} Choose one."))
            self._list()
            self.query_one(OptionList).action_first()
        except MqtuiError as error:
            self._say(looks.problem_lines(error.problems))
        except OSError as error:
            self._say(looks.marked("error", f"That cannot be opened: {error.strerror}. Check the path."))
        else:
            if isinstance(found, Draft):
                while not self.is_active:  # help or a question lies on top
                    await asyncio.sleep(0.05)
                self.dismiss(found)
                return
            self._waiting, self._target = found, ""
            self._type("")
            self._say(found.question)
            self._list()
        if not self._cached:
            self._scan_cache()

    def _read(self, target: str | Preset | Job) -> Draft | _Waiting:
        if isinstance(target, Job):
            request = target.request
            target = request.recipe.preset if isinstance(request, QuantizeRequest) else request.places[0]
        if isinstance(target, Preset):
            return _opened(target, None)
        if names_a_preset(target):
            preset, file = read_preset(target)
            if preset.model or preset.adapter:
                places.remember(str(file.path) if file else target)
            return _opened(preset, file)
        draft = (self._waiting or _Waiting(Preset(), None)).completed(target)
        places.remember(draft.checkpoint.name)
        if draft.checkpoint.source.revision is None:
            with suppress(MqtuiError):  # most checkpoints are not outputs of mqtui's
                adopt(Path(draft.checkpoint.name))
        return draft


def _opened(preset: Preset, file: PresetFile | None) -> Draft | _Waiting:
    if preset.model is None and preset.adapter is None:
        return _Waiting(preset, file)
    try:
        if preset.model is None:  # an adapter knows its base
            beside = preset.locate(str(preset.adapter))
            return Draft(*open_for(preset, str(beside) if beside.exists() else preset.adapter), file)
        base = open_checkpoint(preset.model, preset.revision, folder=preset.folder)
    except MqtuiError as error:
        return _Waiting(preset, file, "model", error)
    try:
        checkpoint = base.adapted(preset.adapter, preset.folder)
    except MqtuiError as error:
        return _Waiting(preset, file, "adapter", error)
    return Draft(checkpoint, preset, file)


def _prompt(row: Suggestion | Job, width: int) -> Content:
    if isinstance(row, Job):
        title, remark = row.request.title, row.brief if row.is_active else "interrupted; enter resumes it"
    else:
        title, remark = row.title, row.remark
    return Content.assemble(
        "  ", looks.cell(title, max(8, width - len(remark) - 3)), " ", looks.muted(remark)
    )
