"""The screen of an open checkpoint. Every edit goes through the draft, and every pane shows its plan."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import on, work
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Input, OptionList, Tree

from mqtui.containers.offer import offer_of
from mqtui.errors import errors_in
from mqtui.jobs.history import Job
from mqtui.jobs.library import read_entry, results_of
from mqtui.jobs.queue import JobQueue
from mqtui.locations import presets_folder
from mqtui.plan.destination import missing_shards
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import bundled_presets, load_preset, usual_presets
from mqtui.preset.model import Group, Preset
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs import preset_files
from mqtui.tui.dialogs.group import GroupEditor
from mqtui.tui.dialogs.presets import PresetPicker
from mqtui.tui.dialogs.run import FindDevices
from mqtui.tui.dialogs.settings import SettingsEditor
from mqtui.tui.dialogs.target import TargetDialog
from mqtui.tui.messages import Chat, Publish
from mqtui.tui.panes.headline import Headline
from mqtui.tui.panes.layer_map import LayerMap
from mqtui.tui.panes.workbench import TABS, Workbench
from mqtui.tui.screens.library import LibraryScreen
from mqtui.tui.screens.starting import Starter
from mqtui.tui.state.draft import Draft, is_blank, shown_problems, with_group
from mqtui.tui.state.measures import ModuleMetric, stored_measures
from mqtui.tui.state.outline import Branch, entry_for, selection, with_fused_siblings
from mqtui.tui.widgets.key_bar import KeyBar

_MOST_MARKED = 6
_NO_RESULT = "There is no result of this model yet. Press r to make one."
_FILE_FLOWS: dict[str, Callable[[App[Any], Draft], Awaitable[object]]] = {
    "save": preset_files.save,
    "save_as": partial(preset_files.save, ask=True),
    "save_to_library": lambda app, draft: preset_files.save(app, draft, ask=True, folder=presets_folder()),
    "edit": preset_files.edit_outside,
    "copy": preset_files.copy_command,
}


class MainScreen(Screen[None]):
    HELP = (
        "r runs the preset, or the recommended one if you have none. To decide for yourself, name your GPU "
        "(w) and give modules a scheme (p, f or a). Then chat with the result (t), compare it with others "
        "(C) and publish it (P)."
    )
    AUTO_FOCUS = "ModuleTree"
    BINDINGS: ClassVar = [
        Binding("r,ctrl+r", "run", "Run", tooltip="Quantize, verify and test; as recommended if no preset"),
        Binding("w", "target", "Target", tooltip="Choose a GPU, or a laptop and GGUF, and see what fits"),
        Binding("p", "pick_preset", "Presets", tooltip="Start from a preset, or a quantized model's recipe"),
        Binding("f", "fit", "Fit", tooltip="Find the best mix of schemes for a GPU or a size"),
        Binding("a", "add_group", "Add", tooltip="Add a group for the highlighted modules"),
        Binding("e", "edit_group", "Edit", tooltip="Edit the highlighted modules' group"),
        Binding("x", "exclude", "Exclude", tooltip="Exclude the highlighted modules, or include them again"),
        Binding("s", "settings", "Settings", tooltip="Runtimes, KV cache, calibration, smoke test"),
        Binding("t", "chat", "Chat", tooltip="Chat with the latest result, or else with this model"),
        Binding("C", "compare", "Compare", tooltip="Choose among this model's results, to compare"),
        Binding("P", "publish", "Publish", tooltip="Publish the result to the Hub"),
        Binding("u,ctrl+z", "undo", "Undo", tooltip="Undo the last edit"),
        Binding("U,ctrl+y", "redo", "Redo", False, tooltip="Redo the last undone edit"),
        Binding("ctrl+s", "file('save')", "Save", tooltip="Save the preset"),
        Binding("slash", "filter", "Filter", False, tooltip="Filter the tree by name, role or scheme"),
        Binding("z", "zoom", "Zoom", False, tooltip="Give the pane the whole screen, or give it back"),
        Binding("S", "file('save_as')", "Save as", False, tooltip="Save the preset under another name"),
        Binding(
            "L", "file('save_to_library')", "Save to my presets", False, tooltip="Save among your own presets"
        ),
        Binding("ctrl+e", "file('edit')", "Open in $EDITOR", False, tooltip="Edit the preset in $EDITOR"),
        Binding("y", "file('copy')", "Copy command", False, tooltip="Copy the `mqtui run` command"),
        Binding("1", "tab('modules')", "Modules", False, key_display="1-7", tooltip="Go to a pane"),
        *(Binding(str(key), f"tab('{tab}')", tab.capitalize(), False) for key, tab in enumerate(TABS, 2)),
        Binding("right_square_bracket", "step_tab(1)", "Next tab", False, tooltip="Show the next tab"),
        Binding("left_square_bracket", "step_tab(-1)", show=False),
        Binding("escape", "escape", show=False),
    ]

    def __init__(self, draft: Draft, queue: JobQueue, find_devices: FindDevices) -> None:
        super().__init__()
        self.draft, self._queue = draft, queue
        self.bench = Workbench(draft, queue)
        self._measures: dict[str, ModuleMetric] = {}
        self._starter = Starter(self.app, draft, queue, find_devices, self._measures)

    def compose(self) -> ComposeResult:
        yield Headline(self.draft)
        yield self.bench
        yield Input(
            placeholder="Filter by name, role or scheme; enter keeps, esc clears", id="filter", compact=True
        )
        yield KeyBar()

    def on_mount(self) -> None:
        self.show()
        self._read_measures()
        self.app.theme_changed_signal.subscribe(self, lambda _: self.show())
        if self._queue.active:
            self.bench.bring_up("jobs")

    def show(self, trial: Plan | None = None) -> None:
        """Show the draft's plan, or one that an editor is trying out."""
        plan = trial or self.draft.plan
        self.query_one(Headline).show(plan)
        self.bench.show(plan, self._measures)

    def show_job(self, job: Job) -> None:
        self.bench.bring_up("jobs")
        self.bench.jobs.show(job)

    def show_progress(self) -> None:
        self.bench.show_jobs()

    def job_changed(self, job: Job) -> None:
        self.bench.show_jobs()
        self.refresh_bindings()
        if job.outcome:
            self._read_measures()

    @work(exclusive=True, group="measures")
    async def _read_measures(self) -> None:
        outputs = [entry.path for entry in await in_thread(results_of, self.draft.checkpoint.address)]
        if found := await in_thread(stored_measures, self.draft.plan, outputs):
            self._measures.update(found)
            self.show()

    def _apply(self, change: Plan | Preset | None) -> None:
        if change:
            with looks.notifying_errors(self):
                self.draft.apply(
                    change if isinstance(change, Plan) else resolve(self.draft.checkpoint, change)
                )
        self.show()

    # Moving about

    def action_tab(self, tab: str) -> None:
        self.bench.bring_up(tab)

    def action_step_tab(self, step: int) -> None:
        self.bench.step_tab(step)

    def action_zoom(self) -> None:
        self.bench.zoom()

    def action_filter(self) -> None:
        self.set_focus(self.query_one("#filter").add_class("-shown"))

    def action_escape(self) -> None:
        self.query_one("#filter", Input).remove_class("-shown").value = ""
        self.bench.modules.filter("")
        self.bench.bring_up("modules")

    @on(Input.Changed, "#filter")
    def _filter(self, event: Input.Changed) -> None:
        self.bench.modules.filter(event.input.value)

    @on(Input.Submitted, "#filter")
    def _keep_filter(self, event: Input.Submitted) -> None:
        self.bench.bring_up("modules")
        event.input.set_class(bool(event.value.strip()), "-shown")

    def on_tree_node_selected(self, event: Tree.NodeSelected[Branch]) -> None:
        if not event.node.allow_expand:
            self.bench.bring_up("details", focus=False)

    def on_layer_map_chosen(self, event: LayerMap.Chosen) -> None:
        self._reveal(event.module)

    @on(OptionList.OptionSelected, "#problems")
    def _go_to_problem(self, event: OptionList.OptionSelected) -> None:
        problems, row = self.bench.problems.problems, event.option_index
        if row < len(problems) and (module := problems[row].module):
            self._reveal(module)

    def _reveal(self, module: str) -> None:
        self.action_escape()
        self.bench.modules.reveal(module)

    # Groups

    def action_add_group(self) -> None:
        branch = self.bench.branch
        if branch and not branch.has_matrices:
            self.notify("Only weight matrices are quantized, and this row has none. Choose another.")
            return
        select, layers = selection(self.draft.checkpoint, branch) if branch else (["linear"], None)
        select = self._with_fused(select)
        usual = load_preset(bundled_presets()[usual_presets(self.draft.preset.container).recommended]).groups[
            0
        ]
        group = Group(select=tuple(select), layers=layers, format=usual.format or usual.scheme)
        self._edit(len(self.draft.preset.groups), group)

    @on(OptionList.OptionSelected, "#groups")
    def action_edit_group(self) -> None:
        index = self.bench.groups.highlighted if self.bench.groups.has_focus else None
        if index is None and (branch := self.bench.branch):
            deciding = {
                entry_for(self.draft.plan, module_set[0]).choice.group for module_set in branch.module_sets
            }
            index = max((group for group in deciding if group is not None), default=None)
        if index is None:
            self.action_add_group()
        elif index < len(self.draft.preset.groups):
            self._edit(index, self.draft.preset.groups[index])
        else:
            self.action_settings()

    def _edit(self, index: int, group: Group) -> None:
        self.app.push_screen(GroupEditor(self.draft.plan, index, group, self.show), self._apply)

    def action_delete_group(self) -> None:
        preset, index = self.draft.preset, self.bench.groups.highlighted
        if index is not None and index < len(preset.groups):
            self._apply(with_group(preset, index, None))
        elif index is not None:
            self._toggle_excluded([preset.exclude[index - len(preset.groups)]])

    def action_move_group(self, step: int) -> None:
        groups, index = list(self.draft.preset.groups), self.bench.groups.highlighted
        if index is not None and index < len(groups) and 0 <= index + step < len(groups):
            groups.insert(index + step, groups.pop(index))
            self._apply(self.draft.preset.model_copy(update={"groups": tuple(groups)}))
            self.bench.groups.highlighted = index + step

    def action_exclude(self) -> None:
        if branch := self.bench.branch:
            own = selection(self.draft.checkpoint, branch, by_layer=False)[0]
            self._toggle_excluded(fused := self._with_fused(own))
            if len(fused) > len(own):
                names = ", ".join(selector.rpartition(".")[2] for selector in fused)
                self._tell(f"Servers join {names} into one matrix, so these go together.")

    def _with_fused(self, selectors: list[str]) -> list[str]:
        fuses = offer_of(self.draft.preset.container).fuses_siblings
        return with_fused_siblings(self.draft.checkpoint, selectors) if fuses else selectors

    def _toggle_excluded(self, selectors: list[str]) -> None:
        old = self.draft.preset.exclude
        rest = [selector for selector in old if selector not in selectors]
        new = rest if set(selectors) <= set(old) else [*rest, *selectors]
        self._apply(self.draft.preset.model_copy(update={"exclude": tuple(new)}))

    def action_undo(self) -> None:
        self._show_step(f"Undid {self.draft.undo()}.")

    def action_redo(self) -> None:
        self._show_step(f"Redid {self.draft.redo()}.")

    def _show_step(self, message: str) -> None:
        """The plan is painted first, since a toast lays the whole screen out again."""
        self.show()
        self.call_after_refresh(self._tell, message)

    def _tell(self, message: str) -> None:
        """Replace any earlier notification, so that a run of undos shows only the last."""
        self.app.clear_notifications()
        self.notify(message)

    # The preset as a whole

    @work(group="target")
    async def action_target(self) -> None:
        if plan := await self.app.push_screen_wait(TargetDialog(self.draft.plan)):
            self.draft.choose_target(plan)
            self.show()

    def action_settings(self) -> None:
        self.app.push_screen(SettingsEditor(self.draft.preset), self._apply)

    @work(group="file")
    async def action_pick_preset(self) -> None:
        plan = await self.app.push_screen_wait(PresetPicker(self.draft))
        if plan and await preset_files.may_replace(self.app, self.draft):
            self.draft.replace(plan)
        self.show()

    @work(group="fit")
    async def action_fit(self) -> None:
        with looks.notifying_errors(self):
            await self._starter.fit()
        self.show()

    @work(group="file")
    async def action_file(self, flow: str) -> None:
        with looks.notifying_errors(self):
            await _FILE_FLOWS[flow](self.app, self.draft)
        self.show()

    # Jobs

    @work(group="run", exclusive=True)
    async def action_run(self) -> None:
        with looks.notifying_errors(self):
            request = await self._starter.run()
            self.show()
            if request:
                self.show_job(self._queue.submit(request))
            elif errors_in(shown_problems(self.draft.plan)):
                self.bench.bring_up("problems")
                self.notify("The plan has errors. Enter on one goes to its module.", severity="error")

    def _results(self) -> list[Path]:
        """This model's results, newest first. An open result that no group changes is itself the one."""
        if is_blank(self.draft.plan) and (entry := read_entry(Path(self.draft.checkpoint.name))):
            return [entry.path]
        return [entry.path for entry in results_of(self.draft.checkpoint.address) if entry.exists]

    def action_chat(self) -> None:
        checkpoint = self.draft.checkpoint
        if found := self._results():
            self.post_message(Chat(str(found[0])))
        elif missing_shards(self.draft.plan):
            self.notify(_NO_RESULT)
        else:
            self.post_message(Chat(checkpoint.address, checkpoint.source.revision))

    def action_compare(self) -> None:
        if (found := self._results()) and (entry := read_entry(found[0])):
            others = [other.path for other in results_of(entry.model)]
            self.app.push_screen(LibraryScreen(self._queue, marked=[*found[:1], *others[:_MOST_MARKED]]))
        else:
            self.notify(_NO_RESULT)

    def action_publish(self) -> None:
        if found := self._results():
            self.post_message(Publish(found[0]))
        else:
            self.notify(_NO_RESULT)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {"undo": self.draft.can_undo, "redo": self.draft.can_redo}.get(action, True)
