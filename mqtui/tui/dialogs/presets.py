"""Choose a preset to start from, seeing first what it would make of this checkpoint."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import ClassVar, NamedTuple

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.errors import MqtuiError, Problem, errors_in
from mqtui.plan.cost import method_text
from mqtui.plan.derive import derive_preset
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import (
    GOALS,
    bundled_presets,
    load_preset,
    preset_description,
    user_presets,
    usual_presets,
)
from mqtui.preset.model import Preset
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Ask, Dialog
from mqtui.tui.state.draft import Draft
from mqtui.tui.widgets.controls import Field, Listing
from mqtui.tui.widgets.memory_bar import memory_bar

Loaded = tuple[Preset, list[Problem]]
_HERE = "The recipe that this checkpoint was made by."
_ELSEWHERE = "The recipe of any quantized checkpoint, read from its headers, or a preset file."
_COPIES = "Copy a recipe"


class ListedPreset(NamedTuple):
    goal: str
    name: str
    description: str
    load: Callable[[], Loaded] | None
    """`None` where the user has yet to say from where."""


class PresetPicker(Dialog[Plan]):
    AUTO_FOCUS = "Field"
    BINDINGS: ClassVar = [
        Binding("down", "in_list('cursor_down')", show=False, priority=True),
        Binding("up", "in_list('cursor_up')", show=False, priority=True),
        Binding("pagedown", "in_list('page_down')", show=False, priority=True),
        Binding("pageup", "in_list('page_up')", show=False, priority=True),
        Binding("enter", "in_list('select')", show=False, priority=True),
    ]

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft, bundled = draft, bundled_presets()
        files = [("Yours", path) for path in user_presets().values()]
        first = usual_presets(draft.preset.container).recommended
        goals = sorted(GOALS, key=lambda goal: first not in GOALS[goal])
        files += [(goal, bundled[name]) for goal in goals for name in GOALS[goal]]
        self._presets = [
            ListedPreset(goal, path.stem, preset_description(path), partial(_from_file, path))
            for goal, path in files
        ]
        if any(module_set[0].scheme for module_set in draft.checkpoint.module_sets):
            derive = partial(derive_preset, draft.checkpoint)
            self._presets.append(ListedPreset(_COPIES, "as stored here", _HERE, derive))
        self._presets.append(ListedPreset(_COPIES, "from elsewhere…", _ELSEWHERE, None))
        self._rows: list[ListedPreset | None] = []
        """What each row stands for; `None` for a heading."""

    def compose(self) -> ComposeResult:
        with self.frame("Presets", "[b]↑↓[/b] choose  [b]enter[/b] use  [b]esc[/b] cancel"):
            yield Field(None, "Type to filter", id="words")
            listing = Listing()
            listing.can_focus = False
            yield listing
            yield Static(id="outcome")

    @on(events.Mount)
    @on(Input.Changed)
    def _list(self) -> None:
        """The cursor goes to the name that was typed, or else to the first name that starts so."""
        typed = self.query_one(Field).text.lower()
        found = [
            own for own in self._presets if all(word in " ".join(own[:3]).lower() for word in typed.split())
        ]
        self._rows, options = [], []
        for goal, run in groupby(found, key=lambda own: own.goal):
            members = list(run)
            width = max(len(own.name) for own in members) + 3
            self._rows.append(None)
            options.append(Option(looks.plain(goal, "bold $text-primary"), disabled=True))
            for own in members:
                self._rows.append(own)
                name, about = looks.cell(f" {own.name}", width), looks.muted(one_line(own.description))
                options.append(Option(name + about))
        listing = self.query_one(Listing).set_options(options)
        if found:
            named = min(found, key=lambda own: (own.name != typed, not own.name.startswith(typed)))
            listing.highlighted = self._rows.index(named)
        else:
            self.workers.cancel_node(self)
            self.show("outcome", looks.muted("No preset matches."))

    async def action_in_list(self, action: str) -> None:
        await self.query_one(Listing).run_action(action)

    @work(exclusive=True)
    async def on_option_list_option_highlighted(self) -> None:
        if listed := self.query_one(Listing).under_cursor(self._rows):
            text = looks.plain(listed.description)
            if listed.load:
                await asyncio.sleep(0.05)  # a held key should not start a plan for every row
                text = await in_thread(self._preview, listed, listed.load, self.query_one(Listing).size.width)
            self.show("outcome", text)

    @work(exclusive=True)
    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        listed = self._rows[event.option_index]
        if (load := listed and listed.load) is None:
            question = "A quantized checkpoint (Hub id, URL or path), or a preset file:"
            if not (source := await self.app.push_screen_wait(Ask("Copy a recipe", question))):
                return
            load = partial(_from_elsewhere, source)
        self.show("outcome", looks.muted("Reading…"))
        try:
            plan, problems = await in_thread(self._plan, load)
        except MqtuiError as error:
            self.show("outcome", looks.problem_lines(error.problems))
            return
        for problem in problems:
            self.notify(problem.message, severity="warning")
        self.answer(plan)

    def _plan(self, load: Callable[[], Loaded]) -> tuple[Plan, list[Problem]]:
        preset, problems = load()
        return resolve(self._draft.checkpoint, self._draft.adopted(preset)), problems

    def _preview(self, listed: ListedPreset, load: Callable[[], Loaded], width: int) -> Content:
        try:
            plan, problems = self._plan(load)
        except MqtuiError as error:
            return looks.problem_lines(error.problems)
        lines = [looks.plain(listed.description)] if listed.description else []
        if not errors_in(plan.problems):
            lines.append(looks.dotted([looks.totals(plan), looks.verdict_marks(plan)]))
            lines.append(looks.muted(method_text(plan)))
            lines += [memory_bar(plan.serving, width)] if plan.serving else []
        serious = [problem for problem in (*problems, *plan.problems) if problem.severity != "note"]
        return looks.lines([*lines, *looks.first_problem(serious)])


def _from_file(path: Path) -> Loaded:
    return load_preset(path), []


def _from_elsewhere(source: str) -> Loaded:
    return _from_file(Path(source)) if source.endswith(".toml") else derive_preset(open_checkpoint(source))
