"""Choose a preset to start from, seeing first what it would make of this checkpoint."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from textual import work
from textual.app import ComposeResult
from textual.content import Content
from textual.widgets import OptionList, Static

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.errors import MqtuiError, Problem, errors_in
from mqtui.plan.derive import derive_preset
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import bundled_presets, load_preset, preset_description, user_presets
from mqtui.preset.model import Preset
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Ask, Dialog
from mqtui.tui.state.draft import Draft
from mqtui.tui.widgets.controls import Listing

Loaded = tuple[Preset, list[Problem]]
_HERE = "The recipe that this checkpoint was made by."
_ELSEWHERE = "The recipe of another checkpoint, or a file."
_ELSEWHERE_HINT = "Copy the recipe of any quantized checkpoint, read from its headers, or of a file."


class ListedPreset(NamedTuple):
    name: str
    description: str
    load: Callable[[], Loaded] | None
    """`None` where the user has yet to say from where."""


class PresetPicker(Dialog[Plan]):
    AUTO_FOCUS = "Listing"

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft = draft
        named = {"Yours.": user_presets(), "": bundled_presets()}
        self._listed = [
            ListedPreset(name, f"{origin} {preset_description(path)}".strip(), partial(_from_file, path))
            for origin, paths in named.items()
            for name, path in sorted(paths.items())
        ]
        if any(module_set[0].scheme for module_set in draft.checkpoint.module_sets):
            derive = partial(derive_preset, draft.checkpoint)
            self._listed.append(ListedPreset("as stored here", _HERE, derive))
        self._listed.append(ListedPreset("from elsewhere…", _ELSEWHERE, None))

    def compose(self) -> ComposeResult:
        rows = [
            Content.assemble(looks.cell(listed.name, 25), " ", looks.muted(one_line(listed.description)))
            for listed in self._listed
        ]
        with self.frame("Presets", "[b]enter[/b] use (undoable)  [b]esc[/b] cancel"):
            yield Listing(*rows)
            yield Static(id="outcome")

    @work(exclusive=True)
    async def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        listed = self._listed[event.option_index]
        text = looks.muted(_ELSEWHERE_HINT)
        if listed.load:
            await asyncio.sleep(0.05)  # a held key should not start a plan for every row
            text = await in_thread(self._preview, listed, listed.load)
        self.show("outcome", text, layout=False)

    @work(exclusive=True)
    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        load = self._listed[event.option_index].load
        if load is None:
            question = "A quantized checkpoint (Hub id, URL or path), or a preset file:"
            if not (source := await self.app.push_screen_wait(Ask("Copy a recipe", question))):
                return
            load = partial(_from_elsewhere, source)
        self.show("outcome", looks.muted("Reading…"), layout=False)
        try:
            plan, problems = await in_thread(self._plan, load)
        except MqtuiError as error:
            self.show("outcome", looks.problem_lines(error.problems), layout=False)
            return
        for problem in problems:
            self.notify(problem.message, severity="warning")
        self.answer(plan)

    def _plan(self, load: Callable[[], Loaded]) -> tuple[Plan, list[Problem]]:
        preset, problems = load()
        return resolve(self._draft.checkpoint, self._draft.adopted(preset)), problems

    def _preview(self, listed: ListedPreset, load: Callable[[], Loaded]) -> Content:
        try:
            plan, problems = self._plan(load)
        except MqtuiError as error:
            return looks.problem_lines(error.problems)
        about = listed.description or looks.recipe_text(plan.preset)
        runtimes = () if errors_in(plan.problems) else plan.preset.runtimes
        verdicts = (looks.verdict_mark(plan, runtime) for runtime in runtimes)
        serious = [problem for problem in (*problems, *plan.problems) if problem.severity != "note"]
        figures = looks.dotted([looks.totals(plan), *verdicts])
        return looks.lines([looks.plain(about), figures, looks.problem_lines(serious)])


def _from_file(path: Path) -> Loaded:
    return load_preset(path), []


def _from_elsewhere(source: str) -> Loaded:
    return _from_file(Path(source)) if source.endswith(".toml") else derive_preset(open_checkpoint(source))
